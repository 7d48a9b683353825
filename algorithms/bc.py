"""Behaviour cloning (Pomerleau, 1988): make the dataset's actions likely, whatever came of them."""

import mindspore as ms
from mindspore import Tensor, ops

from msrl.algorithms.learner import grad_norm
from msrl.algorithms.off_policy import OffPolicyLearner
from msrl.algorithms.offline import OfflineSettings, OfflineTrainer
from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import action_spread, apply_mask, distribution_for
from msrl.blocks.optimizers import Adam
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
        self.optimizer = Adam(policy.trainable_params(), setup.settings.max_grad_norm).keeping_norm()
        self.loss_and_gradients = ms.value_and_grad(self.loss, None, self.optimizer.weights)

    def loss(self, batch: Fields) -> Tensor:
        return -ops.mean(self.policy.log_prob(batch["obs"], batch["action"]))

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        distribution, head = self.acting.distribution, self.acting.head(batch["obs"])
        values = {"entropy": distribution.entropy(head), "action_std": action_spread(distribution, head)}
        values["loss"], gradients = self.loss_and_gradients(batch)
        self.optimizer(gradients, scheduled["learning_rate"])
        values["grad_norm"] = grad_norm(self.optimizer)
        return values


class BCTrainer(OfflineTrainer):
    Settings = BCSettings
    policy_class = StochasticPolicy
    learner_class = BCLearner
    action_kinds = ("discrete", "multi-discrete", "continuous", "mixed")
