import numpy as np
from gymnasium.spaces import Box, Dict
from mindspore import Tensor

from msrl.blocks.envs.spaces import ObservationSpec
from msrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer, RunningMoments


def test_moments_are_those_of_all_rows_so_far():
    rows = np.random.default_rng(0).normal([0, 1000, 5], [1, 2, 0], (100, 3)).astype(np.float32)
    moments = RunningMoments((3,))
    for start, stop in [(0, 1), (1, 8), (8, 100)]:
        moments.add(Tensor(rows[start:stop]))
        np.testing.assert_allclose(moments.mean.asnumpy(), rows[:stop].mean(0), rtol=1e-5)
        np.testing.assert_allclose(moments.variance.asnumpy(), rows[:stop].var(0), rtol=1e-3, atol=1e-8)


def test_observations_are_standardised_and_clipped_but_pixels_and_masks_are_not():
    space = Dict({"screen": Box(0, 255, (8, 8, 1), np.uint8), "speed": Box(-999, 999, (2,))})
    normalizer = ObservationNormalizer(ObservationSpec.of(space, mask_size=2))
    normalizer.moments.add(Tensor(np.float32([[9] * 64 + [1, 1, 1, 0], [7] * 64 + [5, 3, 1, 1]])))
    for _ in range(2):  # using it changes nothing
        found = normalizer(Tensor(np.float32([[200] * 64 + [4, -500, 0, 1]])))
        np.testing.assert_allclose(found.asnumpy(), [[200] * 64 + [0.5, -10, 0, 1]], rtol=1e-6)


def test_discounted_sums_begin_again_with_each_episode():
    normalizer, reward = RewardNormalizer(2, 0.5), Tensor(np.float32([4, 8]))
    firsts = [[True, True], [False, True], [False, False]]
    sums = [normalizer.track(reward, Tensor(first)).asnumpy().tolist() for first in firsts]
    assert sums == [[4, 8], [6, 8], [7, 12]]
