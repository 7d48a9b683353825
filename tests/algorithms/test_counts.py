"""Counts that change no shape are inputs of the graph, so a sweep over them compiles once."""

import pytest
from gymnasium.spaces import Box, Discrete

import msrl
from msrl.blocks.noise import HeldDraws
from msrl.engine.jit import compiled_methods
from tests.teams import Nim

SMALL = {"net_arch": [8], "batch_size": 8}
OFF_POLICY = {"learning_starts": (8, 11), "train_freq": (2, 3), "gradient_steps": (2, 5)}
ON_POLICY = SMALL | {"n_envs": 2, "n_steps": 8, "n_epochs": 1}


@pytest.mark.parametrize(
    ("name", "env", "fixed", "counts", "updates"),
    [
        ("DQN", "CartPole-v1", {}, OFF_POLICY | {"target_update_interval": (1, 7)}, (24, 35)),
        ("TD3", "Pendulum-v1", {}, OFF_POLICY | {"policy_delay": (1, 3)}, (24, 35)),
        ("PPO", "CartPole-v1", {"n_envs": 2, "n_steps": 8}, {"n_epochs": (1, 3)}, (4, 12)),
    ],
)
def test_other_counts_run_the_same_code_and_take_effect(name, env, fixed, counts, updates, tmp_path):
    sources = set()
    for k in range(2):
        cfg = SMALL | fixed | {key: values[k] for key, values in counts.items()}
        with msrl.supported_algo[name](env, cfg=cfg, exp_name=tmp_path / str(k), recipe=False) as agent:
            agent.train(32, eval_every=0, progress=False)
            sources.add(compiled_methods(agent.trainer)[0].source.text)
            assert int(agent.trainer.msrl.actor.commander.updates) == updates[k]
    assert len(sources) == 1


def draws_left(trainer):
    return next(int(cell.left) for _, cell in trainer.cells_and_names() if isinstance(cell, HeldDraws))


def snapshots(trainer):
    return int(trainer.credit.pool.count)


@pytest.mark.parametrize(
    ("env", "fixed", "setting", "read", "expected"),
    [
        ("Pendulum-v1", {"use_sde": True}, "sde_sample_freq", draws_left, {4: 0, 7: 3}),
        (Nim, {"opponent_pool": 4}, "opponent_interval", snapshots, {16: 4, 32: 2}),
    ],
)
def test_other_periods_run_the_same_code_and_take_effect(env, fixed, setting, read, expected, tmp_path):
    sources = set()
    for period, count in expected.items():
        cfg = ON_POLICY | fixed | {setting: period}
        with msrl.PPOAgent(env, cfg=cfg, exp_name=tmp_path / str(period), recipe=False) as agent:
            agent.train(64, eval_every=0, progress=False)
            sources.add(compiled_methods(agent.trainer)[0].source.text)
            assert read(agent.trainer) == count
    assert len(sources) == 1


class Endless(msrl.CompiledEnv):
    """Pays 1 for each step."""

    observation_space, action_space, state_size = Box(0, 1, (1,)), Discrete(2), 1

    def initial_state(self, uniform):
        return uniform

    def observation(self, state):
        return state

    def transition(self, state, action):
        return state, 0.0 * state[:, 0] + 1.0, state[:, 0] < 0


def test_another_limit_of_an_evaluation_runs_the_same_code_and_takes_effect(tmp_path):
    sources = set()
    for limit in (5, 9):
        cfg = ON_POLICY | {"eval_max_steps": limit}
        with msrl.PPOAgent(Endless, cfg=cfg, exp_name=tmp_path / str(limit)) as agent:
            assert float(agent.trainer.evaluate()) == limit
            sources.add(tuple(method.source.text for method in compiled_methods(agent.trainer)))
    assert len(sources) == 1 and sources != {()}
