"""Conservative Q-learning (Kumar et al., 2020): SAC or double DQN, with unseen actions' values held down.

The penalty is the soft maximum of a state's values, less the value of the action in the data.
"""

import math
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.dqn import QPolicy
from msrl.algorithms.learner import grad_norm
from msrl.algorithms.off_policy import OffPolicyLearner
from msrl.algorithms.offline import OfflineTrainer, OfflineValueSettings
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SACLearner, SquashedPolicy, TemperatureSettings, reset_temperature, squash
from msrl.blocks.distributions import Categorical, pick
from msrl.blocks.losses import huber, squared_error, td_target
from msrl.blocks.optimizers import Adam, Target
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters


class CQLSettings(TemperatureSettings, OfflineValueSettings):
    conservative_weight: Real = Field(1.0, ge=0, description="Weight of the penalty on unseen actions")
    n_action_samples: Count = Field(
        10, ge=1, le=1024, description="Continuous actions from each of three sources, to estimate it"
    )


def log_sum_exp(x: Tensor, axis: int) -> Tensor:
    highest = ops.stop_gradient(ops.amax(x, axis, True))
    return ops.log(ops.exp(x - highest).sum(axis)) + highest.reshape(-1)


def _repeated(x: Tensor, count: int) -> Tensor:
    """[B, ...] to [count * B, ...]."""
    return ops.concat((x,) * count)


class CQLLearner(SACLearner):
    """The soft maximum is an integral. It is sampled uniformly, and from the policy here and one step on."""

    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.count = setup.settings.n_action_samples
        self.log_count, self.log_volume = math.log(3 * self.count), policy.action_size * math.log(2)
        set_hyperparameters(self, conservative_weight=setup.settings.conservative_weight)
        weights = self.critic_optimizer.weights
        self.conservative_gradients = ms.value_and_grad(self.conservative_loss, None, weights, has_aux=True)

    def proposals(self, batch: Fields) -> tuple[Tensor, Tensor]:
        """Actions [3 * count * B, D], and the log densities [3 * count, B] that they were drawn with."""
        rows, size = batch["action"].shape
        here, there = (
            self.acting.mean_and_log_std(batch["obs"]),
            self.acting.mean_and_log_std(batch["next_obs"]),
        )
        mean = _repeated(ops.concat((here[0], there[0])), self.count)
        log_std = _repeated(ops.concat((here[1], there[1])), self.count)
        action, log_density = squash(mean, log_std, self.random.normal(mean.shape))
        anywhere = 2.0 * self.random.uniform((self.count * rows, size)) - 1.0
        evenly = ops.zeros((self.count * rows,)) - self.log_volume
        return ops.concat((action, anywhere)), ops.concat((log_density, evenly)).reshape(-1, rows)

    def conservative_loss(self, batch: Fields, targets: Tensor, proposals: Any) -> tuple[Tensor, ...]:
        """The loss, the first critic's errors, and the penalty of each row as the critics' mean."""
        (actions, log_density), loss, penalty = proposals, 0.0, 0.0
        seen = self.critics(batch["obs"], batch["action"])
        unseen = self.critics(_repeated(batch["obs"], 3 * self.count), actions)
        for i in range(2):
            integral = log_sum_exp(unseen[i].reshape(log_density.shape) - log_density, 0) - self.log_count
            loss, penalty = loss + squared_error(seen[i], targets), penalty + integral - seen[i]
        loss = ops.mean(loss * batch["weight"] + self.conservative_weight * penalty)
        return loss, seen[0] - targets, 0.5 * penalty

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        """Without SAC's bonus for entropy."""
        return self.critic_target.net.lowest(obs, self.acting.sample(obs, noise)[0])

    def _train_critics(self, batch: Fields, next_value: Tensor, scheduled: Fields) -> Fields:
        targets = td_target(batch["reward"], batch["discount"], next_value)
        (loss, errors, penalty), gradients = self.conservative_gradients(
            batch, targets, self.proposals(batch)
        )
        self.critic_optimizer(gradients, scheduled["learning_rate"])
        return _logged(loss, errors, targets, penalty, self.critic_optimizer)


def _logged(loss: Tensor, errors: Tensor, targets: Tensor, penalty: Tensor, optimizer: Adam) -> Fields:
    return {
        "q_value": errors + targets,
        "td_error": ops.abs(errors),
        "conservative_loss": penalty,
        "loss": loss,
        "grad_norm": grad_norm(optimizer),
    }


class SoftmaxQPolicy(QPolicy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.softmax = Categorical(self.action_size)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        """The penalty makes the values' softmax follow the data's actions, so that is what to sample."""
        return {"action": self.softmax.sample(self.q_values(obs), random)}


class DiscreteCQLLearner(OffPolicyLearner):
    def __init__(self, policy: QPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        self.keep_policy(policy)
        self.target = Target(policy, s.tau)
        set_hyperparameters(self, conservative_weight=s.conservative_weight)
        self.optimizer = Adam(policy.trainable_params(), s.max_grad_norm).keeping_norm()
        self.loss_and_gradients = ms.value_and_grad(self.loss, None, self.optimizer.weights, has_aux=True)

    def loss(self, batch: Fields, targets: Tensor) -> tuple[Tensor, ...]:
        """The loss, the errors and the penalty of each row."""
        q = pick(self.policy.per_action(batch["obs"]), batch["action"])
        penalty = log_sum_exp(self.policy.q_values(batch["obs"]), 1) - q
        loss = ops.mean(huber(q, targets) * batch["weight"] + self.conservative_weight * penalty)
        return loss, q - targets, penalty

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        next_value = pick(self.target.net.q_values(batch["next_obs"]), self.acting.greedy(batch["next_obs"]))
        targets = td_target(batch["reward"], batch["discount"], next_value)
        (loss, errors, penalty), gradients = self.loss_and_gradients(batch, targets)
        self.optimizer(gradients, scheduled["learning_rate"])
        self.target.follow()
        return _logged(loss, errors, targets, penalty, self.optimizer)

    def match_targets(self) -> None:
        self.target.match()


def _policy(setup: Setup) -> Any:
    return (SoftmaxQPolicy if setup.actions.choices else SquashedPolicy)(setup)


def _learner(policy: Any, setup: Setup) -> Any:
    return (DiscreteCQLLearner if setup.actions.choices else CQLLearner)(policy, setup)


class CQLTrainer(OfflineTrainer):
    Settings = CQLSettings
    policy_class = staticmethod(_policy)
    learner_class = staticmethod(_learner)
    action_kinds = ("discrete", "continuous")
    needs_bounds = True

    def settings_changed(self, names: list[str]) -> None:
        super().settings_changed(names)
        if isinstance(self.msrl.learner, SACLearner):
            reset_temperature(self.msrl.learner, self.settings, names)
