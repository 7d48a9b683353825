"""Agents on a user's own Gymnasium class that msrl has compiled."""

import dataclasses
import enum
import json
import re
import shutil
from collections import deque

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import msrl
from msrl import cli
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.host.translated import machine, preparing, steps
from msrl.blocks.state import named_state
from msrl.callbacks import Callback
from msrl.errors import UsageError

PPO = {
    "n_envs": 4,
    "n_steps": 32,
    "batch_size": 64,
    "n_epochs": 1,
    "net_arch": [8],
    "total_steps": 1024,
    "eval_episodes": 2,
}
COMPILED = PPO | {"env_backend": "compiled"}
VISITS = []


class Weather(enum.Enum):
    CALM, STORMY = 0, 1


@dataclasses.dataclass
class Order:
    size: float
    days: int


class Shop(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Discrete(3)

    def __init__(self):
        self.prices, self.fee, self.breaks_at = 2 + np.sin(np.arange(60.0)), 0.1, -1
        self.stock, self.sales, self.lifetime = np.zeros(1), deque([0.0], 3), 0

    def observe(self):
        return np.array(
            [self.stock[0], len(self.orders), self.weather.value, np.mean(self.sales)], np.float32
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock[:], self.orders, self.day, self.weather = 1, [], 0, Weather.CALM
        return self.observe(), {}

    def step(self, action):
        self.day, self.lifetime = self.day + 1, self.lifetime + 1
        if self.lifetime == self.breaks_at:
            raise LookupError(f"no supplier on day {self.lifetime}")
        self.orders.append(Order(float(action), 2))
        for order in self.orders:
            order.days -= 1
        self.stock += sum(order.size for order in self.orders if not order.days)
        self.orders = [order for order in self.orders if order.days]
        self.weather = Weather(int(self.np_random.random() < 0.2))
        sold = min(self.stock[0], self.np_random.poisson(1.0))
        self.stock -= sold
        self.sales.append(sold)
        reward = sold * self.prices[self.day] - action - self.fee * self.stock[0]
        return self.observe(), reward, False, self.day == 50, {"left": self.stock[0], "is_success": sold > 0}


class Watched(Shop):
    def step(self, action):
        VISITS.append(action)
        return super().step(action)


def trained(folder, cfg, env=Shop, step=None, callbacks=None, **more):
    agent = msrl.PPOAgent(env=env, cfg=cfg, exp_name=folder, **more)
    agent.train(step, callbacks, eval_every=0)
    return agent


def assert_same(one, other):
    found, expected = (named_state(each.trainer) for each in (one, other))
    assert [
        key for key in expected if not np.array_equal(found[key].asnumpy(), expected[key].asnumpy())
    ] == []
    for name in ("stock", "orders", "sales", "lifetime"):
        assert repr(one.envs.get_attr(name)) == repr(other.envs.get_attr(name))


@pytest.fixture(scope="module")
def in_python(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("python") / "run", PPO | {"env_backend": "gymnasium"})


def test_it_learns_the_same_bits_as_in_python_with_no_python_between_steps(
    in_python, tmp_path, monkeypatch, capsys
):
    calls, step = [], machine.Machine.step
    monkeypatch.setattr(
        machine.Machine, "step", lambda self, actions: calls.append(len(actions)) or step(self, actions)
    )
    agent = trained(tmp_path / "run", COMPILED)
    assert (agent.env_backend, in_python.env_backend) == ("compiled", "gymnasium")
    assert_same(agent, in_python)
    assert calls.count(4) == machine._TIMED_STEPS + 1024 // 128  # and the first step of each rollout
    assert agent.trainer.logged_values() == pytest.approx(in_python.trainer.logged_values())
    assert capsys.readouterr().out.count("Environment: compiled\n") == 1


def test_threads_share_the_environments(in_python, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(machine, "thread_count", lambda: 3)
    agent = trained(tmp_path / "run", COMPILED)
    assert agent.trainer.msrl.env.steps.shortcut.parts == 3
    assert_same(agent, in_python)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["graph", "host loop"])
def test_other_engines_call_it_from_python(way, tmp_path, monkeypatch):
    monkeypatch.setenv("MSRL_HOST_LOOP", str(int(way == "host loop")))
    engine, cfg = "graph" if way == "graph" else None, PPO | {"total_steps": 256}
    agents = [
        trained(tmp_path / x, cfg | {"env_backend": x}, engine=engine) for x in ("compiled", "gymnasium")
    ]
    assert agents[0].trainer.msrl.env.steps._machine.steps == 256
    assert_same(*agents)


def test_a_resume_and_a_fork_are_exact(in_python, tmp_path):
    trained(tmp_path / "run", COMPILED, step=384).close()
    again = msrl.load(tmp_path / "run")
    assert again.env_backend == "compiled" and again.envs.get_attr("lifetime") == [96] * 4
    for agent in (again.fork(tmp_path / "fork"), again):
        agent.train(eval_every=0)
        assert_same(agent, in_python)


@pytest.mark.parametrize("more", [{}, {"eval_env": Shop}])
def test_what_reset_does_not_clear_reaches_the_evaluations_of_a_resumed_run(tmp_path, more):
    def evaluated_in(agent, step):
        agent.train(step, eval_every=128)
        (env,) = agent.trainer.msrl.eval_env.runner.envs
        return env.unwrapped.lifetime, list(env.unwrapped.sales)

    unbroken = msrl.PPOAgent(env=Shop, cfg=COMPILED, exp_name=tmp_path / "run", **more)
    evaluated_in(unbroken, 256)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    resumed = msrl.PPOAgent(env=Shop, cfg=COMPILED, exp_name=tmp_path / "copy", resume=True, **more)
    expected = evaluated_in(unbroken, 384)
    assert evaluated_in(resumed, 384) == expected and expected[0] >= 3 * 2 * 50


def test_what_was_set_on_a_loaded_run_holds(tmp_path):
    first = trained(tmp_path / "run", COMPILED, step=128)
    first.envs.set_attr("fee", 0.5)
    first.train(256, eval_every=0)
    again = msrl.load(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    for agent in (first, again):
        agent.envs.set_attr("lifetime", 7000)
        agent.train(512, eval_every=0)
    assert again.envs.get_attr("fee") == [0.5] * 4 and again.envs.get_attr("lifetime") == [7064] * 4
    assert_same(again, first)


def test_a_callback_sees_and_changes_the_instance_that_its_user_holds(tmp_path):
    class Meddler(Callback):
        def __init__(self):
            self.env, self.seen = Shop(), []
            self.stock = self.env.stock

        def episode_end(self, params):
            self.seen.append(repr((self.env.lifetime, self.stock, self.env.orders)))
            self.env.fee, self.stock[0] = len(self.seen), 3  # an int, where it had a float
            self.env.orders.append(Order(9.0, 3))

    meddlers = {"compiled": Meddler(), "gymnasium": Meddler()}
    agents = [
        trained(tmp_path / x, PPO | {"env_backend": x}, each.env, callbacks=each)
        for x, each in meddlers.items()
    ]
    assert meddlers["compiled"].seen == meddlers["gymnasium"].seen and agents[0].env_backend == "compiled"
    assert_same(*agents)


def test_an_exception_arrives_with_its_line_and_the_state_that_it_was_raised_in(tmp_path):
    env = Shop()
    agent = trained(tmp_path / "run", COMPILED, env, step=128)
    agent.envs.set_attr("breaks_at", 77)
    with pytest.raises(LookupError, match="no supplier on day 77") as caught:
        agent.train(eval_every=0)
    assert "raise LookupError" in str(caught.traceback[-1].statement) and (env.lifetime, env.day) == (77, 27)


def test_compiled_refuses_with_the_line_and_a_way_and_runs_no_step(tmp_path):
    VISITS.clear()
    with pytest.raises(
        UsageError, match=r"test_translated.py:\d+ \(`VISITS.append\(action\)`\).*global.*its own"
    ):
        msrl.PPOAgent(env=Watched, cfg=COMPILED, exp_name=tmp_path / "run")
    assert VISITS == [] and not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", [{"env_workers": 1}, {"exclusive": True, "n_envs": 1, "batch_size": 32}])
def test_compiled_refuses_settings_that_rule_it_out(setting, tmp_path):
    with pytest.raises(UsageError, match=f"(?i){next(iter(setting))} rules compiling out"):
        msrl.PPOAgent(env=Shop, cfg=COMPILED | setting, exp_name=tmp_path / "run")


def lines_on_the_environment(capsys):
    return re.findall("^Environment: (.*)", capsys.readouterr().out, re.M)


def test_auto_compiles_what_is_safe_and_repays_it_and_a_stored_run_goes_on_as_it_began(
    tmp_path, monkeypatch, capsys
):
    assert trained(tmp_path / "short", PPO, step=128).env_backend == "gymnasium"
    assert lines_on_the_environment(capsys) == ["Python, since 128 steps would not repay compiling it."]

    monkeypatch.setattr(steps, "_FEWEST_STEPS", 0)
    monkeypatch.setattr(preparing, "seconds_to_compile", lambda _: 0)
    VISITS.clear()
    assert trained(tmp_path / "unsafe", PPO, Watched, 128).env_backend == "gymnasium" and len(VISITS) == 128
    (line,) = lines_on_the_environment(capsys)
    assert "VISITS.append(action)" in line
    assert trained(tmp_path / "short", PPO, step=256, resume=True).env_backend == "gymnasium"
    assert lines_on_the_environment(capsys) == ["Python, as this run began."]
    assert trained(tmp_path / "long", PPO, step=128).env_backend == "compiled"

    monkeypatch.setattr(preparing, "seconds_to_compile", lambda _: 1e9)
    assert trained(tmp_path / "long", PPO, step=256, resume=True).env_backend == "compiled"
    assert trained(tmp_path / "costly", PPO, step=128).env_backend == "gymnasium"


def test_auto_goes_back_to_python_when_a_change_cannot_be_compiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(steps, "_FEWEST_STEPS", 0)
    monkeypatch.setattr(preparing, "seconds_to_compile", lambda _: 0)
    agents = [trained(tmp_path / x, PPO | {"env_backend": x}, step=256) for x in ("auto", "gymnasium")]
    assert agents[0].env_backend == "compiled"
    for agent in agents:
        agent.envs.set_attr("fee", np.float16(0.25))
        agent.train(eval_every=0)
    assert agents[0].env_backend == "gymnasium" and "float16" in lines_on_the_environment(capsys)[-1]
    assert_same(*agents)


def test_auto_trains_in_python_whatever_goes_wrong_in_compiling(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(steps, "_FEWEST_STEPS", 0)
    monkeypatch.setattr(preparing, "repays", lambda *_: 1 / 0)
    assert trained(tmp_path / "run", PPO, step=128).env_backend == "gymnasium"
    assert "ZeroDivisionError" in lines_on_the_environment(capsys)[0]


def test_a_state_that_no_longer_fits_the_class_begins_new_episodes(tmp_path, monkeypatch):
    trained(tmp_path / "run", COMPILED, step=128).close()

    def reset(self, original=Shop.reset, **arguments):
        self.resets = 1
        return original(self, **arguments)

    monkeypatch.setattr(Shop, "reset", reset)
    with pytest.warns(EnvWarning, match="begin new episodes.*resets"):
        agent = msrl.load(tmp_path / "run")
    assert agent.envs.get_attr("day") == [0] * 4 and agent.steps == 128


@pytest.mark.parametrize(
    "value", [["named", "system"], ["object", 0, "Popen", None, {}], ["at", ".observe.__globals__"]]
)
def test_a_saved_state_can_name_only_what_the_program_has(value, tmp_path):
    envs = msrl.PPOAgent(env=Shop, cfg=COMPILED, exp_name=tmp_path / "run").trainer.msrl.env
    saved = json.loads(envs.saved_state())
    saved["states"][0][".day"], saved["states"][3][".orders"] = 9, value
    with pytest.warns(EnvWarning, match="begin new episodes"):
        envs.restore_state(json.dumps(saved).encode(), has_trained=True)
    assert envs.apply("get", "day", (), {}) == [0] * 4 and not envs.has_its_state


def test_the_doctor_gives_the_gain_or_what_stands_in_the_way(tmp_path, capsys):
    for name, said in (
        ("Shop", r"It compiles.*\d+ times as fast"),
        ("Watched", r"stays in Python.*VISITS.append"),
    ):
        assert cli.main(["doctor", "--env", f"{__file__}:{name}"]) == 0
        assert re.search(said, " ".join(capsys.readouterr().out.split()))
