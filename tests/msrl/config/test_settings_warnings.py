import pytest

from msrl import algorithms
from msrl.agent import catalogue
from msrl.config.settings_warnings import settings_warnings


def settings(algorithm, env, **changes):
    return algorithms.trainer_class(algorithm).Settings.resolve(
        catalogue.recipe_file(algorithm, env), changes
    )


@pytest.mark.parametrize("algorithm", algorithms.NAMES + algorithms.MULTI_AGENT)
def test_no_recipe_is_doubted(algorithm):
    for env in catalogue.env_supported(algorithm):
        recipe = settings(algorithm, env)
        assert settings_warnings(recipe, 1) == settings_warnings(recipe, recipe.total_steps) == {}


@pytest.mark.parametrize(
    ("changes", "about"),
    [
        ({"learning_rate": 0, "learning_rate_final": 1e-4}, ["learning_rate"]),
        ({"learning_rate": 0, "learning_rate_final": None}, []),
        ({"action_noise": 0, "action_noise_final": 0.1}, ["action_noise"]),
        ({"total_steps": 5000}, ["learning_starts"]),
        ({"total_steps": 5001}, []),
    ],
)
def test_a_change_that_the_rest_of_the_recipe_undoes(changes, about):
    changed = settings("TD3", "LunarLanderContinuous-v3", **changes)
    assert list(settings_warnings(changed, changed.total_steps)) == about


@pytest.mark.parametrize(
    ("below", "start", "end"),
    [
        ({"clip_range": 0.3}, "5e-2", None),
        ({}, 0.05, None),
        ({"clip_range": 0.3}, 0.15, 0.1),
        ({"clip_range": 0.05}, 0.05, 0.1),  # a run that was stored so
    ],
)
def test_a_start_below_an_inherited_end_is_constant(below, start, end):
    table = algorithms.trainer_class("PPO").Settings
    assert table.resolve(below | {"clip_range_final": 0.1}, {"clip_range": start}).clip_range_final == end


def test_a_setting_whose_switch_is_off_is_pointed_out():
    table = algorithms.trainer_class("PPO").Settings
    assert list(settings_warnings(table(lstm_hidden_size=8), 1000)) == ["lstm_hidden_size"]
    assert not settings_warnings(table(lstm_hidden_size=8, recurrent="gru"), 1000)
