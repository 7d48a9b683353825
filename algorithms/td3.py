"""TD3 (Fujimoto et al., 2018): DDPG with two critics, noise on the target action, and a slower actor."""

import numpy as np
from mindspore import Tensor, ops
from pydantic import Field

from msrl.algorithms.ddpg import DDPGLearner, DDPGSettings, DDPGTrainer, DeterministicPolicy
from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.settings import Count, Real
from msrl.blocks.state import set_hyperparameters, variable


class TD3Settings(DDPGSettings):
    policy_delay: Count = Field(2, ge=1, le=1 << 20, description="Critic updates for each one of the actor")
    target_policy_noise: Real = Field(0.2, ge=0, description="Spread of the noise on target actions")
    target_noise_clip: Real = Field(0.5, ge=0, description="Limit of that noise")


class TD3Learner(DDPGLearner):
    n_critics = 2

    def __init__(self, policy: DeterministicPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        s = setup.settings
        set_hyperparameters(self, noise=s.target_policy_noise, noise_clip=s.target_noise_clip)
        self.policy_delay = s.policy_delay
        self.actor_age = variable(0, np.int32)

    def next_action(self, obs: Tensor) -> Tensor:
        action = self.actor_target.net.greedy(obs)
        noise = clip(self.noise * self.random.normal(action.shape), -self.noise_clip, self.noise_clip)
        return clip(action + noise, -1.0, 1.0)

    def actor_is_due(self) -> Tensor:
        ops.assign(self.actor_age, (self.actor_age + 1) % self.policy_delay)
        return self.actor_age == 0


class TD3Trainer(DDPGTrainer):
    Settings = TD3Settings
    learner_class = TD3Learner
