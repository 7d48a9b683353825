"""The logged values, against values that are known in advance. With a learning rate of 0 they stay so."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor

import msrl
from msrl import algorithms
from msrl.blocks.state import named_state, write
from msrl.callbacks.loss import DivergedError
from tests.former_defaults import as_before

FROZEN = {"learning_rate": 0, "net_arch": [], "n_envs": 1}
REPLAY = FROZEN | {"learning_starts": 4, "batch_size": 1, "buffer_size": 100}


class Coin(gymnasium.Env):
    """Episodes of one step, which show `sides` in turn and pay what they show."""

    observation_space = Box(-9, 9, (1,))

    def __init__(self, continuous=False, sides=(1.0,)):
        self.action_space, self.sides, self.count = Box(-1, 1, (2,)) if continuous else Discrete(2), sides, -1

    def reset(self, *, seed=None, options=None):
        self.count += 1
        self.side = self.sides[self.count % len(self.sides)]
        return np.float32([self.side]), {}

    def step(self, action):
        info = {"fuel": 3 * self.side, "engine": {"heat": np.float32([7])}}
        return np.float32([0]), self.side, True, False, info | ({"is_success": True} if self.side > 0 else {})


def trainer_of(name, env, settings, **last):
    """Its weights are 0, but for those whose key ends as given."""
    trainer = algorithms.trainer_class(name).build(env, as_before(name, settings))
    for key, parameter in named_state(trainer).items():
        if key.endswith(("weight", "bias")):
            value = next((v for end, v in last.items() if key.replace(".", "_").endswith(end)), 0.0)
            write(parameter, np.broadcast_to(value, parameter.shape))
    return trainer


def logged(trainer, calls):
    for _ in range(calls):
        loss = trainer.train_one_episode()[0]
    return trainer.logged_values() | {"loss": float(loss)}


def test_a_value_learner():
    settings = REPLAY | {"total_steps": 100, "exploration_fraction": 1, "exploration_final_eps": 0}
    found = logged(trainer_of("DQN", Coin, settings | {"max_grad_norm": 0.1}, bias=4.0), 10)
    # Huber's slope is 1, for one weight and one bias. The norm is that before clipping.
    expected = {"q_value": 4, "td_error": 3, "loss": 2.5, "grad_norm": math.sqrt(2)}
    assert found == pytest.approx(expected | {"epsilon": 0.9, "learning_rate": 0, "success_rate": 1})


def test_a_distributional_learner_reports_in_units_of_return():
    found = logged(trainer_of("C51", Coin, REPLAY | {"v_min": 0, "v_max": 10, "n_atoms": 11}), 10)
    assert [found[key] for key in ("q_value", "td_error", "loss")] == pytest.approx([5, 4, math.log(11)])


def test_critics_and_an_actor_that_learns_at_every_second_update():
    trainer = trainer_of("TD3", lambda: Coin(True), REPLAY, bias=4.0)
    calls = [logged(trainer, count) for count in (5, 1)]
    assert [each["actor_loss"] for each in calls] == [None, -4] and calls[1]["actor_grad_norm"] == 0
    assert (calls[1]["q_value"], calls[1]["td_error"]) == (4, 3)
    assert calls[1]["critic_loss"] == calls[1]["loss"]


def test_a_policy_gradient_learner_and_what_episodes_end_with():
    settings = FROZEN | {"n_steps": 8, "batch_size": 8, "n_epochs": 2, "log_std_init": -1}
    settings |= {"info_keys": ["fuel", "engine/heat"], "ent_coef": 0.1, "normalize_advantage": False}
    trainer = trainer_of("PPO", lambda: Coin(True, (3, -1)), settings, critic_layers_0_weight=0.5)
    found = logged(trainer, 2)
    entropy = 2 * (-1 + 0.5 * math.log(2 * math.pi * math.e))
    expected = {"entropy": entropy, "action_std": math.exp(-1), "approx_kl": 0, "clip_fraction": 0}
    expected |= {"explained_variance": 0.75, "value_loss": 1.25, "policy_loss": -0.5}
    expected |= {"success_rate": 0.5, "info/fuel": 3, "info/engine/heat": 7, "learning_rate": 0}
    expected["loss"] = -0.5 + 0.5 * 1.25 - 0.1 * entropy
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_the_clipped_losses_by_hand():
    trainer = trainer_of("PPO", Coin, FROZEN | {"clip_range_vf": 0.5}, critic_layers_0_bias=3.0)
    ratios, ones = np.array([0.5, 0.9, 1.1, 2.0]), np.ones(4)
    batch = {"obs": ones[:, None], "log_prob": np.log(0.5 / ratios), "advantage": ratios, "weight": ones}
    batch = {
        key: Tensor(np.float32(value)) for key, value in (batch | {"value": ones, "return": 5 * ones}).items()
    }
    batch["action"] = Tensor(np.zeros(4, np.int32))
    found = trainer.msrl.learner.learn(batch, trainer.msrl.actor.commander())
    found = {key: value.asnumpy().mean() for key, value in found.items() if value is not None}
    assert found["approx_kl"] == pytest.approx(np.mean(ratios - 1 - np.log(ratios)), abs=1e-6)
    assert (found["clip_fraction"], found["entropy"]) == pytest.approx((0.5, math.log(2)))
    assert found["value_loss"] == (5 - 1.5) ** 2


def test_target_kl_ends_a_rollouts_updates():
    cfg = {
        "net_arch": [8],
        "n_envs": 2,
        "n_steps": 32,
        "batch_size": 64,
        "n_epochs": 50,
        "learning_rate": 0.01,
    }
    updates = []
    for target_kl in (1e-6, 0.01, 1e3):
        trainer = algorithms.PPOTrainer.build("CartPole-v1", as_before("PPO", cfg | {"target_kl": target_kl}))
        updates.append(int(trainer.train_one_episode()[3][2]))
        assert trainer.logged_values()["approx_kl"] <= 1.5 * target_kl
        stopping = trainer.logged_values()["stopping_kl"]
        assert stopping is None if updates[-1] == 50 else stopping > 1.5 * target_kl
    assert updates[0] <= 1 < updates[1] < updates[2] == 50


def test_a_nan_names_the_first_value_that_went_bad(tmp_path):
    cfg = FROZEN | {"n_steps": 4, "normalize_rewards": False}
    agent = msrl.A2CAgent(env=Coin, exp_name=tmp_path, cfg=cfg)
    agent.train(8, progress=False, eval_every=0)
    write(agent.policy.critic.layers[0].bias, 1e30)  # its square overflows
    with pytest.raises(DivergedError, match="first value to be NaN or infinite was value_loss, in update 3"):
        agent.train(16, progress=False, eval_every=0)


def test_replayed_rewards_are_scaled_by_the_spread_of_returns():
    trainer = trainer_of("DQN", lambda: Coin(sides=(4, -4)), REPLAY | {"normalize_rewards": True})
    assert logged(trainer, 40)["td_error"] == pytest.approx(1, abs=1e-3)
    assert np.abs(trainer.msrl.replay_buffer_sample()["reward"].asnumpy()) == 4


def test_drifting_noise_has_its_memory_and_forgets_at_an_episodes_start():
    settings = REPLAY | {"noise_type": "Ornstein-Uhlenbeck", "action_noise": 0.1, "learning_starts": 0}
    trainer = trainer_of("DDPG", "Pendulum-v1", settings | {"n_envs": 64, "buffer_size": 64 * 256})
    logged(trainer, 2)
    rows = Tensor(np.arange(64 * 256, dtype=np.int32))
    actions = trainer.msrl.buffer.read(rows)["action"].asnumpy().reshape(256, 64)
    assert (actions[1:200] - 0.9985 * actions[:199]).std() == pytest.approx(0.01, rel=0.05)
    assert np.corrcoef(actions[198], actions[199])[0, 1] > 0.99
    assert abs(np.corrcoef(actions[199], actions[200])[0, 1]) < 0.4
