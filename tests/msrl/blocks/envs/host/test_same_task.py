"""A resume goes on with the same task and the same yardstick, and a seed fixes its evaluations."""

import collections
import enum
import shutil
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import msrl
from msrl.agent.runs.env_group import EnvGroup
from msrl.blocks.envs.host.plain_values import from_text, to_text
from msrl.blocks.envs.make import make_envs
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

CFG = kit.PPO | {"n_steps": 15}  # a rollout is three whole episodes


class Course(kit.Steps):
    def __init__(self, level=1):
        self.level, self.weather, self.hazard = level, {"wind": 0}, None

    def set_wind(self, speed):
        self.weather["wind"] = speed

    def tell_the_simulator(self, news):
        """As through a socket."""

    def describe(self):
        return f"level {self.level}"


def returns(agent):
    return read_metrics(agent.path / "metrics.csv")["return"]


@pytest.mark.parametrize("workers", [0, 1])
def test_what_was_set_or_called_is_there_after_a_resume(workers):
    with msrl.PPOAgent(env=Course, exp_name="run", cfg=CFG | {"env_workers": workers}) as agent:
        agent.envs.set_attr("level", 2)
        agent.envs.call("raise_level", by=1)
        agent.envs.call("set_wind", np.float32(0.5))
        agent.envs.call("describe")
        agent.eval_envs.set_attr("level", 7)
        agent.train(30, eval_every=30, progress=False)
    with msrl.PPOAgent(env=Course, exp_name="run", resume=True) as again:
        assert again.envs.get_attr("weather") == [{"wind": 0.5}] * 2
        assert len(set(map(id, again.envs.get_attr("weather")))) == 2, "each has its own"
        assert again.train(60, eval_every=30, progress=False).eval_return == 35
        assert returns(again) == [15, 15]
        with again.make_env() as env:
            assert env.unwrapped.level == 3
    assert msrl.load_policy("run", Course, best=True).deploy().eval_value == 5, "another place was asked for"
    assert msrl.load_policy("run", best=True).deploy().eval_value == 35


def test_a_change_since_the_load_wins_and_an_error_takes_a_callbacks_back():
    class Fails(Callback):
        def episode_end(self, params):
            again.envs.set_attr("level", 9)
            raise ZeroDivisionError

    with msrl.PPOAgent(env=Course, exp_name="run", cfg=CFG) as agent:
        agent.envs.set_attr("level", 2)
        agent.train(30, **kit.QUIET)
    with msrl.load("run") as again:
        again.envs.set_attr("level", 4)
        again.train(60, **kit.QUIET)
        with pytest.raises(ZeroDivisionError):
            again.train(90, Fails(), **kit.QUIET)
        again.train(90, **kit.QUIET)
        assert returns(again) == [10, 20, 20]
        assert again.fork("same").envs.get_attr("level") == [4, 4]
        assert again.fork("argument", {"env_kwargs": {"level": 6}}).envs.get_attr("level") == [6, 6]
        assert again.fork("other", env=kit.Steps).envs.get_attr("level") == [1, 1]


def test_a_change_that_no_checkpoint_can_hold_must_be_made_again():
    changes = [
        lambda agent: agent.envs.call("tell_the_simulator", "rain"),
        lambda agent: agent.envs.set_attr("hazard", print),
        lambda agent: agent.eval_envs.set_attr("hazard", print),
    ]
    with msrl.PPOAgent(env=Course, exp_name="run", cfg=CFG) as agent:
        for change in changes:
            change(agent)
        agent.train(30, **kit.QUIET)
    with msrl.load("run") as again:
        with pytest.raises(UsageError, match=r"eval_envs\.set_attr\('hazard'"):
            again.batch_evaluate()
        for change, named in zip(changes, ["tell_the_simulator", "hazard", "eval_envs"], strict=True):
            with pytest.raises(UsageError, match=named):
                again.train(60, **kit.QUIET)
            change(again)
        assert again.train(60, **kit.QUIET).steps == 60


def test_a_new_worker_has_what_calls_changed_or_they_must_be_made_again():
    with msrl.PPOAgent(env=Course, cfg=CFG | {"env_workers": 1}) as agent:
        agent.envs.call("raise_level", by=2)
        agent.envs.call("tell_the_simulator", "rain")
        agent.train(30, **kit.QUIET)
        (worker,) = agent.trainer.msrl.env.runner.workers
        worker.process.kill()
        worker.process.wait()
        with pytest.raises(UsageError, match="tell_the_simulator"):
            agent.train(60, **kit.QUIET)
        with pytest.warns(UserWarning, match="A new one takes its place"):
            agent.envs.call("tell_the_simulator", "rain")
        agent.train(60, **kit.QUIET)
        assert returns(agent) == [15, 15]


class Moon(gymnasium.Wrapper):
    gravity = -9.81

    def land(self):
        self.gravity = self.unwrapped.model.opt.gravity[2] = -1.6
        return self.gravity


@pytest.mark.parametrize(("method", "unstored"), [("land", ["call('land', ...)"]), ("class_name", None)])
def test_a_call_that_also_changes_a_simulator_is_not_taken_for_stored(method, unstored):
    group = EnvGroup(make_envs(lambda: Moon(gymnasium.make("InvertedPendulum-v5")), 2, 0), "envs")
    group.call(method)
    assert group.record() == (unstored and {"values": {}, "unstored": unstored})


def test_values_come_back_with_their_types():
    value = {1: (2.0, [None, "é"]), (0, 1): {True}, "x": np.arange(4, dtype=np.int8)[::2], "p": Path("a")}
    for each in (value, np.float16(3), float("inf"), np.array(2.0)):
        assert repr(from_text(to_text(each))) == repr(each)
    unstorable = [enum.IntEnum("Level", "easy")(1), [print], np.array([None]), np.zeros(10**6)]
    assert list(map(to_text, unstorable)) == [None] * 4


def short(limit=3, **arguments):
    return gymnasium.make("FrozenLake-v1", max_episode_steps=limit, **arguments)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    with msrl.PPOAgent(env=short(9), eval_env=short(), exp_name=folder, cfg=CFG, recipe=False) as agent:
        agent.train(30, eval_every=30, progress=False)
    return folder


@pytest.mark.parametrize(
    ("env", "eval_env", "cause"),
    [
        (short(9), None, r"cannot name \(FrozenLake-v1\). Give it again as eval_env="),
        (short(9), short(4), "another eval_env: its max_episode_steps is 3 there and 4 here"),
        (short(9), "FrozenLake-v1", "another eval_env"),
        (short(9, is_slippery=False), short(), "another env: its arguments .*is_slippery"),
    ],
)
def test_another_environment_trains_on_only_in_a_fork(lake, env, eval_env, cause):
    run = shutil.copytree(lake, Path("run"))
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with msrl.load(run, env, eval_env=eval_env) as agent:
        with pytest.raises(UsageError, match=cause):
            agent.train(60, **kit.QUIET)
        assert agent.fork("fork", eval_env=short(4)).train(30, **kit.QUIET).steps == 30
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def test_the_same_environments_may_be_given_in_another_form(lake):
    with msrl.load(shutil.copytree(lake, "run"), lambda: short(9), eval_env=short) as agent:
        assert agent.train(30, **kit.QUIET).best_return is not None


@pytest.mark.parametrize(
    ("old", "new"), [("eval_episodes: 3", "eval_episodes: 1"), ("activation: tanh", "activation: relu")]
)
def test_an_edit_cannot_change_the_yardstick_or_the_policy(lake, old, new):
    config = shutil.copytree(lake, Path("run")) / "config.yaml"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UsageError, match=r"was changed after the run began.*Put it back"):
        msrl.load_policy("run", short(9))


def test_the_cut_of_endless_episodes_is_part_of_the_yardstick():
    with msrl.PPOAgent(env=Course, exp_name="run", cfg=CFG) as agent:
        agent.train(30, **kit.QUIET)
    with msrl.PPOAgent(env=Course, exp_name="run", cfg={"eval_max_steps": 4}, resume=True) as agent:
        assert agent.train(60, eval_every=30, progress=False).best_return == 4
    with pytest.raises(UsageError, match="eval_max_steps is 4 there and 2 here"):
        msrl.PPOAgent(env=Course, exp_name="run", cfg={"eval_max_steps": 2}, resume=True)


def test_neither_the_clock_nor_an_interruption_chooses_the_evaluations():
    class Slow(Callback):
        def episode_end(self, params):
            time.sleep(0.01)
            if params.eval_result is not None and not params.interrupted:
                params.request_stop()

    def evaluated(agent):
        rows = read_metrics(agent.path / "metrics.csv")
        return [steps for steps, x in zip(rows["steps"], rows["eval_return"], strict=True) if x == x]

    cfg = CFG | {"total_steps": 1800}
    with msrl.PPOAgent(env=Course, exp_name="quick", cfg=cfg) as quick:
        quick.train(progress=False)
    with msrl.PPOAgent(env=Course, exp_name="slow", cfg=cfg) as slow:
        slow.train(callbacks=Slow(), progress=False)
    with msrl.load("slow") as slow:
        slow.train(progress=False)
    # An evaluation has 15 steps, so 485 of training follow it. With its update, a step counts as 1.1.
    assert evaluated(quick) == evaluated(slow) == [90, 540, 990, 1440, 1800]


class Archive(Course):
    def __init__(self):
        super().__init__()
        self.prices, self.rules = np.zeros(20_000), {"a": {"b": {"c": [0] * 100}}}
        self.recent, self.rng = collections.deque([0]), np.random.default_rng(0)

    def change(self, text):
        exec(text, {"self": self})
        self.level += 1
        return self.rng.random()


@pytest.mark.parametrize(
    "text", ["self.prices[-1] = 1", "self.rules['a']['b']['c'][99] = 1", "self.recent[0] = 1"]
)
def test_no_change_is_too_deep_to_be_noticed(text):
    group = EnvGroup(make_envs(Archive, 1, 0), "envs")
    group.call("change", text)
    record, name = group.record(), text[5:].partition("[")[0]
    assert record["unstored"] or set(record["values"]) == {"level", name}


def test_a_fork_of_an_instance_keeps_the_yardstick():
    with msrl.PPOAgent(env=Course(), exp_name="run", cfg=CFG) as agent:
        agent.envs.set_attr("level", 3)
        agent.train(30, **kit.QUIET)
    with agent.fork("fork") as fork:
        assert (fork.envs.get_attr("level"), fork.eval_envs.get_attr("level")) == ([3, 3], [1])


def test_a_fork_straight_after_a_warm_start_has_the_account_of_it():
    with msrl.PPOAgent(env=Course, exp_name="run", cfg=CFG) as agent:
        agent.train(30, **kit.QUIET)
    with msrl.PPOAgent(env=Course, exp_name="warm", cfg=CFG) as warm:
        warm.load_weights("run")
        warm.fork("fork").close()
    with msrl.load("fork") as fork:
        assert fork._manager.run.info["extras"]["forked_from"]["warm_starts"][0]["steps"] == 30
