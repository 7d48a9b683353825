"""The policy of DQN and its relatives: a value for each action, and epsilon-greedy exploration."""

from typing import Any, Literal

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.parts import Setup
from msrl.blocks.commander import Schedule
from msrl.blocks.distributions import apply_mask, best
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real, Settings


class EpsilonSettings(Settings):
    """A mixin, for a table of AlgorithmSettings."""

    exploration_initial_eps: Real = Field(1.0, ge=0, le=1, description="First chance of a random action")
    exploration_final_eps: Real = Field(0.05, ge=0, le=1, description="Last chance of a random action")
    exploration_fraction: Real = Field(0.1, ge=0, description="Share of total_steps over which epsilon falls")
    exploration_schedule: Literal["linear", "exponential"] = Field(
        "linear", description="Epsilon's fall: linear or exponential"
    )

    def schedules(self: Any) -> dict[str, Schedule]:
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        epsilon = Schedule(
            start, end, self.exploration_fraction * self.total_steps, self.exploration_schedule
        )
        return super().schedules() | {"epsilon": epsilon}  # type: ignore[misc]


class QPolicy(Policy):
    """Epsilon-greedy on a network that has `width` outputs for each action."""

    output_names = ("action", "value", "q_values")

    def __init__(self, setup: Setup, width: int = 1) -> None:
        super().__init__(setup.observations, setup.actions)
        self.dueling, self.width = setup.settings.dueling, width
        heads = self.action_size + 1 if self.dueling else self.action_size  # the first is the state's value
        self.net = self._network(setup, heads * width)

    def _network(self, setup: Setup, outputs: int) -> Any:
        return setup.network("policy", outputs)

    def per_action(self, obs: Tensor) -> Tensor:
        """The outputs [B, A] or [B, A, width] for every action, allowed or not."""
        return self._of_outputs(self.net(obs))

    def _of_outputs(self, out: Tensor) -> Tensor:
        if self.width > 1:
            out = out.reshape(out.shape[0], -1, self.width)
        if self.dueling:
            value, advantage = out[:, :1], out[:, 1:]
            return value + advantage - ops.mean(advantage, 1, True)
        return out

    def q_values(self, obs: Tensor) -> Tensor:
        """Action values [B, A], far below any other where the mask forbids the action."""
        return apply_mask(self.per_action(obs), obs, self.mask_size)

    def greedy(self, obs: Tensor) -> Tensor:
        return best(self.q_values(obs))

    def exploit(self, obs: Tensor, random: RandomStream) -> Tensor:
        """The action while collecting, unless epsilon replaces it."""
        return self.greedy(obs)

    def usual_draws(self, n_envs: int) -> tuple[tuple[int, ...], ...]:
        """The shapes that `explore` draws. They are drawn ahead, for speed."""
        return (n_envs,), (n_envs, self.action_size)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        at_random, any_action = self.by_chance(obs, random, settings)
        return {"action": ops.select(at_random, any_action, self.exploit(obs, random))}

    def by_chance(self, obs: Tensor, random: RandomStream, settings: Fields) -> tuple[Tensor, Tensor]:
        """Where epsilon replaces the action, and by which of the allowed ones."""
        at_random = random.uniform(obs.shape[:1]) < settings["epsilon"]
        return at_random, self.warm_up(obs, random, settings)["action"]

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        q = self.q_values(obs)
        return best(q), ops.amax(q, 1), q
