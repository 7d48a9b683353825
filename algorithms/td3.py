"""TD3 (Fujimoto et al., 2018): DDPG with two critics, noise on the target action, and a slower actor."""

from typing import ClassVar

import numpy as np
from mindspore import Tensor
from pydantic import Field

from msrl.algorithms.ddpg import DDPGLearner, DDPGSettings, DDPGTrainer, DeterministicPolicy
from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_counts, set_hyperparameters, tick, variable


class TD3Settings(DDPGSettings):
    policy_delay: Count = Field(2, ge=1, le=1 << 20, description="Critic updates for each one of the actor")
    target_policy_noise: Real = Field(0.2, ge=0, description="Spread of the noise on target actions")
    target_noise_clip: Real = Field(0.5, ge=0, description="Limit of that noise")


def smoothed(action: Tensor, random: RandomStream, spread: Tensor, limit: Tensor) -> Tensor:
    """A target's action with noise, so that a narrow peak of the critics is not believed."""
    return clip(action + clip(spread * random.normal(action.shape), -limit, limit), -1.0, 1.0)


class TD3Learner(DDPGLearner):
    n_critics = 2

    def __init__(self, policy: DeterministicPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        set_hyperparameters(self, noise=s.target_policy_noise, noise_clip=s.target_noise_clip)
        set_counts(self, policy_delay=s.policy_delay)
        self.actor_age = variable(0, np.int32)

    def next_action(self, obs: Tensor) -> Tensor:
        return smoothed(self.actor_target.net.greedy(obs), self.random, self.noise, self.noise_clip)

    def actor_is_due(self) -> Tensor:
        return tick(self.actor_age, self.policy_delay)


class TD3Trainer(DDPGTrainer):
    Settings: ClassVar[type[TD3Settings]] = TD3Settings
    learner_class = TD3Learner
