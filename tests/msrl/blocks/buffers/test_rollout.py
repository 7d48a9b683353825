from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from mindspore import Tensor

from msrl.blocks.buffers.rollout import RolloutBuffer
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec


@pytest.fixture
def buffer():
    specs = ObservationSpec.of(Box(-9, 9, (2,))), ActionSpec.of(MultiDiscrete([9, 9, 9]))
    return RolloutBuffer(
        SimpleNamespace(observation_spec=specs[0], action_spec=specs[1], n_envs=2), 2, ("value",)
    )


def add(buffer, reward, terminated=(False, False), truncated=(False, False)):
    reward = np.float32(reward)
    step = {"reward": reward, "value": -reward, "obs": np.outer(reward, np.float32([1, 2]))}
    step |= {"action": np.int32(np.outer(reward, [1, 2, 3]))}
    step |= {"terminated": np.array(terminated), "truncated": np.array(truncated)}
    buffer.add({name: Tensor(value) for name, value in step.items()})
    return step


def report(buffer):
    return [float(value) for value in buffer.statistics.report()]


def test_a_rollout_comes_back_in_order_with_its_types(buffer):
    steps = [add(buffer, [1, 2], terminated=[True, False]), add(buffer, [3, 4], truncated=[False, True])]
    for name, found in buffer.sample().items():
        np.testing.assert_array_equal(found.asnumpy(), np.concatenate([s[name] for s in steps]), strict=True)


@pytest.mark.parametrize(("keep", "expected"), [(True, [2, 9, 6]), (False, [2, 3, 2])])
def test_only_a_plain_reset_forgets_unfinished_episodes(buffer, keep, expected):
    for rollout in range(3):
        buffer.reset(keep_statistics=True) if keep else buffer.reset()
        assert int(buffer.size) == 0
        add(buffer, [1, 2])
        add(buffer, [1, 2], terminated=[rollout == 2, False], truncated=[False, rollout == 2])
    assert report(buffer) == expected


def test_a_report_without_new_episodes_repeats_the_last_means(buffer):
    add(buffer, [1, 10], terminated=[True, False])
    add(buffer, [4, 10], terminated=[True, True], truncated=[True, False])
    assert report(buffer) == pytest.approx([3, 25 / 3, 4 / 3])
    assert report(buffer) == pytest.approx([0, 25 / 3, 4 / 3])
