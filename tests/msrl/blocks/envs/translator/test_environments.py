"""Whole environments beside their compiled twins: Gymnasium's own, its wrappers, and generated ones."""

import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from msrl.blocks.envs.host.translated import preparing, trial
from msrl.blocks.envs.host.translated.saved_state import State
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.translator.errors import Refusal
from tests.fuzz import environments
from tests.fuzz.twins import Twins, held_by, module_of

TASKS = [
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "Taxi-v4",
    "Blackjack-v1",
    "FrozenLake-v1",
]


def assert_compiles(make, steps=300, in_python=8, **how):
    twins = Twins(make, **how)
    for _ in range(3):
        twins.play(steps // 3)
    assert twins.error is None and twins.machine.python_steps <= in_python, twins.machine.site
    return twins


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TASKS)
def test_gymnasiums_own_classes(name):
    assert_compiles(lambda: gymnasium.make(name, max_episode_steps=40))


class Room(gymnasium.Env):
    def __init__(self, pictures=False):
        self.action_space = spaces.Dict(
            turn=spaces.Discrete(3, start=-1), push=spaces.Box(0, 5, (1, 2), np.int8)
        )
        view = spaces.Box(0, 255, (8, 9, 3), np.uint8)
        self.observation_space = (
            view if pictures else spaces.Dict(view=view, doors=spaces.MultiBinary(2), t=spaces.Discrete(9))
        )
        self.pictures = pictures

    def observe(self):
        view = self.np_random.integers(0, 256, (8, 9, 3), np.uint8)
        return view if self.pictures else {"view": view, "doors": view[0, 0, :2] > 99, "t": self.t}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        info = {"costs": {"fuel": action["push"].sum()}, "is_success": np.array([True, self.t > 9])}
        return self.observe(), np.array([action["turn"] * 0.5]), self.t == 8, False, info


class Doors(gymnasium.Env):
    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, source):
        self.source, flags = source, {"action_mask": spaces.MultiBinary(5)} if source == "observation" else {}
        self.observation_space = spaces.Dict(t=spaces.Discrete(9), **flags)
        if source == "method":
            self.action_masks = self.flags

    def flags(self):
        return [True, self.t % 2 == 0, self.t > 3, True, False]

    def answer(self):
        obs = {"t": self.t} | (
            {"action_mask": np.array(self.flags())} if self.source == "observation" else {}
        )
        return obs, {
            "action_mask": (self.flags()[:2], np.array(self.flags()[2:]))
        } if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.answer()

    def step(self, action):
        assert self.flags()[action[0]] and self.flags()[2 + action[1]]
        self.t += 1
        obs, info = self.answer()
        return obs, 1, False, self.t == 8, info


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=20, disable_env_checker=True)


class Doubled(gymnasium.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return 2 * obs, *rest


WRAPPED = {
    "a user's own": lambda: Doubled(pendulum()),
    "actions": lambda: wrappers.ClipAction(wrappers.RescaleAction(pendulum(), np.float32(-1), np.float32(1))),
    "rewards": lambda: wrappers.ClipReward(
        wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(pendulum())), -1, 1
    ),
    "observations": lambda: wrappers.TimeAwareObservation(
        wrappers.DelayObservation(wrappers.RescaleObservation(pendulum(), 0.0, 1.0), 2)
    ),
    "frames": lambda: wrappers.FrameStackObservation(
        wrappers.MaxAndSkipObservation(wrappers.NormalizeObservation(pendulum()), 2), 3
    ),
    "choices": lambda: wrappers.StickyAction(wrappers.DiscretizeAction(pendulum(), 5), 0.3),
    "pictures": lambda: wrappers.ReshapeObservation(
        wrappers.GrayscaleObservation(Room(pictures=True)), (9, 8)
    ),
    "nested": lambda: wrappers.FlattenObservation(wrappers.FilterObservation(Room(), ["doors", "t"])),
    "masks in info": lambda: Doors("info"),
    "masks from a method": lambda: wrappers.TimeLimit(Doors("method"), 5),
    "masks in the observation": lambda: wrappers.FlattenObservation(Doors("observation")),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers(name):
    assert_compiles(WRAPPED[name])


@pytest.mark.slow
@pytest.mark.parametrize("pictures", [False, True])
def test_nested_spaces_info_keys_and_a_frame_stack(pictures):
    options = EnvOptions(info_keys=("costs/fuel",))
    assert_compiles(lambda: Room(pictures), 60, frame_stack=2 if pictures else 1, options=options)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "first", [*range(0, 20, 4), *(pytest.param(k, marks=pytest.mark.thorough) for k in range(20, 40, 4))]
)
def test_generated_environments(first):
    for seed in range(first, first + 4):
        outcome, has_trap, message = environments.attempt(seed)
        assert outcome == "right" or (outcome == "python" and has_trap), (seed, message)


SMALL = """
import itertools, random, statistics, time
import gymnasium
import numpy as np
TOTAL, SHARED, GENERATOR = 0, np.zeros(2), np.random.default_rng(0)

class Env(gymnasium.Env):
    observation_space, action_space, count = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2), 0
    def __init__(self):
        self.t, self.items, self.table, self.alias = 0, [], itertools.count(), SHARED[1:]
        self.huge, self.things = 2**70, np.array([None])
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}
    def down(self, n):
        return 0 if n <= 0 else self.down(n - 1)
    def step(self, action):
        self.t += 1
        STATEMENT
        return 0, 0.0, False, False, {}
"""


def small(statement, tmp_path):
    return module_of(
        SMALL.replace("STATEMENT", statement.replace("\n", "\n        ")), tmp_path / "small_env.py"
    )


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("global TOTAL; TOTAL += 1", "changes `TOTAL`.*Keep the value in `self`"),
        ("Env.count += 1", "changes Env .*which is outside"),
        ("SHARED[0] = self.t", "a global.*its own"),
        ("self.alias += 1", "shared by several environments"),
        ("self.t += np.random.randint(2)", "whole process shares.*self.np_random"),
        ("self.t += random.choice([1, 2])", "self.np_random"),
        ("self.items = [time.time()]", "reads the clock"),
        ("self.items = [self.table.__next__()]", "count .from itertools.*Keep a list"),
        ("self.items = list({self.t, 3})", "order of a set.*sorted"),
        ("self.t = self.down(self.t)", "calls itself"),
        ("self.items = [lambda: self.t]", "function is kept"),
        ("self.items = zip([1], [2])", "zip is not used up"),
        ("open('never', 'w')", "open cannot be compiled"),
        ("self.t += 2**70", "64 bits"),
        ("self.items = list(map(abs, {self.t, 3}))", "order of a set"),
        ("self.items = [statistics.mean([self.t])]", "mean .from statistics.*np.mean"),
        ("self.items = [np.r_[1, self.t]]", "np.concatenate"),
        ("self.t += self.huge % 2", "beyond 64 bits"),
        ("self.t += self.things.ndim", "array of this dtype"),
    ],
)
def test_what_compiled_code_would_do_otherwise_is_refused_with_its_line(statement, said, tmp_path):
    with pytest.raises(Refusal, match=said) as caught:
        Twins(small(statement, tmp_path).Env)
    assert caught.value.place.text in (statement, "return 0 if n <= 0 else self.down(n - 1)")


def test_what_numba_lacks_is_refused_with_its_line(tmp_path):
    statement = "self.t += int(np.percentile(np.arange(5.0), 50, method='lower'))"
    with pytest.raises(Refusal, match=r"np.percentile.*Numba does not have"):
        Twins(small(statement, tmp_path).Env).play(1)


def test_a_generator_that_is_shared_is_refused(tmp_path):
    with pytest.raises(Refusal, match="draws from a generator that is a global"):
        Twins(small("self.t += GENERATOR.integers(2)", tmp_path).Env, n=1)


def test_a_file_that_has_changed_since_its_import_is_not_trusted(tmp_path):
    module = small("self.t += 1", tmp_path)
    (tmp_path / "small_env.py").write_text(SMALL.replace("STATEMENT", "self.t += 22"))
    with pytest.raises(Refusal, match="has changed since it was imported"):
        Twins(module.Env)


def test_a_trial_never_writes_to_what_a_closure_shares():
    seen = []
    twins = Twins(
        lambda: wrappers.TransformReward(pendulum(), lambda reward: seen.append(reward) or reward), n=1
    )
    with pytest.raises(Refusal, match="shared by several"):
        trial.Episodes(twins.machine)
    assert seen == []


def test_the_first_compilation_is_checked_against_python(tmp_path, monkeypatch):
    machine = Twins(small("if self.t == 40:\n    return 1, 0.0, False, False, {}", tmp_path).Env).machine
    episodes = trial.Episodes(machine)
    episodes.results[39][0][:] = 1, 0
    with pytest.raises(Refusal, match="differs from Python at step 40: its observation"):
        trial.compare(machine, episodes)


def test_a_print_at_every_step_is_refused(tmp_path, capsys):
    with pytest.raises(Refusal, match=r"print\(self.t\).*print or log here, in 100% of its steps"):
        preparing.load_checked(Twins(small("print(self.t)", tmp_path).Env).machine)
    assert capsys.readouterr().out == ""


def test_a_long_history_costs_only_its_end_and_garbage_is_collected(tmp_path):
    statement = "self.items.append((self.t, np.full(40, self.t).sum() + len(self.items[-3:])))"
    machine = assert_compiles(small(statement, tmp_path).Env, steps=9000, n=1).machine
    assert len(machine.runner.envs[0].items) == 9000 and machine.words < 2000


def test_a_saved_state_keeps_views_and_shared_parts_and_saves_alike_again(tmp_path):
    statement = "self.board = np.full((90, 90), self.t).T\nself.edge = self.board[::-2, 0]\n"
    statement += "self.items = [[self.t], {self.t, 64, 8}] * 2"
    make = small(statement, tmp_path).Env
    old, new = assert_compiles(make, steps=6, n=1), Twins(make, n=1)

    def state(twins):
        return State(twins.compiled.envs[0], twins.machine.program, twins.machine.layouts)

    saved = json.dumps(state(old).saved())
    for action in state(new).restoring(json.loads(saved)):
        action()
    assert held_by(new.compiled.envs[0]) == held_by(old.python.envs[0])
    assert json.dumps(state(new).saved()) == saved


def test_a_new_process_takes_the_program_from_the_cache_and_new_numbers_need_no_other(tmp_path):
    script = tmp_path / "start.py"
    script.write_text(
        "import sys, gymnasium, numba.core.event as event\n"
        "from msrl.blocks.envs.host.translated.preparing import load_checked\n"
        "from tests.fuzz.twins import Twins\n"
        "twins = Twins(lambda: gymnasium.make('Pendulum-v1', g=float(sys.argv[1])))\n"
        "with event.install_recorder('numba:run_pass') as passes:\n"
        "    load_checked(twins.machine)\n"
        "twins.play(50)\n"
        "print(bool(passes.buffer))\n"
    )
    variables = os.environ | {"PYTHONPATH": os.getcwd()}
    run = [sys.executable, script]
    outputs = [
        subprocess.run([*run, g], env=variables, capture_output=True, text=True, check=True)
        for g in ("10", "3")
    ]
    assert outputs[1].stdout == "False\n"
