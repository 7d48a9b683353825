"""However a network scores them, forbidden actions are neither chosen nor learnt from."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from mindspore import Tensor

from msrl import algorithms
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state, write
from tests.datasets import random_dataset

ROWS = 64
ONE, SEVERAL = Discrete(3), MultiDiscrete([2, 3])
MIXED = Tuple([Discrete(2), Box(-1, 1), Discrete(3)])
FLAGS = {1: np.float32([0, 1, 1]), 2: np.float32([0, 1, 0, 1, 1])}  # by the number of discrete elements
SCHEDULED = {
    name: Tensor(np.float32(value))
    for name, value in dict(epsilon=0.5, learning_rate=0, clip_range=0.2).items()
}


class Barred(gymnasium.Env):
    """The first choice of each element is forbidden, since that one would win a tie."""

    observation_space = Box(-1, 1, (2,))

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {"action_mask": FLAGS[1 if self.action_space is ONE else 2]}


def build(name, actions, folder, **settings):
    if name in algorithms.OFFLINE:
        settings["dataset"] = random_dataset(folder, Barred.observation_space, actions)
    settings |= {"net_arch": [], "n_envs": 1}
    trainer = algorithms.trainer_class(name).build(lambda: Barred(actions), settings)
    flags = FLAGS[len(trainer.msrl.env.action_spec.choices)]
    return trainer, flags, Tensor(np.tile(np.float32([0.3, -0.7, *flags]), (ROWS, 1)))


def set_scores(trainer, flags, allowed, forbidden):
    """In targets too. The scores are the last biases, and no others have their number."""
    for key, bias in named_state(trainer.msrl.learner).items():
        if key.endswith("bias") and bias.size >= len(flags):
            scores = np.where(flags, allowed, forbidden)
            if hasattr(trainer.policy, "atoms"):  # the score is the logit of the higher of two atoms
                scores = np.stack([np.zeros(len(flags)), scores], 1).ravel()
            write(bias, np.pad(scores, (bias.size - len(scores), 0)))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "actions", "settings"),
    [
        ("DQN", ONE, {}),
        ("C51", ONE, {"n_atoms": 2}),
        ("SQL", ONE, {"alpha": 1e-6}),
        ("CQL", ONE, {}),
        ("BC", SEVERAL, {}),
        ("PPOOffPolicy", ONE, {}),
        ("PPO", MIXED, {}),
    ],
)
def test_no_score_gets_one_chosen(name, actions, settings, tmp_path):
    trainer, flags, obs = build(name, actions, tmp_path, **settings)
    policy, random, spec = trainer.policy, RandomStream(0, "test"), trainer.msrl.env.action_spec
    for allowed, forbidden in [(0, 1e30), (-1e12, 0), (-1e30, 0), (1e30, 3e38), (-np.inf, 0), (np.nan, 0)]:
        set_scores(trainer, flags, allowed, forbidden)
        chosen = [policy.greedy(obs), policy.explore(obs, random, SCHEDULED)["action"]]
        if hasattr(trainer.settings, "learning_starts"):
            chosen.append(policy.warm_up(obs, random, SCHEDULED)["action"])
        for action in chosen:
            choices = action.asnumpy().reshape(ROWS, -1)[:, spec.is_choice]
            assert ((choices > 0) & (choices < spec.choices)).all(), (allowed, forbidden)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "actions", "settings"),
    [
        ("DQN", ONE, {}),
        ("DQN", ONE, {"double_q": True}),
        ("C51", ONE, {"n_atoms": 2}),
        ("SQL", ONE, {}),
        ("CQL", ONE, {}),
        ("BC", SEVERAL, {}),
        ("PPO", MIXED, {"ent_coef": 1}),
    ],
)
def test_their_scores_change_no_update(name, actions, settings, tmp_path):
    trainer, flags, obs = build(name, actions, tmp_path, **settings)
    spec, rng = trainer.msrl.env.action_spec, np.random.default_rng(0)
    names = ("reward", "discount", "weight", "advantage", "return", "log_prob")
    batch = {name: Tensor(rng.random(ROWS, np.float32)) for name in names}
    batch |= {"obs": obs, "next_obs": obs, "action": Tensor(np.ones((ROWS, *spec.shape), spec.dtype))}

    def update(allowed, forbidden):
        set_scores(trainer, flags, allowed, forbidden)
        values = trainer.msrl.learner.learn(dict(batch), SCHEDULED)
        return {name: float(value.asnumpy().mean()) for name, value in values.items() if value is not None}

    for allowed in (0, -1e12):
        low, high = update(allowed, -1e15), update(allowed, 1e15)
        assert np.isfinite(list(low.values())).all() and high == pytest.approx(low, rel=1e-4)
