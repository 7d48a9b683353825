"""Random network distillation (Burda et al., 2019): a bonus for observations that are seldom seen.

A predictor learns the outputs of a fixed random network, and its error is the bonus. That has a scale and a
value network of its own, and its returns run on across episodes. Only the advantages are added up.
"""

import dataclasses
from typing import Literal

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.credit import Credit
from msrl.algorithms.parts import Setup
from msrl.blocks.bounds import clip
from msrl.blocks.losses import advantages, squared_error
from msrl.blocks.networks import ImageFeatures, Inputs
from msrl.blocks.normalizers import Rewards, RunningMoments
from msrl.blocks.policy import Fields
from msrl.blocks.settings import Real, Settings
from msrl.blocks.state import borrow, set_hyperparameters
from msrl.errors import UsageError
from msrl.trainer.handler import MSRL

_OUTPUTS = 64
_CLIP = 5.0  # standard deviations


class BonusSettings(Settings):
    exploration_bonus: Literal["rnd"] | None = Field(
        None, description="rnd: seek out unfamiliar observations"
    )
    bonus_coef: Real = Field(0.5, ge=0, description="Weight of the bonus's advantage, beside the reward's")
    bonus_gamma: Real = Field(0.99, ge=0, lt=1, description="Discount of the bonus")


def _network(setup: Setup, outputs: int) -> nn.Cell:
    """The critic's layers, without any that would hide how far out an observation lies."""
    plain = {"activation": "relu", "layer_norm": False, "dropout": None, "orthogonal": True}
    layers, spec = dataclasses.replace(setup.architecture("critic"), **plain), setup.observations  # type: ignore[arg-type]
    if not spec.images:
        return layers.mlp(spec.input_shape[0], outputs)
    images = ImageFeatures(spec, layers)
    return nn.SequentialCell([images, layers.mlp(images.width, outputs)])


class RND(nn.Cell):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        if setup.agents:
            raise UsageError("exploration_bonus is for a single agent, and this environment is a game.")
        s = setup.settings
        self.inputs = Inputs(setup.observations)
        self.moments = RunningMoments(self.inputs.shape)
        self.target, self.predictor = _network(setup, _OUTPUTS), _network(setup, _OUTPUTS)
        self.value = _network(setup, 1)
        self.optimizer = setup.adam(self.predictor.trainable_params() + self.value.trainable_params())
        self.rewards = Rewards(s.n_envs, s.bonus_gamma, normalize=True)

    def whitened(self, obs: Tensor) -> Tensor:
        """Pixels too, unlike the policy's own normaliser."""
        return clip(self.moments.scale(self.inputs(obs) - self.moments.mean), -_CLIP, _CLIP)

    def novelty(self, x: Tensor) -> Tensor:
        return squared_error(self.predictor(x), ops.stop_gradient(self.target(x))).mean(1)

    def loss(self, batch: Fields) -> Fields:
        x = self.whitened(batch["obs"])
        novelty, value_loss = self.novelty(x), squared_error(self.value(x).reshape(-1), batch["bonus_return"])
        return {"novelty": novelty, "bonus_value_loss": value_loss, "loss": ops.mean(novelty + value_loss)}

    def learn(self, batch: Fields, rate: Tensor) -> Fields:
        values = self.optimizer.minimize(self.loss, batch, learning_rate=rate)
        return {name: values[name] for name in ("novelty", "bonus_value_loss")}


class BonusCredit(Credit):
    """A step's bonus is the novelty of the observation that its environment shows next."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl)
        borrow(self, env=msrl.env, rnd=msrl.learner.rnd)
        set_hyperparameters(self, bonus_coef=msrl.settings.bonus_coef)
        self.backwards = Tensor(np.arange(msrl.settings.n_steps)[::-1].copy(), ms.int32)

    def advantages(self, rollout: Fields, reward: Tensor, next_value: Tensor) -> Tensor:
        """[rows, 3]: the reward's advantage, the bonus's, and the bonus's return."""
        rnd = self.rnd
        rnd.moments.add(rnd.inputs(rollout["obs"]))
        x = rnd.whitened(ops.concat((rollout["obs"], self.env.obs)))
        novelty, value = self.by_time(rnd.novelty(x), rnd.value(x))
        bonus = self._scaled(novelty[1:])
        never_done = ops.zeros_like(bonus)
        own = advantages(bonus, value[:-1], value[1:], never_done, rnd.rewards.gamma, self.gae_lambda)
        of_reward = super().advantages(rollout, reward, next_value)
        return ops.stack((of_reward, own.reshape(-1), (own + value[:-1]).reshape(-1)), 1)

    def _scaled(self, novelty: Tensor) -> Tensor:
        """[T, n], divided by the spread of its discounted sums so far."""
        rewards, none = self.rnd.rewards, ops.zeros_like(novelty)
        carried = ops.concat((novelty[:1] + rewards.gamma * rewards.discounted, novelty[1:]))
        # Advantages sum what follows a step. On reversed time, they sum what came before.
        sums = advantages(ops.gather(carried, self.backwards, 0), none, none, none, rewards.gamma, 1.0)
        ops.assign(rewards.discounted, sums[0])
        rewards.learn_scale(sums)
        return rewards.scaled(novelty)

    def batch(self, steps: Fields, advantage: Tensor) -> Fields:
        of_reward, of_bonus, bonus_return = ops.unstack(advantage, 1)
        added = {"advantage": of_reward + self.bonus_coef * of_bonus, "bonus_return": bonus_return}
        return super().batch(steps, of_reward) | added
