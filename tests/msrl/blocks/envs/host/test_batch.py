import gc
import threading
import traceback
import weakref

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.wrappers import FrameStackObservation, TimeLimit
from mindspore import Tensor

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.make import describe, make_envs, make_gymnasium
from msrl.errors import UsageError


class Counter(gymnasium.Env):
    """Shows its step count, always in the same array. The action 1 terminates; step 3 truncates."""

    action_space = Discrete(2)

    def __init__(self, space=None):
        self.observation_space = space or Box(0, 9, (1,))
        self.array = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        self.closed = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[...] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        return self.array, 10 * self.array.flat[0], action == 1, self.array.flat[0] == 3, {}

    def close(self):
        self.closed += 1


class Scripted(Counter):
    def __init__(self, step, reset=None, action_space=None):
        super().__init__(Box(-9, 9, (2,)))
        self.on_step, self.on_reset = step, (np.zeros(2), {}) if reset is None else reset
        self.action_space = action_space or Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.on_reset

    def step(self, action):
        return self.on_step


def advance(envs, *actions):
    return [part.asnumpy() for part in envs.advance(Tensor(np.array(actions, envs.action_spec.dtype)))[:5]]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "space", [Box(0, 9, (1,)), Box(0, 9, (1, 1), np.int64), Box(0, 255, (2, 2), np.uint8)]
)
def test_final_observations_are_true_and_resets_are_no_steps(in_graph, space, eager):
    loop, action = in_graph(make_envs(lambda: Counter(space), 2, 0)), Tensor([0, 1], ms.int32)
    if eager:
        keys = ("obs", "first", "action", "reward", "next_obs", "terminated", "truncated")
        steps = [list(map(loop.envs.step(action).get, keys)) for _ in range(4)]
    else:
        steps = [loop.step(action) for _ in range(4)]
    columns = [
        [part.asnumpy().reshape(2, -1)[:, 0] for part in column] for column in zip(*steps, strict=True)
    ]
    obs, first, _, reward, next_obs, terminated, truncated = (np.transpose(each).tolist() for each in columns)
    assert obs == [[0, 1, 2, 0], [0, 0, 0, 0]]
    assert next_obs == [[1, 2, 3, 1], [1, 1, 1, 1]]
    assert reward == [[10, 20, 30, 10], [10, 10, 10, 10]]
    assert first == [[1, 0, 0, 1], [1, 1, 1, 1]]
    assert terminated == [[0, 0, 0, 0], [1, 1, 1, 1]]
    assert truncated == [[0, 0, 1, 0], [0, 0, 0, 0]]


def test_restart_replays_the_seed(in_graph):
    loop, action = in_graph(make_envs("CartPole-v1", 2, 0, backend="gymnasium")), Tensor([0, 0], ms.int32)
    assert (loop.envs.compiled, loop.envs.max_episode_steps) == (False, 500)
    first = loop.from_the_start(action).asnumpy().tolist()
    assert first[0] != first[1]
    assert loop.from_the_start(action).asnumpy().tolist() == first
    loop.envs.reseed(1)
    assert loop.from_the_start(action).asnumpy().tolist() != first
    loop.envs.reseed(0)
    assert loop.envs.first.asnumpy().all()
    assert loop.from_the_start(action).asnumpy().tolist() == first


def test_frames_are_stacked_oldest_first_though_the_array_is_reused():
    envs = make_envs(Counter(Box(0, 255, (5, 4, 2), np.uint8)), 1, 0, frame_stack=3)
    assert (envs.observation_spec.shape, envs.observation_spec.frame_stack) == ((6, 5, 4), 3)
    outcomes = [advance(envs, 0) for _ in range(3)]
    assert [outcome[0][0, ::2, 0, 0].tolist() for outcome in outcomes] == [[0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert not outcomes[2][4].any()


def test_a_users_own_frame_stack_is_recognised():
    def stacked(**options):
        return TimeLimit(FrameStackObservation(Counter(Box(0, 255, (5, 4), np.uint8)), 3, **options), 7)

    for frame_stack in (1, 3):
        envs = make_envs(stacked, 1, 0, frame_stack=frame_stack)
        spec = envs.observation_spec
        assert (spec.shape, spec.frame_stack, envs.max_episode_steps) == ((3, 5, 4), 3, 7)
    assert describe(stacked(padding_type="zero"))[0].frame_stack == 1
    with pytest.raises(UsageError, match="stacks 3 frames itself"):
        make_envs(stacked, 1, 0, frame_stack=2)


def masked(mask, terminated=False, **options):
    start = (np.zeros(2), {"action_mask": [0, 1] + [1] * (len(mask) - 2)})
    return Scripted((np.ones(2), 0, terminated, False, {"action_mask": mask}), start, **options)


def test_masks():
    envs = make_envs(masked([1, 0]), 1, 0)
    assert envs.obs.asnumpy().tolist() == [[0, 0, 0, 1]]
    assert advance(envs, 1)[0].tolist() == [[1, 1, 1, 0]]
    next_obs, *_, following_obs = advance(make_envs(masked([0, 0], terminated=True), 1, 0), 1)
    assert (next_obs.tolist(), following_obs.tolist()) == ([[1, 1, 1, 1]], [[0, 0, 0, 1]])
    taxi = make_envs("taxi", 1, 0).observation_spec
    assert (taxi.shape, taxi.mask_size) == ((506,), 6)


def test_actions_arrive_as_the_environment_takes_them():
    class Recorder(Counter):
        def step(self, action):
            taken.append(action)
            return super().step(0)

    taken, env = [], Recorder()
    for space, action in [
        (Dict(a=Discrete(2, start=5), b=MultiDiscrete([3])), [1, 2]),
        (Box(0, 9, (2,)), [3, 4]),
    ]:
        env.action_space = space
        advance(make_envs(env, 1, 0, "eval"), action)
        assert space.contains(taken[-1])
    np.testing.assert_equal(taken, [{"a": 6, "b": [2]}, [3, 4]])


OBS = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Scripted((np.array([0, np.nan]), 0, False, False, {})), "Scripted: There is NaN in the observation"),
        (Scripted((np.array([0, np.inf]), 0, True, False, {})), "infinity"),
        (Scripted((OBS, np.nan, False, False, {})), "The reward is NaN"),
        (Scripted((OBS, -np.inf, False, False, {})), "The reward is infinite"),
        (Scripted((np.zeros(1), 0, False, False, {})), r"is \(1,\), but its space says \(2,\)"),
        (Scripted((OBS, np.zeros(2), False, False, {})), "one number as the reward"),
        (Scripted((OBS, 0, False, {})), "old-style tuple of 4 values"),
        (TimeLimit(Scripted((OBS, 0, False, {})), 5), "old-style tuple of 4 values"),
        (Scripted(None), "must return 5 values"),
        (Scripted((OBS, 0, False)), "must return 5 values"),
        (Scripted((OBS, 0, False, False, {"action_mask": [1, 1]})), "not from its first reset"),
        (masked([0, 0]), "allows no action"),
        (masked([1, 1, 0, 0], action_space=MultiDiscrete([2, 2])), "allows no action"),
    ],
)
def test_a_bad_step_is_named(env, message):
    envs = make_envs(env, 1, 0)
    with pytest.raises(EnvError, match=message):
        envs.restarter.runner.step(np.zeros(envs.action_shape, np.int32))


def test_a_diverged_policy_is_blamed_for_its_nan():
    envs = make_envs("Pendulum-v1", 1, 0, backend="gymnasium")
    with pytest.raises(EnvError, match="the policy has diverged"):
        envs.restarter.runner.step(np.full((1, 1), np.nan, np.float32))


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_a_bad_reset_is_named(frame_stack):
    class Unseeded(Counter):
        def reset(self):
            return self.array

    with pytest.raises(EnvError, match="old-style reset"):
        make_envs(Unseeded, 1, 0, frame_stack=frame_stack)
    with pytest.raises(EnvError, match="bare observation is the old style"):
        make_envs(Scripted(None, reset=OBS), 1, 0, frame_stack=frame_stack)
    with pytest.raises(EnvError, match="NaN in the observation"):
        make_envs(Scripted(None, reset=(OBS + np.nan, {})), 1, 0, frame_stack=frame_stack)
    with pytest.raises(EnvError, match=r"is \(1,\), but its space says \(2,\)"):
        make_envs(Scripted(None, reset=(OBS[:1], {})), 1, 0, frame_stack=frame_stack)


def test_errors_leave_a_graph_as_they_are(in_graph):
    class Fragile(Counter):
        def step(self, action):
            raise ValueError("the gearbox broke")

    loop = in_graph(make_envs(Fragile, 1, 0))
    with pytest.raises(ValueError, match="the gearbox broke") as caught:
        loop.step(Tensor([0], ms.int32))[0].asnumpy()
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise ValueError("the gearbox broke")'
    loop.envs.close()
    loop = in_graph(make_envs(Scripted((OBS, np.nan, 0, 0, {})), 1, 0))
    with pytest.raises(EnvError, match="The reward is NaN"):
        loop.step(Tensor([0], ms.int32))[0].asnumpy()


@pytest.mark.parametrize("through_factory", [False, True])
def test_an_instance_trains_and_its_copies_do_the_rest(through_factory):
    env = Counter()
    source = (lambda: env) if through_factory else env
    train, evaluation = make_envs(source, 2, 0), make_envs(source, 1, 0, "eval")
    assert advance(train, 0, 0)[0].tolist() == [[1], [1]]
    assert [advance(evaluation, 0)[0].item() for _ in range(2)] == [1, 2]
    make_gymnasium(source).reset()
    assert env.array == 1
    train.close()
    assert env.closed == through_factory


def test_an_instance_that_cannot_be_copied():
    env = Counter()
    env.lock = threading.Lock()
    with pytest.raises(UsageError, match=r"Counter cannot be copied.*Pass a factory"):
        make_envs(env, 2, 0)
    make_envs(env, 1, 0).close()
    assert make_gymnasium(env, training=True) is env


@pytest.mark.parametrize("explicitly", [True, False])
def test_environments_are_released(in_graph, explicitly):
    made, closed = [], []

    def factory():
        env = Counter()
        env.close = lambda: closed.append(True)
        made.append(weakref.ref(env))
        return env

    envs = make_envs(factory, 2, 0)
    runner = envs.restarter.runner
    if explicitly:
        in_graph(envs).step(Tensor([0, 0], ms.int32))
        envs.close()
        envs.close()
    else:
        del envs
    gc.collect()
    assert (closed, [reference() for reference in made]) == ([True, True], [None, None])
    with pytest.raises(EnvError, match="have been closed"):
        runner.step(np.zeros(2, np.int32))


def test_a_failed_start_closes_what_was_made():
    made = [Counter(), Counter(Box(0, 9, (2,)))]
    with pytest.raises(EnvError, match="must have the same spaces"):
        make_envs(iter(made).__next__, 2, 0)
    assert [env.closed for env in made] == [1, 1]
