"""Behaviour cloning (Pomerleau, 1988): make the dataset's actions likely, whatever came of them."""

from mindspore import Tensor, ops

from msrl.algorithms.off_policy import OffPolicyLearner
from msrl.algorithms.offline import OfflineSettings, OfflineTrainer
from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import action_spread, apply_mask, distribution_for
from msrl.blocks.policy import Fields, Policy
from msrl.blocks.random import RandomStream


class BCSettings(OfflineSettings):
    pass


class StochasticPolicy(Policy):
    """A normal with a learned spread for continuous actions, and a softmax for each discrete one."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.observations, setup.actions)
        self.distribution = distribution_for(setup.actions, 0.0)
        self.net = setup.network("policy", self.distribution.size)

    def head(self, obs: Tensor) -> Tensor:
        return apply_mask(self.net(obs), obs, self.mask_size)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.distribution.log_prob(self.head(obs), action)

    def greedy(self, obs: Tensor) -> Tensor:
        return self.distribution.mode(self.head(obs))

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        return {"action": self.distribution.sample(self.head(obs), random)}


class BCLearner(OffPolicyLearner):
    def __init__(self, policy: StochasticPolicy, setup: Setup) -> None:
        super().__init__()
        self.keep_policy(policy)
        self.optimizer = setup.adam(policy.trainable_params())

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return self.optimizer.minimize(self.loss, batch, learning_rate=scheduled["learning_rate"])

    def loss(self, batch: Fields) -> Fields:
        distribution, head = self.policy.distribution, self.policy.head(batch["obs"])
        return {
            "entropy": distribution.entropy(head),
            "action_std": action_spread(distribution, head),
            "loss": -ops.mean(distribution.log_prob(head, batch["action"])),
        }

    def held_out_loss(self, batch: Fields) -> Tensor:
        return -self.acting.log_prob(batch["obs"], batch["action"])


class BCTrainer(OfflineTrainer):
    Settings = BCSettings
    policy_class = StochasticPolicy
    learner_class = BCLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")
