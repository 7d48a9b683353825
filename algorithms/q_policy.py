"""The policy of DQN and its relatives: a value for each action, and epsilon-greedy exploration."""

from typing import Any

from mindspore import Tensor, ops

from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import apply_mask, best
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream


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
        at_random = random.uniform(obs.shape[:1]) < settings["epsilon"]
        any_action = self.warm_up(obs, random, settings)["action"]  # uniform among the allowed ones
        return {"action": ops.select(at_random, any_action, self.exploit(obs, random))}

    def outputs(self, obs: Tensor) -> tuple[Tensor, ...]:
        q = self.q_values(obs)
        return best(q), ops.amax(q, 1), q
