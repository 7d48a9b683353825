import importlib.util
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from mindspore import Tensor

from msrl.blocks.envs.ids import canonical_id
from msrl.blocks.envs.make import describe, make_envs, make_gymnasium
from msrl.errors import UsageError

MODULE = """
import gymnasium

class Still:
    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=1):
        self.level = level

    def reset(self, *, seed=None, options=None):
        return [self.level], {}

    def step(self, action):
        return [self.level], 0, False, False, {}

class Registered(Still, gymnasium.Env):
    pass

gymnasium.register("ID-v0", f"{__name__}:Registered", max_episode_steps=7)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "my 环境"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("cartpole-V0", "CartPole-v0"), ("CartPole", "CartPole-v1"), ("pkg.envs:Maze-v0", "pkg.envs:Maze-v0")],
)
def test_canonical_ids(text, canonical):
    assert canonical_id(text) == canonical


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LunarLander-v2", "has no LunarLander-v2. Use LunarLander-v3"),
        ("Hopper-v3", "Use Hopper-v5"),
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("", "There is no environment ''. One of your own"),
        ("maze.py:", "not of the form"),
        ("no/such.py:Maze", "does not exist"),
    ],
)
def test_unknown_ids(text, message):
    with pytest.raises(UsageError, match=message):
        canonical_id(text)


def test_ids_need_no_mindspore():
    code = "import sys, msrl.blocks.envs.ids, msrl.blocks.envs.spaces.specs"
    code += "; assert 'mindspore' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_module_in_the_current_folder(folder):
    (folder / "still_module.py").write_text(MODULE.replace("ID", "InModule"))
    assert make_envs("still_module:Still", 1, 0, env_kwargs={"level": 4}).obs.asnumpy().item() == 4
    assert make_envs("still_module:InModule-v0", 1, 0).max_episode_steps == 7
    for text, message in [
        ("still_module:Stil", "Did you mean Still"),
        ("still_module:Other-v0", "did not register Other-v0"),
        ("absent_module:Still", "neither installed nor in"),
        ("some/folder:Still", "neither the name of a module"),
    ]:
        with pytest.raises(UsageError, match=message):
            make_envs(text, 1, 0)


def test_a_file_reaches_workers_too(folder):
    (folder / "still.py").write_text(MODULE.replace("ID", "InFile"))
    assert canonical_id("still.py:Still") == f"{folder / 'still.py'}:Still"
    for name in ("Still", "InFile-v0"):
        envs = make_envs(f"still.py:{name}", 2, 0, workers=1, env_kwargs={"level": 3})
        assert envs.obs.asnumpy().tolist() == [[3], [3]]
        envs.close()


def test_settings_that_need_gymnasiums_own():
    assert make_envs("pendulum-v1", 1, 0).compiled
    assert make_envs("Pendulum-v1", 1, 0, frame_stack=2).observation_spec.shape == (6,)
    envs = make_envs("Pendulum-v1", 1, 0, env_kwargs={"g": 0.0, "max_episode_steps": 9})
    step = envs.step(Tensor([[0.0]]))
    assert (envs.compiled, envs.max_episode_steps) == (False, 9)
    assert step["next_obs"].asnumpy()[0, 2] == step["obs"].asnumpy()[0, 2]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {"n_envs": 0}, "n_envs must be a whole number of at least 1"),
        ("CartPole-v1", {"backend": "gym"}, "no env_backend 'gym'"),
        (gymnasium.make_vec("CartPole-v1", 2), {"backend": "compiled"}, "vector steps its own environments"),
        ("CartPole-v1", {"env_kwargs": {"gravity": 1}}, "does not take env_kwargs"),
        (gymnasium.make("CartPole-v1"), {"env_kwargs": {"a": 1}}, "already made"),
        (lambda size: None, {}, "missing a required argument: 'size'"),
        (lambda: None, {}, "returned None"),
        (gymnasium.Env, {}, "has no observation_space"),
        (None, {}, "must be an id"),
    ],
)
def test_refusals(env, options, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, **{"n_envs": 1, "seed": 0, **options})


@pytest.mark.parametrize("source", ["CartPole-v1", gymnasium.make("CartPole-v1")])
def test_rendering(source):
    pytest.importorskip("pygame")
    with make_gymnasium(source, render_mode="rgb_array") as env:
        env.reset()
        assert env.render().shape == (400, 600, 3)


@pytest.mark.parametrize(
    ("package", "env_id", "shape"), [("Box2D", "LunarLander-v3", (8,)), ("mujoco", "HalfCheetah-v5", (17,))]
)
def test_physics_extras(package, env_id, shape):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    envs, single = make_envs(env_id, 1, 0), gymnasium.make(env_id)
    single.reset(seed=envs.restarter.seeds[0])
    action = np.ones(envs.action_spec.shape, envs.action_spec.dtype)
    obs, reward, *_ = single.step(action[()])
    step = envs.step(Tensor(action[None]))
    assert envs.observation_spec.shape == shape
    assert step["next_obs"].asnumpy()[0] == pytest.approx(obs)
    assert step["reward"].asnumpy()[0] == pytest.approx(reward)


def test_atari():
    pytest.importorskip("ale_py")
    assert canonical_id("ale/pong-v5") == "ALE/Pong-v5"
    envs = make_envs("SpaceInvadersNoFrameskip-v4", 1, 0)
    spec, runner = envs.observation_spec, envs.restarter.runner
    assert (spec.shape, spec.dtype, spec.frame_stack) == ((4, 84, 84), np.uint8, 4)
    assert envs.max_episode_steps == 27_000
    ale, obs, rewards = runner.envs[0].unwrapped.ale, envs.obs.asnumpy().copy(), set()
    assert (obs == obs[:, :1]).all()
    start = ale.getEpisodeFrameNumber()
    for _ in range(120):
        next_obs, reward, *_ = runner.step(np.array([1], np.int32))
        np.testing.assert_array_equal(next_obs[:, :3], obs[:, 1:])
        obs = next_obs.copy()
        rewards.add(reward.item())
    assert ale.getEpisodeFrameNumber() - start == 4 * 120
    assert max(rewards) >= 5
    assert describe(make_gymnasium("ALE/Pong-v5"))[0] == spec


def test_missing_extras_are_named():
    code = """
import sys
sys.modules.update(Box2D=None, mujoco=None, ale_py=None)
from msrl.blocks.envs import sources
from msrl.errors import UsageError
for name in ("LunarLander-v3", "Hopper-v5", "ALE/Pong-v5"):
    try:
        sources.factory_of(sources.resolve(name), {})()
    except UsageError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    for line, package in zip(lines, ["box2d pygame-ce", "mujoco", "ale-py"], strict=True):
        assert f"needs `pip install {package}" in line


def test_old_gym_environments():
    gym = pytest.importorskip("gym")

    class FourValues(gym.Env):
        observation_space = gym.spaces.Box(0, 9, (1,))
        action_space = gym.spaces.Discrete(2)

        def reset(self):
            return np.zeros(1)

        def step(self, action):
            return np.ones(1), 2.0, True, {"TimeLimit.truncated": action == 1}

    envs = make_envs(FourValues(), 2, 0)
    outcome = [part.asnumpy().ravel().tolist() for part in envs.advance(Tensor(np.int32([0, 1])))[:5]]
    assert outcome == [[1, 1], [2, 2], [True, False], [False, True], [0, 0]]
    newer = make_envs(gym.make("CartPole-v1"), 2, 0)
    assert newer.max_episode_steps == 500
    assert newer.step(Tensor(np.array([0, 1], np.int32)))["reward"].asnumpy().tolist() == [1, 1]
