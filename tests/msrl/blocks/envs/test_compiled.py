import runpy
from pathlib import Path

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env
from mindspore import Tensor, ops

from msrl.blocks.envs.compiled import CompiledEnv
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.make import describe, make_envs, make_gymnasium
from msrl.blocks.state import named_state, write
from msrl.errors import UsageError

EXAMPLE = Path(__file__).parents[4] / "examples" / "custom_env.py"


class Walk(CompiledEnv):
    """Start below 1 and add the action. Passing 4 terminates."""

    observation_space = Box(0, 9, (1,))
    action_space = Discrete(3, start=-1)
    state_size = 1
    max_episode_steps = 3

    def initial_state(self, uniform):
        return uniform

    def transition(self, state, action):
        state = state + action.reshape((-1, 1))
        return state, action, state[:, 0] > 4


def test_episodes_end_and_start_again(in_graph):
    loop = in_graph(make_envs(Walk, 2, 0))
    action = Tensor([1, 2], ms.int32)
    steps = [[part.asnumpy().copy() for part in loop.step(action)] for _ in range(4)]
    obs, first, actions, reward, next_obs, terminated, truncated = map(np.array, zip(*steps, strict=True))
    assert np.floor(obs[..., 0].T).tolist() == [[0, 1, 2, 0], [0, 2, 0, 2]]
    np.testing.assert_allclose(next_obs[..., 0], obs[..., 0] + actions, rtol=1e-6)
    assert first.T.tolist() == [[1, 0, 0, 1], [1, 0, 1, 0]]
    assert terminated.T.tolist() == [[0, 0, 0, 0], [0, 1, 0, 1]]
    assert truncated.T.tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert (reward.dtype, reward.tolist()) == (np.float32, [[1, 2]] * 4)
    assert len({*obs[first].ravel().tolist()}) == 4


def test_the_seed_is_state_and_no_constant(in_graph):
    loop, action = in_graph(make_envs(Walk, 2, 0)), Tensor([1, 2], ms.int32)
    first = loop.from_the_start(action).asnumpy().tolist()
    assert loop.from_the_start(action).asnumpy().tolist() == first
    loop.envs.reseed(1)
    np.testing.assert_array_equal(loop.envs.obs.asnumpy(), make_envs(Walk, 2, 1).obs.asnumpy())
    assert loop.from_the_start(action).asnumpy().tolist() != first
    for name, parameter in named_state(make_envs(Walk, 2, 0)).items():
        write(named_state(loop.envs)[name], parameter.asnumpy())
    assert loop.from_the_start(action).asnumpy().tolist() == first
    assert (make_envs(Walk, 2, 0, "eval").obs.asnumpy() != make_envs(Walk, 2, 0).obs.asnumpy()).all()


class Bandit(Walk):
    def transition(self, state, action):
        return state, action, action >= 0


def test_a_state_that_is_passed_through_is_not_overwritten_by_the_reset(in_graph):
    loop = in_graph(make_envs(Bandit(), 2, 0))
    before = loop.envs.obs.asnumpy().tolist()
    obs, _, _, _, next_obs, *_ = loop.step(Tensor([0, 0], ms.int32))
    assert obs.asnumpy().tolist() == next_obs.asnumpy().tolist() == before != loop.envs.obs.asnumpy().tolist()


class Picture(Walk):
    observation_space = Box(0, 255, (4, 3, 2), np.uint8)

    def __init__(self):
        super().__init__()
        self.pattern = Tensor(np.arange(24, dtype=np.float32).reshape(4, 3, 2))

    def observation(self, state):
        return ops.floor(state).reshape((-1, 1, 1, 1)) + self.pattern


class Square(Walk):
    observation_space = Discrete(9, start=-2)

    def observation(self, state):
        return ops.floor(state[:, 0])


@pytest.mark.parametrize("kind", [Picture, Square])
def test_observations_are_encoded_as_the_spec_does(in_graph, kind):
    loop, single = in_graph(make_envs(kind, 1, 0)), make_gymnasium(kind)
    obs, _, _, _, next_obs, *_ = loop.step(Tensor([2], ms.int32))
    spec = loop.envs.observation_spec
    assert describe(single) == (spec, loop.envs.action_spec)
    np.testing.assert_array_equal(obs.asnumpy()[0], spec.encode(single.reset()[0]), strict=True)
    np.testing.assert_array_equal(next_obs.asnumpy()[0], spec.encode(single.step(1)[0]), strict=True)


def test_the_adapter_is_a_gymnasium_environment():
    env = make_gymnasium(lambda: Walk())
    check_env(env.unwrapped, skip_render_check=True)
    (start,), _ = env.reset(seed=3)
    steps = [env.step(action) for action in (-1, 0, 1)]
    assert [obs[0] for obs, *_ in steps] == pytest.approx([start, start + 1, start + 3])
    assert [step[1:4] for step in steps] == [(0, False, False), (1, False, False), (2, False, True)]
    assert make_envs(env, 2, 0).compiled
    with pytest.raises(UsageError, match="Pass the CompiledEnv itself"):
        make_envs(lambda: gymnasium.wrappers.ClipReward(make_gymnasium(Walk), 0, 1), 1, 0)


def test_the_example_has_the_same_rules_twice(in_graph):
    compiled = make_envs(f"{EXAMPLE}:CompiledPuck", 500, 0, env_kwargs={"wind": 0.5})
    start = compiled.obs.asnumpy().copy()
    velocity = in_graph(compiled).step(Tensor([2] * 500, ms.int32))[4].asnumpy()[:, 1]
    assert (velocity.min(), velocity.max()) == pytest.approx((-0.4, 0.6), abs=0.03)
    assert abs(np.corrcoef(velocity, start[:, 0])[0, 1]) < 0.2

    example = runpy.run_path(str(EXAMPLE))
    ours, theirs = make_gymnasium(f"{EXAMPLE}:CompiledPuck", env_kwargs={"wind": 0}), example["Puck"](0)
    theirs.reset()
    theirs.position = float(ours.reset(seed=0)[0][0])
    ended = False
    while not ended:
        obs, reward, ended, *_ = ours.step(2)
        expected = theirs.step(2)
        assert (*obs, reward, ended) == pytest.approx((*expected[0], *expected[1:3]), abs=1e-5)


class ColumnReward(Walk):
    def transition(self, state, action):
        return state, state, action > 0


def test_a_wrong_shape_is_named(in_graph):
    loop = in_graph(make_envs(ColumnReward, 2, 0))
    with pytest.raises(EnvError, match=r"ColumnReward gave a reward of shape \(2, 1\).*expected \(2,\)"):
        loop.step(Tensor([0, 0], ms.int32))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (CompiledEnv, {}, r"must define observation_space, .*, transition\(\)"),
        (type("Bad", (Walk,), {"max_episode_steps": 0}), {}, "Bad.max_episode_steps must be"),
        (type("Bad", (Walk,), {"noise_size": 1}), {}, r"transition\(self, state, action, noise\)"),
        (type("Bad", (Walk,), {"observation_space": Dict()}), {}, "is empty"),
        (type("Bad", (Walk,), {"state_fields": {"x": float}}), {}, r"state_fields\['x'\].*np.float32"),
        (Walk, {"workers": 1, "frame_stack": 2}, "env_workers and frame_stack can only"),
    ],
)
def test_refusals(env, options, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, 1, 0, **options)
