"""Each compiled environment against Gymnasium's, which is put in the same state before every step."""

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from scipy import stats

import msrl
from msrl.blocks.envs.make import make_envs
from msrl.blocks.envs.tasks.classic_control import BY_ID
from msrl.blocks.state import write

pytestmark = [pytest.mark.parametrize("env_id", BY_ID), pytest.mark.filterwarnings("ignore:.*out of date")]
N = 400
STATE_RANGE = {
    "CartPole": ([-2.4, -3, -0.21, -3], [2.4, 3, 0.21, 3]),
    "Pendulum": ([-np.pi, -8], [np.pi, 8]),
    "MountainCar": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous": ([-1.2, -0.07], [0.6, 0.07]),
    "Acrobot": ([-np.pi, -np.pi, -7, -14], [np.pi, np.pi, 7, 14]),
}


class Stepper(nn.Cell):
    def __init__(self, envs):
        super().__init__()
        self.envs = envs

    @msrl.jit
    def step(self, action):
        outcome = self.envs.advance(action)
        self.envs.commit(outcome)
        return outcome


def test_steps_match_gymnasium(env_id):
    envs, theirs, rng = make_envs(env_id, N, 0), gymnasium.make(env_id), np.random.default_rng(0)
    limit, inner, stepper = theirs.spec.max_episode_steps, theirs.unwrapped, Stepper(envs)
    assert envs.compiled
    assert envs.max_episode_steps == limit
    assert envs.observation_spec.space == theirs.observation_space
    assert envs.action_spec.space == theirs.action_space

    # States from all over the range, so that walls, speed limits, goals and time limits are all met.
    write(envs.state, rng.uniform(*STATE_RANGE[theirs.spec.name], envs.state.shape))
    write(envs.elapsed, rng.integers(limit - 12, limit, N))
    terminations = truncations = 0
    for _ in range(4):
        states, elapsed = envs.state.asnumpy().astype(np.float64), envs.elapsed.asnumpy().copy()
        if envs.action_spec.choices:
            actions = rng.integers(envs.action_spec.choices[0], size=N, dtype=np.int32)
        else:
            actions = (rng.uniform(-1.5, 1.5, (N, 1)) * envs.action_spec.high).astype(np.float32)
        expected = []
        for state, steps, action in zip(states, elapsed, actions, strict=True):
            theirs.reset()
            inner.state, theirs._elapsed_steps = state, steps
            expected.append(theirs.step(action)[:4])
        obs, reward, terminated, truncated = (np.array(column) for column in zip(*expected, strict=True))
        ours = [result.asnumpy() for result in stepper.step(Tensor(actions))[:5]]
        tolerance = 2e-4 if "Acrobot" in env_id else 2e-6
        np.testing.assert_allclose(ours[0], obs, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(ours[1], reward, rtol=2e-6, atol=2e-6)
        np.testing.assert_array_equal(ours[2], terminated, strict=True)
        np.testing.assert_array_equal(ours[3], truncated, strict=True)
        ended = terminated | truncated
        np.testing.assert_array_equal((ours[4] != ours[0]).any(1), ended)
        np.testing.assert_array_equal(envs.elapsed.asnumpy(), np.where(ended, 0, elapsed + 1))
        terminations, truncations = terminations + terminated.sum(), truncations + truncated.sum()
    assert truncations > 0
    assert (terminations > 0) == (env_id != "Pendulum-v1")


def test_resets_match_gymnasium(env_id):
    envs, theirs = make_envs(env_id, 3000, 0), gymnasium.make(env_id)
    theirs.reset(seed=0)
    expected, ours = np.array([theirs.reset()[0] for _ in range(3000)]), envs.obs.asnumpy()
    assert envs.obs.dtype == ms.float32
    for column in range(expected.shape[1]):
        assert stats.ks_2samp(ours[:, column], expected[:, column], method="asymp").pvalue > 1e-4
    np.testing.assert_allclose(np.cov(ours.T), np.cov(expected.T), atol=0.12 * expected.var(0).max())
