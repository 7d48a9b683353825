"""The columns of a run with several agents: return/GROUP for each group, and team_return."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.batch import anywhere
from msrl.blocks.policy import Fields
from msrl.blocks.state import borrow, clear, increase, unstored, write, zeros
from msrl.trainer.handler import MSRL
from msrl.trainer.update_log import Totals


class NoAgentLog:
    """For a single agent."""

    def begin(self) -> None:
        """A call of training begins."""

    def add(self, transition: Fields) -> None:
        """Count one step of every environment."""

    def totals(self) -> Totals:
        """From Python: of the episodes that ended in the last call."""
        return {}

    def forget_running(self) -> None:
        """From Python: drop the episodes under way."""


class AgentLog(nn.Cell, NoAgentLog):
    """A group's return is the mean over its agents, and the team's is the sum over all."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__()
        agents, policy = msrl.env.agents, msrl.actor.policy
        self.running = zeros((msrl.env.n_envs, agents.count))
        columns = {f"return/{group.name}": group.places for group in policy.groups}
        if agents.takes_turns:
            columns = {f"return/{name}": [place] for place, name in enumerate(agents.names)}
        borrow(self, columns=columns, policy=policy, is_team=not agents.takes_turns)
        borrow(self, returns=unstored(np.zeros(agents.count)), episodes=unstored(0.0))

    def begin(self) -> None:
        clear(self.returns, self.episodes)

    def add(self, transition: Fields) -> None:
        increase(self.running, transition["agent_reward"])
        absent = 1.0 - ops.amin(transition["active"], 0)
        ops.assign(self.policy.was_absent, ops.maximum(self.policy.was_absent, absent))
        ended = ops.logical_or(transition["terminated"], transition["truncated"])
        if anywhere(ended):
            self._end(ended.astype(ms.float32).reshape(-1, 1))

    def _end(self, done: Tensor) -> None:
        increase(self.returns, (done * self.running).sum(0))
        increase(self.episodes, done.sum())
        ops.assign(self.running, (1.0 - done) * self.running)

    def totals(self) -> Totals:
        returns, episodes = self.returns.asnumpy(), float(self.episodes.asnumpy())
        totals = {name: (float(returns[places].mean()), episodes) for name, places in self.columns.items()}
        return totals | {"team_return": (float(returns.sum()), episodes)} if self.is_team else totals

    def forget_running(self) -> None:
        write(self.running, np.zeros(self.running.shape))
