"""Environments that draw from other generators than `np_random`."""

import random

import numpy as np
import pytest
from gymnasium.spaces import Box

import msrl
from msrl.blocks.envs.make import make_envs
from msrl.blocks.storage.metrics import read_metrics
from tests.msrl.blocks.envs.host import kit


class Dice(kit.Steps):
    observation_space = Box(0, 9, (3,))

    def __init__(self):
        self.built = np.random.rand()

    def reset(self, **arguments):
        super().reset(**arguments)
        return [self.built, np.random.rand(), random.random()], {}

    def step(self, action):
        return [0, 0, 0], np.random.randn() + random.random(), *super().step(action)[2:]


class OwnDice(Dice):
    def __init__(self):
        self.own = {
            "new": np.random.default_rng(0),
            "old": np.random.RandomState(0),
            "plain": random.Random(0),
        }

    def reset(self, **arguments):
        return [generator.random() for generator in self.own.values()], {}


def first_observations(env, seed=1, **how):
    envs = make_envs(env, 4, seed, **how)
    envs.close()
    return envs.obs.asnumpy().copy()


def test_the_seed_reaches_global_generators_in_workers_too():
    found = first_observations(Dice)
    assert len(np.unique(found)) == 12 and not np.isin(first_observations(Dice, 2), found).any()
    np.testing.assert_array_equal(first_observations(Dice, workers=2), found)


@pytest.mark.parametrize("workers", [0, 2])
def test_copies_draw_numbers_of_their_own(workers):
    found = first_observations(OwnDice(), workers=workers)
    assert all(len(set(column)) == 4 for column in found.T)
    np.testing.assert_array_equal(first_observations(OwnDice(), workers=workers), found)


def test_neither_evaluation_nor_the_users_own_draws_change_a_run():
    def run(own_seed, eval_every):
        np.random.seed(own_seed)
        random.seed(own_seed)
        np.random.randn()  # the first of a pair
        with msrl.PPOAgent(env=Dice, seed=1, cfg=kit.PPO) as agent:
            agent.train(128, eval_every=eval_every, progress=False)
        scores = agent.batch_evaluate().returns
        assert np.random.randn(2).tolist() == np.random.RandomState(own_seed).randn(3)[1:].tolist()
        assert random.random() == random.Random(own_seed).random()
        return list(read_metrics(agent.path / "metrics.csv")["return"]), scores

    assert run(5, 0) == run(6, 32)
