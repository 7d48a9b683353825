import math
import statistics
from pathlib import Path

import pytest

from msrl.config.yaml_file import parse_assignments
from msrl.errors import UsageError
from msrl.jobs.sweep.planning import Request, parse_seeds
from msrl.jobs.sweep.space import Space


@pytest.fixture
def plan(tmp_path):
    def make(text, algorithm="DQN", assignments=(), **more):
        file = tmp_path / "space.yaml"
        file.write_text(text)
        assigned = parse_assignments(assignments)
        return Request(algorithm, "CartPole-v1", [0, 1], Space.read(file), [], assigned, **more).plan()

    return make


def column(plan, name):
    return [each["varied"][name] for each in plan.configurations]


def test_a_grid_is_every_combination_on_top_of_the_recipe(plan):
    made = plan("gamma: {grid: [0.9, 0.99]}\nbatch_size: [32, 1e2]\nn_step: 2\n", assignments=["tau=0.5"])
    assert [tuple(each["varied"].values()) for each in made.configurations] == [
        (0.9, 32),
        (0.9, 100),
        (0.99, 32),
        (0.99, 100),
    ]
    last = made.configurations[-1]["settings"]
    assert (last["gamma"], last["batch_size"], last["n_step"], last["tau"]) == (0.99, 100, 2, 0.5)
    assert last["double_q"] is True  # the recipe's


def test_a_list_is_one_value_where_the_setting_is_a_list(plan):
    (only,) = plan("net_arch: [32, 16]\nenv_kwargs: {goal: [1, 2]}").configurations
    assert (only["settings"]["net_arch"], only["settings"]["env_kwargs"]) == ([32, 16], {"goal": [1, 2]})
    assert column(plan("net_arch: [[32], [16, 16]]"), "net_arch") == [[32], [16, 16]]


@pytest.mark.parametrize("line", ["env_kwargs: {g: {grid: [1, 2]}}", "env_kwargs.g: {grid_search: [1, 2]}"])
def test_an_environments_argument_can_vary(plan, line):
    made = plan(line, assignments=["env_kwargs.other=x"])
    assert [each["settings"]["env_kwargs"] for each in made.configurations] == [
        {"g": 1, "other": "x"},
        {"g": 2, "other": "x"},
    ]


def test_draws_follow_their_distributions(plan):
    text = (
        "learning_rate: {log-uniform: [1e-5, 1e-1]}\ngamma: {uniform: [0.999, 1]}\nn_step: {uniform: [1, 3]}"
    )
    made = plan(text, samples=600)
    exponents = [math.log10(rate) for rate in column(made, "learning_rate")]
    assert statistics.quantiles(exponents) == pytest.approx([-4, -3, -2], abs=0.02)
    assert statistics.quantiles(column(made, "gamma")) == pytest.approx([0.99925, 0.9995, 0.99975], abs=1e-5)
    assert [column(made, "n_step").count(n) for n in (1, 2, 3)] == pytest.approx([200] * 3, abs=2)


def test_draws_are_the_same_for_each_grid_point_and_follow_the_seed(plan):
    line = "learning_rate: {loguniform: [1e-5, 1e-1]}\n"
    rates = column(plan(line, samples=3), "learning_rate")
    assert column(plan(f"n_step: [1, 2]\n{line}", samples=3), "learning_rate") == rates * 2
    assert column(plan(line, samples=3, sample_seed=1), "learning_rate") != rates


def test_no_configuration_is_run_twice(plan):
    assert sorted(column(plan("n_step: {choice: [1, 2, 3]}"), "n_step")) == [1, 2, 3]
    assert column(plan("batch_size: [100, 1e2]"), "batch_size") == [100]


def test_combinations_that_break_a_rule_are_left_out(plan):
    with pytest.warns(UserWarning, match=r"Left out 1 .*space.yaml, line 1: v_min should be below"):
        made = plan("v_min: [0, 50]\nv_max: [20, 100]", "C51")
    assert [tuple(each["varied"].values()) for each in made.configurations] == [(0, 20), (0, 100), (50, 100)]


def test_the_example_is_valid(plan):
    text = (Path(__file__).parents[4] / "examples" / "sweep.yaml").read_text()
    assert len(plan(text, "PPO", samples=4).configurations) == 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gama: [0.9]", "unknown setting 'gama'. Did you mean gamma"),
        ("seed: [1, 2]", "--seeds"),
        ("gamma: {unifrom: [0, 1]}", "Did you mean uniform"),
        ("gamma: {min: 0, max: 1}", "has min, max, and takes one"),
        ("gamma: {uniform: [0.9, 1.001]}", "gamma should be less than or equal to 1"),
        ("gamma: {uniform: [1, 0.9]}", "low below high"),
        ("gamma: {uniform: 0.9}", "low below high"),
        ("gamma: {choice: []}", "one value or more"),
        ("gamma: 2", "gamma should be less"),
        ("gamma.x: 2", "no mapping"),
        ("learning_rate: {log_uniform: [-5, -2]}", "not their exponents"),
        ("batch_size: {uniform: [1.5, 8]}", "whole number"),
        ("activation: [relu, rleu]", "rleu"),
        ("double_q: {uniform: [0, 1]}", "takes a grid or a choice"),
        ("total_steps: [100, 200]", "cannot vary"),
        ("tau: [0.1, 0.2]", "--set fixes it"),
    ],
)
def test_a_mistake_is_named_with_its_line(plan, line, message):
    with pytest.raises(UsageError, match=rf"space\.yaml, line 2: .*{message}"):
        plan(f"n_step: [1, 2]\n{line}\n", assignments=["tau=0.5"])


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("# nothing", {}, "is empty"),
        ("n_step: [1, 2]", {"samples": 4}, "no choice, uniform"),
        ("gamma: {uniform: [0, 1]}", {"samples": 10**12}, "the limit is"),
    ],
)
def test_a_space_of_no_use_is_refused(plan, text, more, message):
    with pytest.raises(UsageError, match=message):
        plan(text, **more)


@pytest.mark.parametrize(
    ("text", "seeds"),
    [("3", [0, 1, 2]), ("7,", [7]), ("5 0 1", [0, 1, 5]), ("10-12, 1", [1, 10, 11, 12]), ("[1, 2]", [1, 2])],
)
def test_seeds(text, seeds):
    assert parse_seeds(text) == seeds


@pytest.mark.parametrize("text", ["0", "", "-1", "3-1", "1,1", "a", "1.5", "0-99999999999"])
def test_bad_seeds(text):
    with pytest.raises(UsageError, match="--seeds"):
        parse_seeds(text)
