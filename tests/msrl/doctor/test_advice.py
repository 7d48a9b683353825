"""Which algorithm `msrl doctor --env` says to start with."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from msrl import algorithms
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.config.yaml_file import parse_assignments
from msrl.doctor.advice import ADVICE, advice_for

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Discrete(3), "PPO PPO DQN DQN"),
        (Box(-1, 1, (2,)), "PPO TD7 TD7 SAC"),
        (Box(0, np.inf, (2,)), "PPO PPO PPO PPO"),
        (MultiDiscrete([2, 2]), "PPO PPO PPO PPO"),
    ],
)
def test_it_follows_the_actions_and_the_cost_of_a_step(space, expected):
    found = [advice_for(ActionSpec.of(space), seconds).algorithm for seconds in (1e-6, 1e-4, 1e-2, 1)]
    assert found == expected.split()


def test_its_settings_are_valid_and_droqs_are_the_examples():
    for each in ADVICE:
        table = algorithms.trainer_class(each.algorithm).Settings
        found = table.resolve(parse_assignments(each.settings.split()))
        assert each.algorithm != "SAC" or found == table.resolve(ROOT / "examples/settings/droq.yaml")
