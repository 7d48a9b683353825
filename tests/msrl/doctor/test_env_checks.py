"""`msrl doctor --env` finds each fault, and says what to change."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from msrl.cli import main
from msrl.doctor import env_trials
from msrl.doctor.env_checks import examine, settings_for
from tests.msrl.blocks.envs.host import kit


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(env_trials, "_SECONDS_PLAYED", 0.2)
    monkeypatch.setattr("msrl.engine.c.build.compiler", None)  # it compiles nothing


class Shared(kit.Steps):
    time = property(lambda self: Shared.clock, lambda self, value: setattr(Shared, "clock", value))


class Unseeded(kit.Steps):
    def step(self, action):
        return np.float32([np.random.default_rng().random()]), *super().step(action)[1:]


class Outside(kit.Steps):
    observation_space = Box(0, 2, (1,))


class Endless(kit.Steps):
    length = None


class Broken(kit.Steps):
    level = np.nan


class Codes(kit.with_spaces(Box(0, 255, (7, 7, 3), np.uint8), Box(-1, 1))):
    def step(self, action):
        return np.full((7, 7, 3), 9, np.uint8), 0.0, True, False, {}


class Picky(kit.Steps):
    def reset(self, *, seed=None):
        return super().reset(seed=seed)


ONE = kit.Steps()


@pytest.mark.parametrize(
    ("env", "topic", "status", "words"),
    [
        (Shared, "copies", "problem", "set exclusive: true"),
        (lambda: ONE, "copies", "problem", "one object each time"),
        (Unseeded, "seeds", "warning", "at step 1, so runs"),
        (Outside, "bounds", "warning", "was 3, outside 0 to 2"),
        (Endless, "episodes", "warning", "TimeLimit"),
        (Broken, "playing", "problem", "The reward is NaN"),
        (Codes, "scale", "warning", "Pixels reach only 9"),
        (
            kit.with_spaces(Box(0, 1, (10, 10, 4), bool), Box(-1, 1)),
            "observations",
            "warning",
            "float_images",
        ),
        (Picky, "checker", "warning", "options"),
        (
            lambda: gymnasium.wrappers.NormalizeObservation(kit.Steps()),
            "wrappers",
            "problem",
            "normalize_obs",
        ),
        (kit.with_spaces(Box(0, 1, (32, 32)), Box(-1, 1)), "observations", "warning", "float_images: true"),
        (kit.with_spaces(Box(0, 1e4), Box(-1, 1)), "scale", "ok", "normalize_observations: true"),
        (kit.with_spaces(Box(0, 1), Box(-99, 99)), "actions", "warning", "action_limit"),
        (gymnasium.make_vec("CartPole-v1", 2), "kind", "ok", "a vector of 2"),
    ],
)
def test_a_fault_is_found(env, topic, status, words):
    found = [
        each.text for each in examine(env, settings_for([])) if (each.topic, each.status) == (topic, status)
    ]
    assert len(found) == 1 and words in found[0]


def test_exclusive_makes_no_second():
    made = []
    findings = list(examine(lambda: made.append(1) or Shared(), settings_for([{"exclusive": True}])))
    assert made == [1] and {each.status for each in findings} == {"ok"}


def test_goals_are_pointed_out():
    task = Path(__file__).parents[3] / "examples" / "tasks.py"
    assert any("her=true" in each.text for each in examine(f"{task}:BitFlip", settings_for([])))


def test_the_command(capsys):
    assert main(["doctor", "--env", "taxi", "--json"]) == 0
    findings = {each["topic"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert {each["status"] for each in findings.values()} == {"ok"}
    assert findings["algorithms"]["text"] == "A2C, C51, DQN, PG, PPO, PPOOffPolicy, PQN, Rainbow, SAC, SQL"
    assert findings["start with"]["text"].startswith(("PPO", "DQN"))  # by the time of a step
    assert findings["from data"]["text"] == "BC, CQL" and "goals" not in findings
    assert "masks from info" in findings["actions"]["text"] and "steps a second" in findings["speed"]["text"]
    assert main(["doctor", "--env", f"{__name__}:Shared"]) == 1
