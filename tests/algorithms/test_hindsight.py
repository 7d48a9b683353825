"""Hindsight experience replay: where goals come from, and what is computed anew."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import msrl
from examples.tasks import BitFlip
from msrl.algorithms import DQNTrainer, PPOTrainer, SACTrainer
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.state import write
from msrl.errors import UsageError

PLACE = Box(-1e6, 1e6, (2,))
KEYS = ("achieved_goal", "desired_goal", "observation")


class Track(gymnasium.Env):
    """It achieves (its episode's number, the time). An odd episode ends in a fall, and an even one is cut."""

    observation_space, action_space = Dict(dict.fromkeys(KEYS, PLACE)), Discrete(2)
    calls = 0

    def _observation(self):
        place = np.float32([self.number, self.time])
        return dict(zip(KEYS, (place, np.float32([-1, -1]), np.float32([self.length, 0])), strict=True))

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.number, self.length, self.time = self.np_random.integers(10**6), self.np_random.integers(1, 9), 0
        return self._observation(), {}

    def step(self, action):
        self.time += 1
        ended, falls = self.time == self.length, self.number % 2
        return self._observation(), -1.0 - self.time, bool(ended and falls), bool(ended and not falls), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        Track.calls += 1
        return -np.abs(achieved_goal - desired_goal)[..., 1]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


TRACK = {
    "her": True,
    "buffer_size": 30,
    "n_envs": 3,
    "batch_size": 2000,
    "learning_starts": 10**6,
    "gamma": 0.5,
}


@pytest.fixture(scope="module")
def track(make_rig):
    return make_rig("DQN", Track, TRACK)


@pytest.mark.parametrize("steps", [12, 30, 39, 500])
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_goal_is_a_later_step_of_the_same_episode_wherever_the_ring_is(track, steps, reloaded):
    track.start().run(steps)
    buffer = track.trainer.msrl.buffer
    if reloaded:
        write(buffer.newest_row, np.zeros(30))
        track.trainer.state_loaded()
    Track.calls = 0
    batch = {name: value.asnumpy() for name, value in buffer.sample().items()}
    assert Track.calls == 1
    (number, time), goal, length = batch["next_obs"][:, :2].T, batch["next_obs"][:, 2:4], batch["obs"][:, 4]
    np.testing.assert_array_equal(batch["obs"][:, 2:4], goal)
    is_new = goal[:, 0] >= 0
    assert is_new.mean() == pytest.approx(0.8, abs=0.04)
    assert (goal[is_new, 0] == number[is_new]).all()

    stored = buffer.table.floats.asnumpy()[:, -6:-4]
    every_pair = {(n, t, later) for n, t in stored for m, later in stored if m == n and later >= t > 0}
    assert set(zip(number[is_new], time[is_new], goal[is_new, 1], strict=True)) == every_pair

    np.testing.assert_array_equal(batch["reward"], -np.abs(goal[:, 1] - time))
    terminal = (goal[:, 1] == time) | ((time == length) & (number % 2 == 1))
    np.testing.assert_array_equal(batch["discount"], 0.5 * ~terminal)


BITS = {"her": True, "env_kwargs": {"bits": 8}, "total_steps": 12_000, "gamma": 0.9, "net_arch": [128]}


@pytest.mark.slow
def test_it_solves_bit_flipping_and_a_fork_goes_on_with_another_buffer(tmp_path):
    with msrl.DQNAgent(BitFlip, cfg=BITS, exp_name=tmp_path / "run") as agent:
        agent.train(progress=False)
        assert agent.trainer.engine_used == "native"
        assert agent.trainer.logged_values()["td_error"] < 1
        assert agent.batch_evaluate(n_evaluator_episode=50).eval_value > -4  # -3 is the best
    with agent.fork(tmp_path / "fork", {"buffer_size": 3000}) as fork:
        buffer = fork.trainer.msrl.buffer
        newest = buffer.newest_row.asnumpy()[buffer.episode_of.asnumpy()]
        assert set(newest - np.arange(3000)) == set(range(8))


@pytest.mark.slow
def test_python_can_drive_the_loop_with_the_same_result(make_rig, monkeypatch):
    settings = BITS | {
        "learning_starts": 20,
        "gradient_steps": 2,
        "prioritized_replay": True,
        "net_arch": [8],
    }
    inside = make_rig("DQN", BitFlip, settings)
    monkeypatch.setenv("MSRL_HOST_LOOP", "1")
    outside = make_rig("DQN", BitFlip, settings)
    calls = inside.run(100)
    assert calls[-1, -1] == 160 and not outside.trainer.msrl.buffer.samples_in_graph
    np.testing.assert_allclose(outside.run(100), calls, rtol=1e-4)
    outside.assert_learned(inside.learned(), rtol=1e-3, atol=1e-5)


def goals_of(env, **settings):
    trainer = DQNTrainer.build(env, {"her": True, **settings})
    return trainer, trainer.msrl.buffer.outcomes_of


STEPS = np.float32([[5, 2, 5, 4, -1, -1, -3, 0], [5, 2, 5, 2, -1, -1, -3, 0], [5, 2, -1, -1, -1, -1, -3, 1]])


def test_methods_that_take_no_batch_are_called_for_each_row():
    class OneByOne(Track):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -np.linalg.norm((achieved_goal - desired_goal)[1:])

        def compute_terminated(self, achieved_goal, desired_goal, info):
            return np.array_equal(achieved_goal, desired_goal)

    with pytest.warns(EnvWarning, match="for each row"):
        _trainer, outcomes_of = goals_of(OneByOne)
    assert outcomes_of(STEPS).tolist() == [[-2, 0], [0, 1], [-3, 1]]


def test_workers_are_asked_too():
    trainer, outcomes_of = goals_of(Track, n_envs=2, env_workers=2)
    assert outcomes_of(STEPS).tolist() == [[-2, 0], [0, 1], [-3, 1]]
    trainer.close()


def without(name):
    members = {key: value for key, value in vars(Track).items() if key != name and not key.startswith("__")}
    return type("Lacking", (gymnasium.Env,), members)


class Generous(Track):
    """Its goal jumps at the third step, and each step pays 1.5 more than compute_reward says."""

    def _observation(self):
        return super()._observation() | {"desired_goal": np.float32([-1, -1 - (self.time >= 3)])}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - (self.time > 3) + 1.5, *rest


def test_rewards_are_clipped_once_relabelled_and_a_step_whose_goal_jumped_stays_real(make_rig):
    rig = make_rig("DQN", Generous, TRACK | {"clip_reward": True})
    rig.run(30)
    buffer = rig.trainer.msrl.buffer
    batch = {name: value.asnumpy() for name, value in buffer.sample().items()}
    time, is_new = batch["next_obs"][:, 1], batch["next_obs"][:, 2] >= 0
    assert set(time[is_new]) == set(time) - {3} != set(time)
    distance = np.abs(batch["next_obs"][:, 3] - time)
    np.testing.assert_array_equal(batch["reward"], np.sign(1.5 - distance))
    assert set(batch["reward"][is_new]) == {-1, 1}


@pytest.mark.filterwarnings("error:.*for each row")
def test_a_method_may_work_in_place_and_an_unwritten_one_counts_as_absent():
    class Inherited(Track):
        def compute_reward(self, achieved_goal, desired_goal, info):
            achieved_goal -= desired_goal
            return -np.abs(achieved_goal)[..., 1]

        def compute_terminated(self, achieved_goal, desired_goal, info):
            raise NotImplementedError

    _trainer, outcomes_of = goals_of(Inherited)
    assert outcomes_of(STEPS[:2]).tolist() == [[-2, 0], [0, 0]]


def with_space(**parts):
    return type("Other", (Track,), {"observation_space": Dict(parts), "reset": _any_observation})


def _any_observation(self, *, seed=None, options=None):
    return self.observation_space.sample(), {}


class NeedsInfo(Track):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["effort"]


@pytest.mark.parametrize(
    ("kind", "env", "settings", "message"),
    [
        (SACTrainer, "Pendulum-v1", {}, "lacks observation and achieved_goal and desired_goal"),
        (DQNTrainer, with_space(observation=PLACE, desired_goal=PLACE), {}, "lacks achieved_goal:"),
        (DQNTrainer, without("compute_reward"), {}, r"needs compute_reward\(.*which Lacking lacks"),
        (
            DQNTrainer,
            with_space(observation=PLACE, desired_goal=PLACE, achieved_goal=Discrete(2)),
            {},
            "one kind",
        ),
        (DQNTrainer, NeedsInfo, {}, "empty info.*KeyError: 'effort'"),
        (DQNTrainer, Track, {"n_step": 3}, "n_step should be 1"),
        (PPOTrainer, Track, {}, "a setting of C51, CrossQ, DDPG, DQN, Rainbow, SAC, .* and TQC"),
    ],
)
def test_an_environment_is_told_what_it_lacks(kind, env, settings, message):
    with pytest.raises(UsageError, match=message):
        kind.build(env, {"her": True, **settings})


@pytest.mark.parametrize(
    "leaf",
    [
        Discrete(5, start=2),
        MultiDiscrete([2, 3]),
        Box(0, 255, (9, 8, 3), np.uint8),
        Box(0, 1, (2, 3), np.float64),
    ],
)
def test_a_goal_reaches_the_environment_as_it_gave_it(leaf):
    spec, members = ObservationSpec.of(Dict(goal=leaf)), np.array([leaf.sample() for _ in range(4)])
    found = spec.parts[0].decode(np.stack([spec.encode({"goal": each}) for each in members]))
    assert found.dtype == members.dtype
    np.testing.assert_allclose(found, members, rtol=1e-6)


def test_a_fork_that_drops_hindsight_clips_the_stored_rewards():
    trainer = DQNTrainer.build(Track, {"clip_reward": True, "buffer_size": 2})
    table = trainer.msrl.buffer.table
    write(table.floats, np.full(table.floats.shape, -4))
    write(trainer.msrl.buffer.size, 2)
    trainer.settings_changed(["her"])
    assert table.floats.asnumpy()[:, table.place("reward")].tolist() == [-1, -1]
