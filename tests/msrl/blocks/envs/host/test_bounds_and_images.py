"""Action bounds that may be nominal, and images that are not bytes."""

import warnings

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import Tensor

import msrl
from msrl.algorithms import DQNTrainer, PPOTrainer, SACTrainer
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.network_file import load_model
from msrl.blocks.storage.network_writer import write_network
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit


class Aim(gymnasium.Env):
    """Pays up to 1 for an action near the observation, in units of `size`."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(-100, 100, (1,))
    size = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(0.2, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        return self.goal, np.exp(-2 * abs(action[0] / self.size - self.goal[0])), True, False, {}


@pytest.mark.slow
def test_ppo_learns_whether_wide_bounds_are_nominal_or_real(monkeypatch):
    trainer = PPOTrainer.build(Aim, {"eval_episodes": 50})
    for size, least in [(1, 0.85), (100, 0.7)]:
        monkeypatch.setattr(Aim, "size", size)
        for seed in range(3):
            for key, value in named_state(PPOTrainer.build(Aim, trainer.settings, seed=seed)).items():
                write(named_state(trainer)[key], value.asnumpy())
            trainer.train(20)
            assert float(trainer.evaluate()) > least


def test_a_file_from_linear_actions_acts_as_it_did(tmp_path):
    linear, stretched = (PPOTrainer.build(Aim, {"action_limit": limit}).policy for limit in (None, "auto"))
    outputs = Tensor(np.float32([[0.01], [0.5], [-9]]))
    assert stretched.to_env(outputs).asnumpy().ravel() == pytest.approx([0.01, np.sinh(0.5), -100], rel=1e-4)
    write_network(linear, tmp_path / "linear.ckpt")
    load_model(stretched, tmp_path / "linear.ckpt")
    assert stretched.to_env(outputs).asnumpy().ravel() == pytest.approx([1, 50, -100])


def test_a_warm_start_is_refused_where_actions_would_change_in_size():
    with msrl.PPOAgent(env=Aim, cfg=kit.PPO | {"action_limit": 2}) as agent:
        agent.train(32, **kit.QUIET)
    with pytest.raises(msrl.MsrlError, match=r"action_limit is 2\.0 there and None here"):
        msrl.PPOAgent(env=Aim, cfg=kit.PPO | {"action_limit": None}).load_weights(agent.path)


def test_an_algorithm_that_needs_real_bounds_says_what_to_set():
    endless = kit.with_spaces(Aim.observation_space, Box(-np.inf, np.inf, (1,)))
    with pytest.raises(UsageError, match=r"unbounded actions.*set action_limit"):
        SACTrainer.build(endless)
    with pytest.warns(EnvWarning, match=r"SAC explores all of.*action_limit"):
        SACTrainer.build(Aim)
    for env, limit, largest in [(endless, 2, 2), (Aim, 2, 2), (Aim, None, 100)]:
        with warnings.catch_warnings():
            warnings.simplefilter("error", EnvWarning)
            policy = SACTrainer.build(env, {"action_limit": limit}).policy
        assert policy.to_env(Tensor([[1.0]])).item() == largest
    with pytest.raises(UsageError, match="leaves no room"):
        SACTrainer.build(kit.with_spaces(Aim.observation_space, Box(5, 9, (1,))), {"action_limit": 2})


DEPTH, PICTURE = Box(0, 10, (16, 20)), Box(0, 1, (16, 20, 3))


def kernels(trainer):
    return [weight.shape[1] for weight in trainer.policy.trainable_params() if weight.ndim == 4][::2]


def test_a_float_image_is_flat_with_a_warning_until_the_setting_says():
    env = kit.with_spaces(PICTURE, Discrete(2))
    with pytest.warns(EnvWarning, match="Set float_images: true") as caught:
        assert kernels(DQNTrainer.build(env, kit.DQN)) == []
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", EnvWarning)
        assert kernels(DQNTrainer.build(env, kit.DQN | {"float_images": False})) == []
        assert kernels(DQNTrainer.build(env, kit.DQN | {"float_images": True, "frame_stack": 2})) == [6]
        DQNTrainer.build(kit.with_spaces(Box(0, 1, (30, 5)), Discrete(2)), kit.DQN)
    with pytest.raises(UsageError, match="no such image"):
        DQNTrainer.build("CartPole-v1", {"float_images": True})


def test_images_of_each_kind_reach_their_cnn_whole_and_scaled():
    space = Dict(depth=DEPTH, joints=Box(0, 1, (7, 3)), picture=PICTURE, screen=Box(0, 255, (8, 8), np.uint8))
    with msrl.DQNAgent(
        env=kit.with_spaces(space, Discrete(4)), cfg=kit.DQN | {"float_images": True}
    ) as agent:
        agent.train(40, **kit.QUIET)
        assert kernels(agent.trainer) == [1, 1, 3]
        stored = agent.trainer.msrl.buffer.sample()["obs"].asnumpy()
        assert (stored[:, :64] % 1 == 0).all() and (stored[:, 64:] % 1 != 0).any()
    seen = space.sample()
    parts = seen["screen"] / 255, seen["depth"] / 10, seen["picture"].transpose(2, 0, 1), seen["joints"]
    inputs = agent.policy.net.inputs(Tensor(agent.encode(seen)[None])).asnumpy()[0]
    np.testing.assert_allclose(inputs, np.concatenate([part.ravel() for part in parts]), rtol=1e-6)
    session = onnxruntime.InferenceSession(agent.export())
    assert session.run(None, {"observation": agent.encode(seen)[None]})[0][0] == agent.predict(seen)


@pytest.mark.parametrize("bound", [50, 5000])
def test_a_new_policy_can_reach_wide_bounds_in_any_unit(bound):
    both_ways, from_zero = (
        PPOTrainer.build(kit.with_spaces(Box(0, 1), Box(low, bound)), kit.PPO).policy for low in (-bound, 0)
    )
    outputs = Tensor(np.float32([[-3], [0], [1], [3]]))
    assert both_ways.to_env(outputs).asnumpy().ravel() == pytest.approx([-bound, 0, np.sinh(1), bound])
    assert from_zero.to_env(outputs).asnumpy().ravel() == pytest.approx([0, bound / 2, bound, bound])
