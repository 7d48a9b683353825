"""Rainbow (Hessel et al., 2018): C51 with all of its options on, that explores by noise on its weights."""

import dataclasses
from functools import partial
from typing import Any

from mindspore import Tensor, nn
from pydantic import Field

from msrl.algorithms.c51 import C51Learner, C51Policy, C51Settings, C51Trainer, of_action
from msrl.algorithms.parts import Setup
from msrl.blocks.distributions import best
from msrl.blocks.layers import NoisyDense
from msrl.blocks.networks import Architecture
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real


class RainbowSettings(C51Settings):
    noisy_std: Real = Field(0.5, ge=0, description="First size of the noise, times a layer's √inputs")
    double_q: bool = Field(True, description="The online network chooses the next action")
    dueling: bool = Field(True, description="Learn a state's value apart from its actions' advantages")
    n_step: Count = Field(3, ge=1, le=1024, description="Rewards summed before bootstrapping")
    prioritized_replay: bool = Field(True, description="Draw transitions by their last error")
    prioritized_replay_alpha: Real = Field(0.5, ge=0, le=1, description="Power of the error")
    exploration_initial_eps: Real = Field(0.0, ge=0, le=1, description="First chance of a random action")
    exploration_final_eps: Real = Field(0.0, ge=0, le=1, description="Last chance of a random action")


class RainbowSetup(Setup):
    def architecture(self, role: str) -> Architecture:
        noisy = partial(NoisyDense, std=self.settings.noisy_std)
        return dataclasses.replace(super().architecture(role), wrap_dense=noisy)


class RainbowPolicy(C51Policy):
    """Its greedy actions have no noise."""

    def _network(self, setup: Setup, outputs: int) -> Any:
        return setup.network("policy", outputs, always_head=True)  # so a user's model gets a noisy layer

    def noisy(self, obs: Tensor, random: RandomStream) -> Tensor:
        """Like `per_action`, with one new draw of the noise."""
        x, layers = self.net.before_layers(obs), self.net.layers
        for layer in layers if isinstance(layers, nn.SequentialCell) else [layers]:
            x = layer(x, random) if isinstance(layer, NoisyDense) else layer(x)
        return self._of_outputs(x)

    def exploit(self, obs: Tensor, random: RandomStream) -> Tensor:
        return best(self.means(self.noisy(obs, random), obs))


class RainbowLearner(C51Learner):
    adam_epsilon = 1.5e-4

    def __init__(self, policy: RainbowPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.random = setup.random("learn")

    def logits(self, policy: RainbowPolicy, obs: Tensor, action: Tensor) -> Tensor:
        return of_action(policy.noisy(obs, self.random), action)


class RainbowTrainer(C51Trainer):
    Settings = RainbowSettings
    setup_class = RainbowSetup
    policy_class = RainbowPolicy
    learner_class = RainbowLearner
