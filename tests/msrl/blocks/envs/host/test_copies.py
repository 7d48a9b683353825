"""Every copy of an instance is what its user made of it."""

import collections
import csv
import itertools
import sys
import threading
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward

import msrl
from msrl.algorithms import DQNTrainer
from msrl.blocks.envs.host.copying.copies import duplicate, pack, unpack
from msrl.blocks.envs.make import make_envs
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit


def sent(env):
    return unpack(pack(lambda: env))()


ROUTES = pytest.mark.parametrize("copy", [duplicate, sent])


def pay(env):
    env.reset(seed=0)
    return env.step(0)[1]


class Pump(kit.Steps, EzPickle):
    """Pays the product of numbers that lie at several depths, some beside what cannot be copied."""

    def __init__(self):
        EzPickle.__init__(self)
        self.valves = {"lock": threading.Lock(), "open": [1.0]}
        self.pipes = np.ones(2)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        with self.valves["lock"]:
            return obs, reward * self.valves["open"][0] * self.pipes[1], *rest


class Tariff:
    rate = 1.0

    def __getstate__(self):
        return {}


class Forgetful(kit.Steps):
    def __init__(self):
        self.tariff = Tariff()

    def __reduce__(self):
        return Forgetful, ()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.tariff.rate, *rest


@ROUTES
def test_what_a_class_leaves_out_of_its_copies_is_put_back(copy):
    pump, forgetful = Pump(), Forgetful()
    pump.level, pump.valves["open"][0], pump.pipes[1] = 2, 3.0, 5.0
    forgetful.level, forgetful.tariff.rate = 7, 11.0
    twin = copy(TimeLimit(pump, 9))
    assert (pay(twin), pay(copy(forgetful))) == (30, 77)
    assert twin.unwrapped.valves["lock"] is not pump.valves["lock"] and twin.unwrapped.pipes is not pump.pipes


def trajectory(env):
    env.action_space.seed(0)
    return [env.reset(seed=3)[0], *(env.step(env.action_space.sample())[:2] for _ in range(25))]


def heavier(env):
    env.model.body_mass[1:] *= 3
    env.model.opt.timestep /= 2


@ROUTES
@pytest.mark.parametrize(
    ("package", "env_id", "change"),
    [
        ("mujoco", "Reacher-v5", heavier),
        ("Box2D", "LunarLander-v3", lambda env: setattr(env, "enable_wind", True)),
        ("Box2D", "BipedalWalker-v3", lambda env: setattr(env.fd_edge, "friction", 0.0)),
        ("ale_py", "ALE/Boxing-v5", lambda env: env.ale.setFloat("repeat_action_probability", 0.9)),
    ],
)
def test_a_simulator_is_copied_as_it_is_also_after_use(copy, package, env_id, change):
    pytest.importorskip(package)
    env = gymnasium.make(env_id)
    before = trajectory(env)
    change(env.unwrapped)
    found, expected = trajectory(copy(env)), trajectory(env)
    np.testing.assert_equal(found, expected)
    assert not np.array_equal(expected[-1][0], before[-1][0]), "the change shows"


@ROUTES
def test_a_wrapper_keeps_looking_into_its_own_simulator(copy):
    pytest.importorskip("mujoco")
    from gymnasium.envs.mujoco.reacher_v5 import ReacherEnv

    class Arm(ReacherEnv):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.angles = self.data.qpos[:2]

    env = Arm()
    data = env.data
    twin = copy(TransformReward(env, lambda _: data.time))
    twin.reset(seed=0)
    assert twin.step(np.ones(2))[1] == twin.unwrapped.dt and data.time == 0
    np.testing.assert_array_equal(twin.unwrapped.angles, twin.unwrapped.data.qpos[:2])


class Gauge:
    def __init__(self, env):
        self.env = env


def by_closure(base):
    return lambda _: base.time


def by_default(base):
    return lambda _, env=base: env.time


def by_helper(base):
    gauge = Gauge(base)
    return lambda _: gauge.env.time


def by_global(base):
    return eval("lambda _: base.time", {"base": base})


def by_counting(_):
    count = 0

    def reward(_):
        nonlocal count
        count += 1
        return count

    return reward


@pytest.mark.parametrize("reward", [by_closure, by_default, by_helper, by_global, by_counting])
def test_a_function_in_a_wrapper_belongs_to_its_copy(reward):
    base = kit.Steps()
    envs = make_envs(TransformReward(base, reward(base)), 3, 0)
    envs.runner.envs[0].step(0)
    assert envs.runner.step(np.int32([0, 0, 0]))[1].tolist() == [2, 1, 1]


def test_a_function_goes_on_sharing_what_is_no_part_of_the_environment():
    schedule = {"scale": 1}
    twin = duplicate(TransformReward(kit.Steps(), lambda reward: reward * schedule["scale"]))
    schedule["scale"] = 4
    assert pay(twin) == 4


@ROUTES
def test_views_and_built_in_methods_stay_with_their_owner(copy):
    env = kit.Steps()
    env.board, env.log = np.zeros((3, 3)), []
    env.column, env.note = env.board[:, 1], env.log.append
    twin = copy(env)
    twin.board[2, 1] = 8
    twin.note("moved")
    assert (twin.column.tolist(), twin.log, env.log) == ([0, 0, 8], ["moved"], [])


class Connected(Pump):
    ports = itertools.count(5000)

    def __init__(self):
        super().__init__()
        self.port = next(self.ports)


def attached():
    pump = Pump()
    pump.meter = threading.Lock()
    return pump


def weakly_held():
    env = TransformObservation(base := kit.Steps(), abs, None)
    env.base = weakref.ref(base)
    return env


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Connected, "port is new"), (attached, "meter was set"), (weakly_held, "weak reference")],
)
def test_what_no_copy_can_have_is_refused(make, cause):
    with pytest.raises(UsageError, match=f"{cause}.*Pass a factory"):
        make_envs(make(), 2, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_copies_follow_an_instance_that_changes_later(workers):
    pump = Pump()
    trainer = DQNTrainer.build(TimeLimit(pump, 9), kit.DQN | {"n_envs": 2, "env_workers": workers})
    envs, evaluation = trainer.msrl.env, trainer.msrl.eval_env

    def rewards():
        with envs.playing():
            return envs.runner.step(np.int32([0, 0]))[1].tolist()

    pump.valves["open"][0] = 3.0
    assert envs.runner.needs_restart()
    trainer.drop_episodes()
    assert rewards() == [3, 3]
    pump.level = 2  # as a callback would, during training
    assert not envs.runner.needs_restart() and rewards() == [6, 6]
    envs.runner.originals.read_fully()
    pump.pipes[1] = 5.0
    with evaluation.playing():
        assert evaluation.runner.step(np.int32([0]))[1] == 30
    trainer.close()


@pytest.mark.parametrize("workers", [0, 1])
def test_copies_follow_a_later_change_within_mujoco(workers):
    pytest.importorskip("mujoco")
    env = gymnasium.make("Reacher-v5")
    envs = make_envs(env, 2, 0, workers=workers)
    assert not envs.runner.needs_restart()
    env.unwrapped.model.dof_damping[0] = 7
    assert [model.dof_damping[0] for model in envs.apply("get", "model", (), {})] == [7, 7]
    envs.close()


def test_playing_in_an_instance_by_hand_restarts_training():
    env = kit.Steps()
    envs = make_envs(env, 2, 0)
    with envs.playing():
        envs.runner.step(np.int32([0, 0]))
    assert not envs.runner.needs_restart()
    env.step(0)
    assert envs.runner.needs_restart()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_is_scored_in_each_member_as_it_is_now(kind):
    vector = kind([Pump] * 3)
    vector.set_attr("level", [1, 2, 4])
    with msrl.DQNAgent(env=vector, cfg=kit.DQN) as agent:
        vector.set_attr("length", 2)
        assert agent.batch_evaluate(4, 6).returns == [2, 4, 8] * 2
        assert float(agent.trainer.evaluate()) == pytest.approx(14 / 3)
    vector.close()


def test_a_closure_shares_the_containers_that_it_only_reads():
    knob, recent, count = {"by": 1.0}, collections.deque([1.0]), {"calls": [0]}

    def scale(reward):
        count["calls"][0] += 1
        found = {}
        found["pay"] = reward * knob["by"] * recent[-1]
        return found["pay"] * count["calls"][0]

    first, second = (duplicate(TransformReward(kit.Steps(), scale)) for _ in range(2))
    knob["by"], recent[0] = 2.0, 3.0
    assert [pay(first), pay(first), pay(second)] == [6, 12, 6]


class Remote(kit.Steps):
    """Connects when it is first used, and a copy connects anew."""

    connected = False

    def __getstate__(self):
        return self.__dict__ | {"lock": None, "writer": None, "connected": False}

    def step(self, action):
        if not self.connected:
            self.lock, self.connected = threading.Lock(), True
            self.writer = csv.writer(sys.stderr)
        with self.lock:
            return super().step(action)


@ROUTES
def test_a_class_that_leaves_out_its_connection_is_copied_its_own_way(copy):
    env = Remote()
    env.level = 4
    assert pay(env) == pay(copy(env)) == 4


def from_parquet(file, values):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame({"price": values}).to_parquet(file)
    return pandas.read_parquet(file)


def mapped(file, values):
    np.float64(values).tofile(file)
    return {"price": np.memmap(file, np.float64, "r")}


@pytest.mark.parametrize("read", [from_parquet, mapped])
def test_copies_follow_data_that_lies_in_a_files_memory(read, tmp_path):
    env = kit.Steps()
    env.data = read(tmp_path / "old", [1.0, 2.0])
    envs = make_envs(env, 2, 0)
    env.data = read(tmp_path / "new", [3.0, 4.0])
    envs.restart_from_python()
    assert [list(each["price"]) for each in envs.apply("get", "data", (), {})] == [[3, 4]] * 2
