"""What a step is worth under another goal, and that asking leaves the environment alone."""

import csv
import dataclasses
import functools
import random
import socket
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from msrl.blocks.envs.goals.relabelling import Goals
from msrl.blocks.envs.make import make_envs
from msrl.blocks.envs.options import EnvOptions
from msrl.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*for each row")


class Lift(gymnasium.Env):
    """It goes down, stays or goes up, to a floor that was called. Away from there a step costs 1."""

    observation_space = Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(0, 9, (1,))))
    action_space = Discrete(3)
    tolerance, stops_at_goal = 0.5, False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < self.tolerance) - 1.0

    def extra(self, action):
        """What no goal changes: a reward, and whether the cable snaps."""
        return 0.0, False

    def observe(self):
        return dict(observation=self.floor, achieved_goal=self.floor, desired_goal=self.call)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.floor, self.call = self.np_random.permutation(10)[:2, None].astype(np.float32)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.floor, self.time = np.clip(self.floor + np.float32(action - 1), 0, 9), self.time + 1
        cost, snaps = self.extra(action)
        reward = float(self.compute_reward(self.floor, self.call, {})) + cost
        arrived = self.stops_at_goal and self.floor[0] == self.call[0]
        return self.observe(), reward, bool(snaps or arrived), self.time == 12, {}


def lift(**members):
    return type("Lift", (Lift,), members)


def rough(self, action):
    snaps = action == 2 and self.time % 5 == 0
    return -0.25 * (action != 1) - 7 * snaps, snaps


class Replay:
    """Random steps, each also taken with another goal in a second environment: that is the right answer."""

    def __init__(self, make, clip_reward=False, count=600, **how):
        self.batch = make_envs(how.pop("env", make), 1, 0, **how)
        self.goals, self.make, self.count = Goals(self.batch, clip_reward), make, count

    def steps(self):
        rng, real, other, rows = np.random.default_rng(0), self.make(), self.make(), []
        for env in (real, other):
            env.reset(seed=0)
        for action in rng.integers(3, size=self.count):
            twin = other.unwrapped
            twin.floor, twin.time = real.unwrapped.floor, real.unwrapped.time
            twin.call = np.clip(twin.floor + rng.integers(-1, 2), 0, 9).astype(np.float32)
            (obs, reward, ended, cut, _), right = real.step(action), other.step(action)[1:3]
            rows.append([*obs["achieved_goal"], *twin.call, *obs["desired_goal"], reward, ended, *right])
            if ended or cut:
                real.reset()
        rows = np.float32(rows)
        return rows[:, :5], rows[:, 5:]

    def check(self):
        steps, right = self.steps()
        right[:, 0] = np.sign(right[:, 0]) if self.goals.clip_reward else right[:, 0]
        # An episode's last step can only get the goal that it achieved.
        possible = (steps[:, -1] == 0) | (steps[:, 0] == steps[:, 1])
        np.testing.assert_allclose(self.goals.outcomes(steps)[possible], right[possible], atol=1e-5)


class Changed(gymnasium.Wrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.change(reward), *rest


def arrives(self, achieved_goal, desired_goal, info):
    return (achieved_goal == desired_goal)[..., 0]


def distance(self, achieved_goal, desired_goal, info):
    return -np.abs(achieved_goal - desired_goal)[..., 0]


TASKS = {
    "costs and falls": lift(extra=rough),
    "a dense reward": lift(extra=rough, compute_reward=distance),
    "a bonus for living": lambda: Changed(Lift(), lambda r: r + 1),
    "a wrapper that scales": lambda: wrappers.TransformReward(lift(extra=rough)(), lambda r: 0.1 * r + 3),
    "a step that scales": lambda: Changed(lift(compute_reward=distance)(), lambda r: r / 20),
    "a bonus for success": lambda: Changed(Lift(), lambda r: r or 10.0),
    "an end at the goal": lift(extra=rough, stops_at_goal=True, compute_terminated=arrives),
    "such an end with no method": lift(extra=rough, stops_at_goal=True),
    "such an end and a dense reward": lift(stops_at_goal=True, compute_reward=distance),
    "such an end that the method lacks": lift(stops_at_goal=True, compute_terminated=lambda *_: False),
    "an end that step ignores": lift(compute_terminated=arrives),
    "a term from the episode": lift(compute_reward=lambda s, *goals: distance(s, *goals) - 0.5 * s.time),
    "a term from info": lift(
        compute_reward=lambda s, a, d, info: distance(s, a, d, info) - info.get("fee", 0)
    ),
}


@pytest.mark.parametrize("clip_reward", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_a_relabelled_step_is_what_the_environment_would_have_given(task, clip_reward):
    Replay(TASKS[task], clip_reward).check()


def test_steps_from_before_a_curriculum_moved_the_tolerance_get_the_present_reward():
    replay = Replay(lift(tolerance=2.5))
    steps = replay.steps()[0]
    steps = steps[steps[:, 1] != steps[:, 2]]
    replay.batch.apply("set", "tolerance", (0.5,), {})
    np.testing.assert_array_equal(replay.goals.outcomes(steps)[:, 0], (steps[:, 0] == steps[:, 1]) - 1)


class Tally:
    def __init__(self):
        self.calls, self.lock, self.line = 0, threading.Lock(), socket.socket()

    def __del__(self):
        self.line.close()

    def reward(self, env, *arguments):
        with self.lock:
            self.calls += self.line is not None
        return Lift.compute_reward(env, *arguments)


class Meddling(Lift):
    """Its methods change all that they can reach. It cannot be copied."""

    def __init__(self):
        self.tally, self.log, self.visits = Tally(), {"goals": []}, np.zeros(1)
        self.compute_reward = functools.partial(self.tally.reward, self)
        self.forget = lambda: setattr(self, "time", -1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        self.log["goals"].append(desired_goal)
        self.visits += 1
        self.forget()
        self.call = self.np_random.uniform(size=1) + np.random.normal() + random.random()
        return False

    def state(self):
        drawn = self.np_random.bit_generator.state, np.random.get_state()[2:], random.getstate()[1][-1]
        return self.tally.calls, self.tally.line.fileno(), self.log, self.visits, self.time, self.call, drawn


@pytest.mark.parametrize(
    "how",
    [
        {"options": EnvOptions(exclusive=True)},
        {"workers": 1},
        {"env": lambda: wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Meddling] * 2))},
        {"env": lambda: AsyncVectorEnv([Meddling], context="spawn")},
    ],
    ids=["exclusive", "workers", "vector", "subprocesses"],
)
def test_no_live_environment_is_touched_though_its_settings_count(how):
    batch = make_envs(how.pop("env", Meddling), 1, 0, **how)
    try:
        with batch.playing():
            before = repr(batch.apply("call", "state", (), {}))
            goals, steps = Goals(batch), np.float32([[3, 4, 8, -1, 0]])
            assert goals.outcomes(steps).tolist() == [[-1, 0]]
            batch.apply("set", "tolerance", (1.5,), {})
            assert goals.outcomes(steps).tolist() == [[0, 0]]
            assert repr(batch.apply("call", "state", (), {})) == before
    finally:
        batch.close()


def progress(self, achieved_goal, desired_goal, info):
    before, self.left = getattr(self, "left", 0), distance(self, achieved_goal, desired_goal, info)
    return self.left - before


def uses_its_line(self, *arguments):
    return self.tally.line.fileno()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrappers.NormalizeReward(Lift()), "normalize_rewards: true"),
        (lambda: wrappers.ClipReward(Lift(), -1, 1), "ClipReward does more than scale"),
        (
            lambda: Changed(lift(extra=rough)(), lambda r: r + 30 * (r % 7 in (0, 6.75))),
            "at the goal",
        ),
        (lift(compute_reward=progress), "depends on earlier calls"),
        (lift(compute_reward=lambda s, a, d, i: distance(s, a, d, i) * ("late" not in i)), "depends on info"),
        (lift(compute_reward=lambda s, a, d, i: distance(s, a, s.call, i)), "same for every desired_goal"),
        (type("Wired", (Meddling,), {"compute_terminated": uses_its_line}), "socket, which cannot be copied"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        Replay(make).check()


def test_a_goals_worth_that_changes_with_the_episode_is_refused():
    replay = Replay(lift(compute_reward=lambda s, *goals: distance(s, *goals) / (1 + s.time % 3)))
    with pytest.raises(UsageError, match="depends on the episode under way"):
        for _ in range(30):
            replay.batch.runner.step(np.int32([1]))
            replay.goals.outcomes(np.float32([[3, 4, 8, -1, 0]]))


def test_a_goal_that_is_hit_exactly_teaches_the_bonus_and_the_ending():
    replay = Replay(lambda: Changed(lift(stops_at_goal=True)(), lambda r: r or 10.0))
    steps = replay.steps()[0]
    steps[steps[:, -1] > 0, 1] = steps[steps[:, -1] > 0, 0]  # as the last step of an episode is relabelled
    is_hit = steps[:, 0] == steps[:, 1]
    assert np.unique(replay.goals.outcomes(steps)[is_hit], axis=0).tolist() == [[10, 1]]


@dataclasses.dataclass
class Floor:
    number: float


def test_a_method_may_compare_records_and_keep_a_log(tmp_path):
    def compute_reward(self, achieved_goal, desired_goal, info):
        self.writer.writerow(achieved_goal)
        print("asked", file=self.log)
        return distance(self, achieved_goal, desired_goal, info) * (1 + (self.top == Floor(9)))

    with (tmp_path / "log").open("w") as log:
        make = lift(compute_reward=compute_reward, top=Floor(9), log=log, writer=csv.writer(log))
        replay = Replay(make)
        assert replay.goals.outcomes(np.float32([[3, 4, 8, -10, 0]])).tolist() == [[-2, 0]]
    assert not (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.ClipReward(Lift(), -1, 1),
        lift(compute_reward=lambda s, a, d, i: Lift.compute_reward(s, a, d, i) * ("late" not in i)),
    ],
)
def test_a_run_from_before_the_refusals_goes_on_with_compute_reward(make):
    with pytest.warns(UserWarning, match="goes on as it began"):
        goals = Goals(batch := make_envs(make, 1, 0), predates_checks=True)
    assert goals.outcomes(np.float32([[3, 3, 8, -1, 0], [3, 4, 8, -1, 0]])).tolist() == [[0, 0], [-1, 0]]
    batch.close()
