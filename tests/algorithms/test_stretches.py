"""The graph engine's off-policy loop against the plain one, which the native engine runs."""

import functools
import subprocess
import sys
from types import MethodType

import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import nn

from msrl import CompiledEnv, algorithms
from msrl.algorithms import DQNTrainer, off_policy
from msrl.blocks.state import increase, named_state, variable
from msrl.engine.jit import compiled_methods

SMALL = {"net_arch": [8], "batch_size": 8, "buffer_size": 100, "learning_starts": 12}


class Gusty(CompiledEnv):
    """It draws at every step, shows less than its state, and has episodes that outlast a block of draws."""

    observation_space, action_space = Box(-9, 9, (1,)), Discrete(3)
    state_size, noise_size, max_episode_steps = 2, 1, 150

    def initial_state(self, uniform):
        return uniform - 0.5

    def transition(self, state, action, noise):
        state = 0.9 * state + noise - 0.5 + 0.1 * action.astype(ms.float32).reshape(-1, 1)
        return state, state[:, 1], noise[:, 0] < 0.005

    def observation(self, state):
        return 2.0 * state[:, :1]


class Counting(nn.Cell):
    """A model that changes whenever it is called, which a target network copies."""

    def __init__(self):
        super().__init__()
        self.dense, self.calls = nn.Dense(1, 3, weight_init=0.1, bias_init=0.0), variable(0.0)

    def construct(self, obs):
        increase(self.calls, 1.0)
        return self.dense(obs)


CASES = {
    "DQN": (Gusty, {"target_update_interval": 37}),
    "DQN with normalisers": (
        "CartPole-v1",
        {"normalize_observations": True, "normalize_rewards": True, "target_update_interval": 5, "tau": 0.5},
    ),
    "DQN with draws too large for a block": ("CartPole-v1", {"n_envs": 200, "buffer_size": 999}),
    "C51": (Gusty, {"n_envs": 3, "target_update_interval": 2, "train_freq": 3, "gradient_steps": 2}),
    "SQL": (Gusty, {"n_envs": 4, "target_update_interval": 50, "prioritized_replay": True, "n_step": 3}),
    "TD3": ("Pendulum-v1", {"n_envs": 2, "noise_type": "ornstein-uhlenbeck"}),
    "SAC": ("Pendulum-v1", {"use_sde": True, "use_sde_at_warmup": True}),
    "PPOOffPolicy": ("CartPole-v1", {"n_envs": 2}),
    "DQN with a model": (Gusty, {"target_update_interval": 37}),
}


def history(trainer, rounds=300):
    """What each call reports and leaves behind. The run stops mid-episode, and loses its buffer."""
    seen = []
    for limit in (rounds - 77) * trainer.n_envs + 1, rounds * trainer.n_envs:
        with trainer.stopping_at(limit):
            while trainer.steps < limit:
                *report, others = trainer.train_one_episode()
                state = {key: each.asnumpy().copy() for key, each in named_state(trainer).items()}
                seen.append(([each.asnumpy() for each in (*report, *others)], trainer.logged_values(), state))
        trainer.msrl.buffer.free_memory()
    return seen


def loops_of(trainer):
    return {method.name.rpartition(".")[2] for method in compiled_methods(trainer)}


@pytest.mark.parametrize("case", CASES)
def test_stretches_give_the_results_of_the_plain_loop(case, monkeypatch):
    kind, (env, settings) = algorithms.trainer_class(case.split()[0]), CASES[case]

    def run():
        model = Counting() if "model" in case else None
        trainer = kind.build(env, SMALL | settings, model=model, engine="graph")
        return history(trainer), loops_of(trainer)

    stretched, loops = run()
    monkeypatch.setattr(off_policy, "takes_graph_engine", lambda _: False)
    plain, plain_loops = run()
    assert plain_loops == {"_compiled_episode"}
    # 200 environments overshoot the warm-up, which therefore takes the plain loop.
    assert loops == {"_episode_in_stretches"} | ({"_compiled_episode"} if "large" in case else set())
    assert plain[-1][2]["msrl.actor.commander.updates"] > 150
    np.testing.assert_equal(stretched, plain)


class NoisyRewards(DQNTrainer):
    def learning_reward(self, reward):
        return reward + self.msrl.actor.random.uniform(reward.shape)


def test_a_user_s_method_may_draw_from_the_actor_s_stream():
    trainer = NoisyRewards.build("Acrobot-v1", SMALL, engine="graph")
    with trainer.stopping_at(200):
        trainer.train_one_episode()
    assert trainer.msrl.actor.random.counter.asnumpy() == 3 * 200 - SMALL["learning_starts"]


@pytest.mark.parametrize("on_its_class", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        "observe",
        "count_update",
        "policy.exploit",
        "msrl.learner.learn",
        "msrl.buffer.draw",
        "msrl.env.advance",
    ],
)
def test_a_user_s_method_anywhere_in_the_loop_keeps_the_plain_one(path, on_its_class, monkeypatch):
    trainer = DQNTrainer.build("CartPole-v1", SMALL)
    assert off_policy.allows_stretches(trainer)
    *steps, name = path.split(".")
    part = functools.reduce(getattr, steps, trainer)
    if on_its_class:
        monkeypatch.setattr(type(part), name, lambda *_: None)
    else:
        setattr(part, name, MethodType(lambda *_: None, part))
    assert not off_policy.allows_stretches(trainer)


def test_a_gymnasium_environment_keeps_the_plain_loop():
    assert not off_policy.allows_stretches(DQNTrainer.build("CartPole-v1", {"env_backend": "gymnasium"}))


def test_a_stream_that_is_swapped_in_later_is_the_one_that_is_drawn_from():
    trainer, other = (DQNTrainer.build("CartPole-v1", SMALL, seed=seed, engine="graph") for seed in (0, 1))
    trainer.train(2)
    trainer.msrl.actor.random, steps = other.msrl.actor.random, trainer.steps
    assert steps > SMALL["learning_starts"]
    trainer.train(1)
    assert other.msrl.actor.random.counter.asnumpy() == 2 * (trainer.steps - steps)


IN_ORDER = f"""
import sys, mindspore, numpy
mindspore.runtime.dispatch_threads_num(2)
from msrl.algorithms import DQNTrainer
from msrl.blocks.state import named_state
trainer = DQNTrainer.build("CartPole-v1", {SMALL}, engine="graph")
trainer.train(8)
numpy.savez(sys.argv[1], **{{key: each.asnumpy() for key, each in named_state(trainer).items()}})
"""


def test_mindspore_s_other_scheduler_gives_the_same_run(tmp_path):
    """It launches a graph's operators in order, and is the default on a machine with many cores."""
    subprocess.run([sys.executable, "-c", IN_ORDER, tmp_path / "state.npz"], check=True, timeout=300)
    trainer = DQNTrainer.build("CartPole-v1", SMALL, engine="graph")
    trainer.train(8)
    with np.load(tmp_path / "state.npz") as other:
        for key, each in named_state(trainer).items():
            np.testing.assert_allclose(other[key], each.asnumpy(), rtol=1e-4, atol=1e-6, err_msg=key)
