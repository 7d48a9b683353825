"""Policies with a CNN."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete


class Spot(gymnasium.Env):
    """A bright spot shows for one frame, on a noisy screen. After one more, name the half where it was."""

    observation_space = Box(0, 255, (8, 8, 1), np.uint8)
    action_space = Discrete(2)

    def screen(self, spot):
        image = self.np_random.integers(0, 40, (8, 8, 1), np.uint8)
        image[self.row, self.column] = 255 * spot
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.row, self.column), self.asked = self.np_random.integers(1, 7, size=2), False
        return self.screen(spot=True), {}

    def step(self, action):
        ended, self.asked = self.asked, True
        return self.screen(spot=False), float(ended and action == self.column // 4), ended, False, {}


class SpotAndSign(Spot):
    """Name the half that has the spot, and repeat the sign."""

    observation_space = Dict({"screen": Spot.observation_space, "sign": Discrete(2)})
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        screen, _ = super().reset(seed=seed)
        self.shown = {"screen": screen, "sign": int(self.np_random.integers(2))}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.column // 4 * 2 + self.shown["sign"]), True, False, {}


def scores(rig, steps):
    results = []
    for seed in range(3):
        rig.start(seed).run(steps)
        results.append(float(rig.trainer.evaluate()))
    return results


@pytest.mark.slow
def test_dqn_learns_from_stacked_frames(make_rig):
    settings = {"frame_stack": 2, "buffer_size": 1000, "learning_starts": 200, "target_update_interval": 100}
    sizes = {"total_steps": 2000, "batch_size": 16, "train_freq": 2, "net_arch": [32], "eval_episodes": 100}
    rig = make_rig("DQN", Spot, settings | sizes)
    assert min(scores(rig, 2000)) >= 0.9  # guessing gives 0.5
    frames = rig.trainer.msrl.buffer.frames.frames.asnumpy()
    assert frames.dtype == np.uint8 and frames.shape == (1001, 64), "one frame for each step"


def test_ppo_learns_from_a_dict_with_an_image(make_rig):
    settings = {"n_envs": 4, "n_steps": 32, "n_epochs": 3, "batch_size": 32, "learning_rate": 0.002}
    rig = make_rig("PPO", SpotAndSign, settings | {"net_arch": [32], "eval_episodes": 100})
    assert min(scores(rig, 3000)) >= 0.9  # the screen alone, or the sign alone, gives 0.5


@pytest.mark.slow
def test_an_actor_and_a_critic_that_share_a_cnn_learn(make_rig):
    settings = {"n_envs": 4, "n_steps": 32, "n_epochs": 3, "batch_size": 32, "learning_rate": 0.002}
    settings |= {"net_arch": [32], "eval_episodes": 100, "share_features_extractor": True}
    rig = make_rig("PPO", SpotAndSign, settings)
    assert min(scores(rig, 3000)) >= 0.9
    policy, obs = rig.trainer.policy, rig.trainer.msrl.env.obs
    assert sum(weight.ndim == 4 for weight in policy.trainable_params()) == 2, "one CNN of two layers"
    assert sum(weight.ndim == 2 for weight in policy.trainable_params()) == 3, (
        "one hidden layer, and two heads"
    )
    for found, expected in zip(
        policy.head_and_value(obs), (policy.head(obs), policy.value(obs)), strict=True
    ):
        np.testing.assert_array_equal(found.asnumpy(), expected.asnumpy())
