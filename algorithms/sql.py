"""Soft Q-learning (Haarnoja et al., 2017) for discrete actions: DQN with a soft maximum."""

from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.dqn import DQNLearner, QPolicy, QSettings
from msrl.algorithms.off_policy import OffPolicyTrainer
from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import Categorical
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Real
from msrl.blocks.state import set_hyperparameters


class SQLSettings(QSettings):
    alpha: Real = Field(0.1, ge=1e-6, description="Temperature, in units of reward")


def soft_value(q: Tensor, alpha: Tensor | float) -> Tensor:
    """alpha * logsumexp(q / alpha) for each row of q [B, A]."""
    return alpha * ops.logsumexp(q / alpha, 1)


class SoftPolicy(QPolicy):
    """Collects with actions drawn from softmax(Q / alpha)."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        set_hyperparameters(self, alpha=setup.settings.alpha)
        self.distribution = Categorical(self.action_size)

    def usual_draws(self, n_envs: int) -> tuple[tuple[int, ...], ...]:
        return *super().usual_draws(n_envs), (n_envs, self.action_size)

    def exploit(self, obs: Tensor, random: RandomStream) -> Tensor:
        return self.distribution.sample(self.q_values(obs) / self.alpha, random)


class SQLLearner(DQNLearner):
    def next_value(self, obs: Tensor) -> Tensor:
        return soft_value(self.target.net.q_values(obs), self.policy.alpha)


class SQLTrainer(OffPolicyTrainer):
    Settings = SQLSettings
    policy_class = SoftPolicy
    learner_class = SQLLearner
    action_kinds = ("discrete",)
