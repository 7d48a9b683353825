"""Whose reward is whose: how an on-policy rollout becomes advantages, for one agent or for several."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.agents.fields import status
from msrl.blocks.envs.agents.layout import JOINED
from msrl.blocks.losses import advantages, explained_variance
from msrl.blocks.policy import Fields
from msrl.blocks.state import borrow, set_hyperparameters, zeros
from msrl.trainer.handler import MSRL


class Credit(nn.Cell):
    """For a single agent. A rollout's tensors have a row for each step of each environment."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__()
        self.n_envs = msrl.env.n_envs
        borrow(self, agents=msrl.env.agents)
        set_hyperparameters(self, gamma=msrl.settings.gamma, gae_lambda=msrl.settings.gae_lambda)

    def begin_rollout(self, steps: Tensor) -> None:
        """`steps` counts the run's so far."""

    def settings_changed(self, names: list[str]) -> None:
        """From Python, in a fork."""

    def with_opponents(self, choice: Fields, obs: Tensor, commander: Any) -> Fields:
        """The policy's choice, with the actions of whoever else plays."""
        return choice

    def rewards(self, steps: Fields) -> Tensor:
        """Those that are learnt from."""
        return steps["reward"]

    def firsts(self, step: Fields) -> Tensor:
        """Where an episode begins, in the shape of the rewards."""
        return step["first"]

    def by_time(self, *tensors: Tensor) -> list[Tensor]:
        """As [T, ...], with a column for each agent of each environment."""
        return [x.reshape(x.shape[0] // self.n_envs, -1) for x in tensors]

    def advantages(self, rollout: Fields, reward: Tensor, next_value: Tensor) -> Tensor:
        """`next_value` is that of each step's successor, whether or not it is terminal."""
        next_value = next_value * (1.0 - rollout["terminated"].astype(ms.float32))
        done = ops.logical_or(rollout["terminated"], rollout["truncated"]).astype(ms.float32)
        reward, value, next_value, done = self.by_time(reward, rollout["value"], next_value, done)
        return advantages(reward, value, next_value, done, self.gamma, self.gae_lambda).reshape(-1)

    def batch(self, steps: Fields, advantage: Tensor) -> Fields:
        """What the learner takes."""
        targets = {"advantage": advantage, "return": advantage + steps["value"]}
        return steps | targets | {"weight": ops.ones(advantage.shape)}

    def explained_variance(self, batch: Fields) -> Tensor:
        """The share of the returns' variance that the values foresaw."""
        return explained_variance(batch["return"] - batch["value"], batch["return"], batch.get("presence"))

    def logged(self, values: Fields, batch: Fields) -> Fields:
        return values


class AgentCredit(Credit):
    """For agents that act at once. Values, rewards and advantages are [rows, agents].

    A batch has "log_prob", "value" and the targets with a row for each agent of each step. Its "presence",
    like its "weight", has the mean 1, and is 0 for an agent that did not act.
    """

    def rewards(self, steps: Fields) -> Tensor:
        return steps["agent_reward"]

    def firsts(self, step: Fields) -> Tensor:
        return ops.logical_or(status(self.agents, step["obs"], JOINED) > 0.0, step["first"].reshape(-1, 1))

    def after_leaving(self, rollout: Fields, next_value: Tensor, goes_on: Tensor) -> Any:
        """The value that an agent gets when it is terminated."""
        return 0.0

    def advantages(self, rollout: Fields, reward: Tensor, next_value: Tensor) -> Tensor:
        goes_on = rollout["next_active"] + rollout["agent_truncated"]
        left_behind = rollout["agent_terminated"] * self.after_leaving(rollout, next_value, goes_on)
        next_value, done = next_value * goes_on + left_behind, 1.0 - rollout["next_active"]
        reward, value, next_value, done = self.by_time(reward, rollout["value"], next_value, done)
        return (
            advantages(reward, value, next_value, done, self.gamma, self.gae_lambda).reshape(goes_on.shape)
            * rollout["active"]
        )

    def learns(self, steps: Fields) -> Tensor:
        return steps["active"]

    def batch(self, steps: Fields, advantage: Tensor) -> Fields:
        learns = self.learns(steps).reshape(-1)
        presence = learns * (learns.shape[0] / ops.maximum(learns.sum(), 1.0))
        flat = {name: steps[name].reshape(-1) for name in ("log_prob", "value")}
        return super().batch(steps | flat, advantage.reshape(-1)) | {"weight": presence, "presence": presence}

    def logged(self, values: Fields, batch: Fields) -> Fields:
        """The means that are logged leave out who did not act."""
        presence = batch["presence"]
        rows = {name: x for name, x in values.items() if isinstance(x, Tensor) and x.shape == presence.shape}
        return values | {name: x.astype(ms.float32) * presence for name, x in rows.items()}


class TeamCredit(AgentCredit):
    """An agent that leaves goes on to earn what its teammates do, so it may give itself up for them.

    With `team_reward` group or all, teammates learn from their mean reward. With auto, each keeps its own,
    and teammates are those whose rewards have never differed while both were acting.
    """

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl)
        count, rule = self.agents.count, msrl.settings.team_reward
        teams = np.ones((count, count), np.float32) * (rule != "group")
        for group in msrl.actor.policy.groups:
            teams[np.ix_(group.places, group.places)] = 1.0
        self.teams, self.shares = Tensor(teams), Tensor(teams / teams.sum(0))
        self.have_differed = zeros((count, count)) if rule == "auto" else None

    def rewards(self, steps: Fields) -> Tensor:
        own = steps["agent_reward"]
        return ops.matmul(own, self.shares) if self.have_differed is None else own

    def after_leaving(self, rollout: Fields, next_value: Tensor, goes_on: Tensor) -> Tensor:
        teams = self.teams if self.have_differed is None else 1.0 - self._compare_rewards(rollout)
        return ops.matmul(next_value * goes_on, teams) / ops.maximum(ops.matmul(goes_on, teams), 1.0)

    def _compare_rewards(self, rollout: Fields) -> Tensor:
        reward, active = rollout["agent_reward"], rollout["active"]
        differ = (reward.expand_dims(1) != reward.expand_dims(2)).astype(ms.float32)
        found = ops.amax(differ * active.expand_dims(1) * active.expand_dims(2), 0)
        have_differed = ops.maximum(self.have_differed, found)
        ops.assign(self.have_differed, have_differed)
        return have_differed
