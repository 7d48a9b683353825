"""The defaults of PPO, SAC and DQN do not depend on the units of observations and rewards."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor, nn

import msrl
from msrl.algorithms import DQNTrainer, PPOTrainer, SACTrainer
from msrl.blocks.normalizers import CenteredRewards, in_reward_units
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.network_file import load_model
from msrl.blocks.storage.network_writer import write_network
from msrl.callbacks import CheckpointCallback
from tests.msrl.blocks.envs.host import kit

SMALL = {"learning_starts": 64, "batch_size": 16, "net_arch": [16], "buffer_size": 1000}
CFGS = {
    PPOTrainer: {"n_envs": 2, "n_steps": 64, "n_epochs": 2, "net_arch": [16]},
    SACTrainer: SMALL,
    DQNTrainer: SMALL,
}


class Gauge(gymnasium.Env):
    """It pays for the action that fits the sign of its reading."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def __init__(self, unit=1.0, offset=0.0):
        self.unit, self.offset = unit, offset

    def look(self):
        self.reading = self.np_random.normal()
        return np.float32([self.reading * self.unit + self.offset])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        reward = self.reading * (2 * action - 1) * self.unit + self.offset
        return self.look(), reward, False, self.time == 16, {}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", CFGS, ids=lambda kind: kind.__name__)
def test_the_same_is_learnt_in_other_units(kind):
    readings = np.float32([[-2], [-1], [-0.5], [0.5], [1], [2]])
    for seed, (unit, offset) in enumerate([(1, 0), (1000, -50_000), (1e-3, 0.1)]):
        cfg = CFGS[kind] | {"env_backend": "gymnasium", "gamma": 0.9}
        trainer = kind.build(functools.partial(Gauge, unit, offset), cfg, seed=seed)
        while trainer.steps < 4000:
            trainer.train_one_episode()
        assert trainer.policy(Tensor(np.float32(readings * unit + offset))).asnumpy().tolist() == [
            0,
            0,
            0,
            1,
            1,
            1,
        ]


def test_centring_shifts_every_value_alike_also_where_episodes_terminate():
    rewards = CenteredRewards(1, 0.5, policy := nn.Cell(), 1.0)
    reward, terminated = np.float32([3, 5, 40]), np.array([False, False, True])
    rewards.learn_scale(Tensor(reward), Tensor(terminated))
    learnt = rewards.scaled(Tensor(reward), Tensor(np.float32([0.5, 0.5, 0]))).asnumpy()
    values = np.float32([learnt @ [1, 0.5, 0.25], learnt @ [0, 1, 0.5], learnt[2]])
    assert in_reward_units(policy, Tensor(values)).asnumpy() == pytest.approx([15.5, 25, 40])
    assert learnt.mean() == pytest.approx(0, abs=1e-6)


def test_values_come_out_in_the_rewards_units(tmp_path):
    cfg = SMALL | {"gamma": 0.5, "total_steps": 3000, "learning_rate": 3e-3, "target_update_interval": 50}
    agent = msrl.DQNAgent(env=lambda: Gauge(1000, 500), cfg=cfg, exp_name=tmp_path / "run")
    agent.train(**kit.QUIET)
    following = 500 + 1000 * np.sqrt(2 / np.pi)  # half the value of a state, under the best policy
    for policy in (agent, msrl.load_policy(agent.save(tmp_path / "policy.zip"))):
        (values,) = policy.outputs_for(np.float32([[1500]]))["q_values"]
        assert values == pytest.approx([following - 500, following + 1500], abs=400)


@pytest.mark.parametrize(
    ("env", "cfg", "model", "expected"),
    [
        ("CartPole-v1", {}, None, (True, "centered")),
        ("CartPole-v1", {"scale_observations": True, "clip_reward": True}, None, (False, False)),
        ("CartPole-v1", {}, nn.Dense(4, 2), (False, "centered")),
        ("CartPole-v1", {"normalize_observations": True}, nn.Dense(4, 2), (True, "centered")),
        ("FrozenLake-v1", {}, None, (False, "centered")),
    ],
)
def test_a_default_gives_way_where_it_would_do_harm(env, cfg, model, expected):
    settings = DQNTrainer.build(env, cfg, model=model).settings
    assert (settings.normalize_observations, settings.normalize_rewards) == expected


def test_weights_from_before_the_defaults_act_as_they_did(tmp_path):
    old = SACTrainer.build(
        "Pendulum-v1", SMALL | {"normalize_observations": False, "normalize_rewards": False}
    )
    old.train(1, [CheckpointCallback(save_per_episode=1, directory=tmp_path)])
    new = SACTrainer.build("Pendulum-v1", SMALL | {"learning_rate": 0})
    new.train(1, ckpt_path=tmp_path)
    seen = Tensor(np.float32([[0.6, 0.8, 50], [1, 0, -2]]))
    assert np.array_equal(new.policy(seen).asnumpy(), old.policy(seen).asnumpy())
    write_network(old.policy, tmp_path / "old.ckpt")
    with pytest.raises(CheckpointError, match="missing keys"):  # a normaliser that was asked for stays
        load_model(
            SACTrainer.build("Pendulum-v1", SMALL | {"normalize_observations": True}).policy,
            tmp_path / "old.ckpt",
        )
