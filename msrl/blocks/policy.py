"""What every algorithm's policy has in common."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.bounds import clip, has_bounds
from msrl.blocks.distributions import apply_mask, best
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream
from msrl.blocks.state import CheckpointKeys, zeros

# Named tensors with a leading batch axis.
Fields = dict[str, Tensor]
_TINY = 1e-30  # for an entry whose bounds are equal


class PolicyState(nn.Cell):
    """What a policy carries from step to step, for each environment. This class is for a policy with none.

    The collector keeps it. The policy's methods take its tensors after their other arguments.
    """

    key = "policy_state"  # in a checkpoint

    def construct(self, first: Tensor) -> tuple[Tensor, ...]:
        """The tensors for the next step. `first` [n_envs] says where that begins an episode."""
        return ()

    def keep(self, choice: Fields) -> None:
        """Takes what the policy has returned for that step."""

    def memory(self) -> tuple[Tensor, ...]:
        """What a value function needs, beside an observation that follows that step."""
        return ()


class Memory(PolicyState):
    """One tensor [n_envs, size], which is zeros when an episode begins.

    The policy changes it by returning a "next_state" beside its action.
    """

    key = "memory"

    def __init__(self, n_envs: int, size: int) -> None:
        super().__init__()
        self.state = zeros((n_envs, size))

    def construct(self, first: Tensor) -> tuple[Tensor, ...]:
        return (self.state * (1.0 - first.astype(ms.float32)).reshape(-1, 1),)

    def keep(self, choice: Fields) -> None:
        ops.assign(self.state, choice["next_state"])

    def memory(self) -> tuple[Tensor, ...]:
        return (self.state,)


class Policy(nn.Cell):
    """Chooses actions. Called, it gives the greedy ones in the environment's units.

    Its own methods count discrete actions from 0 and scale bounded continuous ones to [-1, 1].
    """

    output_names: tuple[str, ...] = ("action",)
    recurrent_state_size = 0  # above 0, even its greedy actions need a `Memory` of that size

    def __init__(self, observations: ObservationSpec, actions: ActionSpec) -> None:
        super().__init__()
        self.mask_size = observations.mask_size
        self.continuous = actions.kind == "continuous"
        self.action_size = actions.shape[0] if self.continuous else sum(actions.choices)
        self.has_units = actions.dtype == np.float32  # all or some of its entries are continuous
        if self.has_units:
            scaled = has_bounds(actions.low, actions.high)
            low, high = np.where(scaled, actions.low, -1.0), np.where(scaled, actions.high, 1.0)
            self.centre = Tensor((high + low) / 2, ms.float32)
            self.radius = Tensor((high - low) / 2, ms.float32)
            self.low = Tensor(actions.low, ms.float32)
            self.high = Tensor(actions.high, ms.float32)

    def checkpoint_keys(self) -> CheckpointKeys:
        """For members that checkpoints know by another name than their attribute's. See `named_state`."""
        return {}

    @classmethod
    def step_fields(cls, setup: Any) -> tuple[Any, ...]:
        """The StepFields that it needs to replay its steps."""
        return ()

    def exploring_state(self, setup: Any) -> PolicyState:
        """A new state for `explore` and `warm_up`, in the environments of training."""
        return self.greedy_state(setup.n_envs)

    def greedy_state(self, n_envs: int) -> PolicyState:
        """A new state for `act_greedily`."""
        return Memory(n_envs, self.recurrent_state_size) if self.recurrent_state_size else PolicyState()

    def act_greedily(self, obs: Tensor) -> Fields:
        return {"action": self.greedy(obs)}

    def greedy(self, obs: Tensor) -> Tensor:
        """The best action for each observation."""
        raise NotImplementedError("A Policy must define greedy(obs).")

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        """An "action" to collect with under the Commander's `settings`, and what else to store with it."""
        raise NotImplementedError("A Policy must define explore(obs, random, settings).")

    def usual_draws(self, n_envs: int) -> tuple[tuple[int, ...], ...]:
        """The shape of each `random.uniform` in `explore`, to draw ahead. Only speed depends on it."""
        return ()

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields, *state: Any) -> Fields:
        """Like `explore`, before learning starts: any allowed action, all equally likely."""
        noise = random.uniform((obs.shape[0], self.action_size))
        if self.continuous:
            return {"action": 2.0 * noise - 1.0}
        return {"action": best(apply_mask(noise, obs, self.mask_size))}

    def to_env(self, action: Tensor) -> Tensor:
        """An action in the environment's units and within its bounds."""
        if self.has_units:
            return clip(self._in_units(action), self.low, self.high)
        return action

    def from_env(self, action: Tensor) -> Tensor:
        """The inverse of `to_env`, where that is linear."""
        if self.has_units:
            return (clip(action, self.low, self.high) - self.centre) / ops.maximum(self.radius, _TINY)
        return action

    def _in_units(self, action: Tensor) -> Tensor:
        return self.centre + self.radius * action

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        """One tensor for each of `output_names`."""
        return (self.construct(obs),)

    def construct(self, obs: Tensor) -> Tensor:
        return self.to_env(self.greedy(obs))
