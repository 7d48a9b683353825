import math

import pytest

from msrl.algorithms.ppo import PPOSettings
from msrl.blocks.schedules import SettingSchedule
from msrl.config.yaml_file import parse_assignments
from msrl.errors import UsageError


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ({"linear": [1, 0]}, [1, 0.75, 0.5, 0, 0]),
        ({"Cosine": ["1", 0]}, [1, 0.5 + 0.5**1.5, 0.5, 0, 0]),
        ({"exponential": [1, 1e-4]}, [1, 0.1, 0.01, 1e-4, 1e-4]),
        ({"linear": [0, 1], "steps": 500}, [0, 0.5, 1, 1, 1]),
        ({"linear": [0, 1], "start": 250, "steps": 500}, [0, 0, 0.5, 1, 1]),
        ([[250, 2], [750, 4], [1000, 4], [1001, 0]], [2, 2, 3, 4, 0]),
    ],
)
def test_values(written, values):
    schedule = SettingSchedule.read(written)
    assert [schedule.at(step, 1000)[0] for step in (0, 250, 500, 1000, 5000)] == pytest.approx(values)
    assert SettingSchedule.read(schedule.written()) == schedule


def test_a_value_holds_until_the_step_that_it_names():
    schedule = SettingSchedule.read([[100, 1], [1100, 0]])
    assert [schedule.at(step, 5)[1] for step in (0, 100, 109, 110, 1100)] == [100, 110, 110, 120, math.inf]
    assert schedule.at(109, 5) == schedule.at(100, 5)


def test_a_layer_replaces_a_schedule_and_a_final_value(tmp_path):
    recipe = {"learning_rate": {"linear": [1, 0]}, "clip_range_final": 0, "gamma": {"linear": [0, 1]}}
    given = parse_assignments(
        ["learning_rate={cosine: [1e-3, 0]}", "clip_range=[[0, .3], [9, .1]]", "gamma=1"]
    )
    settings = PPOSettings.resolve(recipe, given)
    assert (settings.learning_rate, settings.clip_range, settings.clip_range_final) == (1e-3, 0.3, None)
    assert {key: x.shape for key, x in settings.scheduled.items()} == {
        "learning_rate": "cosine",
        "clip_range": "points",
    }
    (file := tmp_path / "config.yaml").write_text(settings.to_yaml())
    assert PPOSettings.resolve(file).model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gamma": [0.9, 0.99]}, "gamma should be a number, or a schedule such as"),
        ({"gamma": {"cos": [0.9, 0.99]}}, "the shapes are linear, cosine, exponential"),
        ({"gamma": [[5, 0.9], [5, 0.99]]}, "whose steps rise"),
        ({"gamma": [[0, 0.9], [0.5, 0.99]]}, "whole number"),
        ({"ent_coef": {"exponential": [1, 0]}}, "both ends above 0"),
        (
            {"ent_coef": [[0, 1], [5, -1], [9, 1]]},
            "ent_coef should be greater than or equal to 0, but it is -1",
        ),
        ({"learning_rate": {"linear": [1, 0]}, "learning_rate_final": 0}, "leave learning_rate_final out"),
        ({"n_epochs": {"linear": [4, 1]}}, "n_epochs should be a number"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(UsageError, match=message):
        PPOSettings.resolve(values)
