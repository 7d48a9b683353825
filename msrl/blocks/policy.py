"""What every algorithm's policy has in common."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.bounds import clip, has_bounds
from msrl.blocks.distributions import apply_mask, best
from msrl.blocks.envs.spaces import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream
from msrl.blocks.state import CheckpointKeys

# Named tensors with a leading batch axis.
Fields = dict[str, Tensor]
_TINY = 1e-30  # for an entry whose bounds are equal


class Policy(nn.Cell):
    """Chooses actions. Called, it gives the greedy ones in the environment's units.

    Its own methods count discrete actions from 0 and scale bounded continuous ones to [-1, 1].
    """

    output_names: tuple[str, ...] = ("action",)
    recurrent_state_size = 0  # above 0, its methods take that state after their other arguments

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

    def greedy(self, obs: Tensor) -> Tensor:
        """The best action for each observation."""
        raise NotImplementedError("A Policy must define greedy(obs).")

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        """An "action" to collect with under the Commander's `settings`, and what else to store with it."""
        raise NotImplementedError("A Policy must define explore(obs, random, settings).")

    def usual_draws(self, n_envs: int) -> tuple[tuple[int, ...], ...]:
        """The shape of each `random.uniform` in `explore`, to draw ahead. Only speed depends on it."""
        return ()

    def warm_up(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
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
