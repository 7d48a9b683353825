"""Conservative Q-learning (Kumar et al., 2020): SAC or double DQN, with unseen actions' values held down.

The penalty is the soft maximum of a state's values, less the value of the action in the data.
"""

import math
from typing import Any

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.dqn import QPolicy
from msrl.algorithms.off_policy import OffPolicyLearner
from msrl.algorithms.offline import OfflineTrainer, OfflineValueSettings
from msrl.algorithms.parts import Setup
from msrl.algorithms.sac import SACLearner, TemperatureSettings, reset_temperature
from msrl.algorithms.settings import CriticLayerSettings
from msrl.algorithms.soft_policies import SquashedPolicy, squash
from msrl.algorithms.sql import soft_value
from msrl.blocks.bounds import clip
from msrl.blocks.distributions import Categorical, pick
from msrl.blocks.losses import huber, squared_error, td_target
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters
from msrl.errors import UsageError


class CQLSettings(TemperatureSettings, OfflineValueSettings):
    """The defaults are for returns with a spread of 1, which `normalize_rewards` gives them."""

    ent_coef_init: Real = Field(0.01, gt=0, description="Where a learned temperature starts")
    conservative_weight: Real = Field(0.1, ge=0, description="Weight of the penalty on unseen actions")
    penalty_temperature: Real = Field(0.005, gt=0, description="Of its soft maximum, in units of value")
    bounded_penalty: bool = Field(True, description="The logged action is among those that it compares")
    cloning_weight: Real = Field(1.0, ge=0, description="Pull of a logged action that beats the actor's")
    n_action_samples: Count = Field(
        10, ge=1, le=1024, description="Continuous actions from each of three sources, to estimate it"
    )


def _repeated(x: Tensor, count: int) -> Tensor:
    """[B, ...] to [count * B, ...]."""
    return ops.concat((x,) * count)


class CQLLearner(SACLearner):
    """The soft maximum is an integral. It is sampled uniformly, and from the policy here and one step on."""

    def __init__(self, policy: SquashedPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        self.count, self.bounded = s.n_action_samples, s.bounded_penalty
        self.log_count, self.log_volume = math.log(3 * self.count), policy.action_size * math.log(2)
        set_hyperparameters(self, conservative_weight=s.conservative_weight, softness=s.penalty_temperature)
        set_hyperparameters(self, cloning_weight=s.cloning_weight)

    def proposals(self, batch: Fields) -> Fields:
        """The "proposed" actions [3 * count * B, D], and the "log_density" [3 * count, B] of drawing them."""
        rows, size = batch["action"].shape
        here, there = (self.acting.mean_and_log_std(batch[key]) for key in ("obs", "next_obs"))
        mean, log_std = (_repeated(ops.concat(pair), self.count) for pair in zip(here, there, strict=True))
        action, log_density = squash(mean, log_std, self.random.normal(mean.shape))
        anywhere = 2.0 * self.random.uniform((self.count * rows, size)) - 1.0
        evenly = ops.zeros((self.count * rows,)) - self.log_volume
        log_density = ops.concat((log_density, evenly)).reshape(-1, rows)
        return {"proposed": ops.concat((action, anywhere)), "log_density": log_density}

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        return super().learn(batch | self.proposals(batch), scheduled)

    def next_value(self, obs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        """Without SAC's bonus for entropy."""
        return self.critic_target.net.lowest(obs, self.acting.sample(obs, noise)[0])

    def critic_loss(self, batch: Fields, targets: Tensor) -> Fields:
        seen, log_density = self.critics(batch["obs"], batch["action"]), batch["log_density"]
        unseen = self.critics(_repeated(batch["obs"], 3 * self.count), batch["proposed"])
        squared_errors = penalty = 0.0
        for q, proposed_q in zip(seen, unseen, strict=True):
            scores = proposed_q.reshape(log_density.shape) / self.softness - log_density
            if self.bounded:  # or a logged action that the proposals never meet could rise without end
                scores = ops.concat((scores, (q / self.softness + self.log_volume).expand_dims(0)))
            soft_maximum = self.softness * (ops.logsumexp(scores, 0) - self.log_count)
            squared_errors, penalty = squared_errors + squared_error(q, targets), penalty + soft_maximum - q
        loss = ops.mean(squared_errors * batch["weight"] + self.conservative_weight * penalty)
        return _values(loss, seen[0], targets, penalty / 2)

    def held_out_loss(self, batch: Fields) -> Tensor:
        """The critics' error without the penalty, for targets of the greedy policy."""
        targets = self.targets(batch, ops.zeros_like(batch["action"]), 0.0)
        return sum(squared_error(q, targets) for q in self.steady_critics(batch["obs"], batch["action"]))

    def actor_loss(self, batch: Fields, noise: Tensor, temperature: Tensor) -> Fields:
        """SAC's, and a pull toward each logged action by as much as the critics prefer it to the actor's.

        The penalty raises peaks at the logged actions. By the slope alone, an actor would stay on a low one.
        """
        mean, log_std = self.policy.mean_and_log_std(batch["obs"])
        action, log_prob = squash(mean, log_std, noise)
        value = self.value_for_actor(batch["obs"], action)
        lead = ops.stop_gradient(ops.relu(self.value_for_actor(batch["obs"], batch["action"]) - value))
        logged = clip(batch["action"], -0.995, 0.995)  # a bound itself lies infinitely far out before tanh
        distance = squared_error(mean, 0.5 * ops.log((1.0 + logged) / (1.0 - logged))).mean(1)
        loss = ops.mean(temperature * log_prob - value + self.cloning_weight * lead * distance)
        return {"loss": loss, "entropy": -ops.mean(log_prob)}


def _values(loss: Tensor, q: Tensor, targets: Tensor, penalty: Tensor) -> Fields:
    return {"q_value": q, "td_error": ops.abs(q - targets), "conservative_loss": penalty, "loss": loss}


class SoftmaxQPolicy(QPolicy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.softmax = Categorical(self.action_size)
        set_hyperparameters(self, softness=setup.settings.penalty_temperature)

    def explore(self, obs: Tensor, random: RandomStream, settings: Fields) -> Fields:
        """The penalty makes the values' softmax follow the data's actions, so that is what to sample."""
        return {"action": self.softmax.sample(self.q_values(obs) / self.softness, random)}


class DiscreteCQLLearner(OffPolicyLearner):
    def __init__(self, policy: QPolicy, setup: Setup) -> None:
        super().__init__()
        s = setup.settings
        for name in (name for name in CriticLayerSettings.model_fields if getattr(s, name) is not None):
            raise UsageError(f"With discrete actions CQL has one network, and no critic. Leave {name} out.")
        self.keep_policy(policy)
        self.target = Target(policy, s.tau)
        set_hyperparameters(self, conservative_weight=s.conservative_weight)
        self.optimizer = setup.adam(policy.trainable_params())

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        rate = scheduled["learning_rate"]
        values = self.optimizer.minimize(self.loss, batch, self.targets(batch), learning_rate=rate)
        self.target.follow()
        return values

    def targets(self, batch: Fields) -> Tensor:
        next_value = pick(self.target.net.q_values(batch["next_obs"]), self.acting.greedy(batch["next_obs"]))
        return td_target(batch["reward"], batch["discount"], next_value)

    def held_out_loss(self, batch: Fields) -> Tensor:
        """Without the penalty."""
        return huber(pick(self.acting.per_action(batch["obs"]), batch["action"]), self.targets(batch))

    def loss(self, batch: Fields, targets: Tensor) -> Fields:
        q = pick(self.policy.per_action(batch["obs"]), batch["action"])
        penalty = soft_value(self.policy.q_values(batch["obs"]), self.policy.softness) - q
        loss = ops.mean(huber(q, targets) * batch["weight"] + self.conservative_weight * penalty)
        return _values(loss, q, targets, penalty)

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
