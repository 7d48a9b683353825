"""The interface that algorithms step environments through."""

import contextlib
import os
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.agents.fields import agent_fields
from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.host.wrappers.returns import GAME_OVER, RAW_REWARD
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.state import snapshot, variable, zeros


class Outcome(NamedTuple):
    """What came of one action in each environment. All have a row for each, as tensors or as arrays."""

    next_obs: Any  # the true successor, also at an episode's end
    reward: Any
    terminated: Any
    truncated: Any
    following_obs: Any  # the same, but where an episode has ended: there, the first of the next
    # Only where wrappers change the rewards, or cut a game into several episodes. These are reported.
    raw_reward: Any = None
    game_over: Any = None


def graphs_call_python() -> bool:
    """MindSpore does that on the CPU alone. Elsewhere, Python must drive any loop that needs Python."""
    return ms.get_context("device_target") == "CPU" and os.environ.get("MSRL_HOST_LOOP") != "1"


def anywhere(flags: Tensor) -> Tensor:
    """Whether any of the bool[n] `flags` is set, as the condition of an `if`."""
    return flags if flags.shape == (1,) else flags.any()


class EnvBatch(nn.Cell):
    """`n_envs` environments that step together, in a graph or eagerly, and reset themselves.

    `obs` [n,*shape] is what to act on now, and `first` bool[n] says where it begins an episode.
    `agents` is None unless there are several.
    """

    compiled: bool  # whether the environments are a part of the graph
    has_info = True
    can_play = True  # and is no mere stand-in with the spaces
    resets_late = False  # whether it is a vector that spends a step on each reset
    single: Any = None  # a SingleEnv, where others must borrow this batch's environment in place of a copy

    def __init__(
        self,
        n_envs: int,
        observation_spec: ObservationSpec,
        action_spec: ActionSpec,
        max_episode_steps: int | None,
    ) -> None:
        super().__init__()
        self.n_envs = n_envs
        self.observation_spec = observation_spec
        self.action_spec = action_spec
        self.max_episode_steps = max_episode_steps
        self.obs = zeros((n_envs, *observation_spec.shape), observation_spec.dtype)
        self.first = variable(np.ones(n_envs), np.bool_)
        self.everywhere = Tensor(np.ones(n_envs, np.bool_))
        self.agents = Agents.of(observation_spec, action_spec)
        self.is_game = self.agents is not None and self.agents.takes_turns

    def advance(self, action: Tensor) -> Outcome:
        """Take one action in each environment."""
        raise NotImplementedError

    def commit(self, outcome: Outcome) -> dict[str, Tensor]:
        """Move `obs` and `first` on to the outcome of `advance`, and give the transition."""
        transition = {
            "obs": snapshot(self.obs),
            "first": snapshot(self.first),
            "reward": outcome.reward,
            "next_obs": outcome.next_obs,
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
        }
        ops.assign(self.obs, outcome.following_obs)
        ops.assign(self.first, ops.logical_or(outcome.terminated, outcome.truncated))
        if outcome.raw_reward is not None:
            transition |= {RAW_REWARD: outcome.raw_reward, GAME_OVER: outcome.game_over > 0.0}
        return transition | agent_fields(self.agents, transition) if self.agents else transition

    def step(self, action: Tensor) -> dict[str, Tensor]:
        """`advance` and `commit`; the transition has the key "action" too."""
        return self.commit(self.advance(action)) | {"action": action}

    def restart(self) -> None:
        """Take every environment back to the first episode of its seed."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """Restart from a new seed. Call it from Python, not from a graph."""
        raise NotImplementedError

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        """Do "get", "set" or "call" for an attribute of each environment. Call it from Python."""
        raise NotImplementedError

    def remember(self, name: str, value: Any) -> None:
        """Give this attribute to any environment that has to be made again."""

    @property
    def backend(self) -> str:
        """The `env_backend` in use: compiled or gymnasium."""
        return "compiled"

    @property
    def note(self) -> str:
        """Why that is so, where there was a choice."""
        return ""

    def expect(self, steps: int) -> None:
        """So many steps are to come, which may repay compiling the environments."""

    def saved_state(self) -> bytes | None:
        """Any state that is no Parameter and can be saved."""
        return None

    def restore_state(self, saved: bytes | None, has_trained: bool) -> None:
        """From a checkpoint, along with the Parameters."""

    @property
    def has_its_state(self) -> bool:
        """Whether the episodes can go on after that."""
        return True

    def take_info(self) -> Any:
        """The InfoSums of the episodes that have ended since the last call of this."""
        raise NotImplementedError

    def restarts(self) -> int:
        """How many workers have died."""
        return 0

    def policy_spaces(self) -> tuple[Any, Any]:
        """The spaces of observations and actions, with Dicts in the order that the policy has them in."""
        return self.observation_spec.space, self.action_spec.space

    def given_spaces(self) -> tuple[Any, Any]:
        """The same, with Dicts in the environment's own order."""
        return self.policy_spaces()

    def require(self) -> None:
        """Raise the error that making the environments ran into, if it was put off."""

    def takes_turns_with(self, train: "EnvBatch") -> bool:
        """Whether this batch, for evaluation, plays in an environment that `train` is using."""
        return False

    def playing(self) -> contextlib.AbstractContextManager[None]:
        """Step within this `with`, so that what environments draw from global generators follows the seed."""
        return contextlib.nullcontext()

    def _wait(self) -> None:
        """Let MindSpore finish. A graph call or an eager operator may return before it has run."""
        self.first.asnumpy()

    def close(self) -> None:
        """Release the environments. A second call does nothing."""
