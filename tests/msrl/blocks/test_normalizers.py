import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from mindspore import Tensor, nn, ops

import msrl
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.normalizers import ObservationNormalizer, Rewards, RunningMoments
from msrl.blocks.optimizers import Target
from msrl.blocks.state import named_state, write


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
    normalizer, reward = Rewards(2, 0.5, normalize=True), Tensor(np.float32([4, 8]))
    firsts = [[True, True], [False, True], [False, False]]
    sums = [normalizer.track(reward, Tensor(first)).asnumpy().tolist() for first in firsts]
    assert sums == [[4, 8], [6, 8], [7, 12]]


class Sensors(nn.Cell):
    def __init__(self, width, engine):
        super().__init__()
        self.moments, self.engine = RunningMoments((width,)), engine

    @msrl.jit
    def read(self, batches):
        time = Tensor(0, ms.int32)
        while time < batches.shape[0]:
            self.moments.add(ops.gather(batches, time, 0))
            time = time + 1
        return time


OFFSETS = np.array([0, 0, 0, 4e6, -3e30, 5e-25, 0.7, 123456.7, 1e33, 0, 8])
SPREADS = np.array([1, 1e-30, 1e34, 2, 1e26, 1e-29, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("engine", "rows"), [("native", 1), ("graph", 1), ("native", 300)])
def test_moments_hold_at_any_offset_scale_and_count(engine, rows):
    rng, sensors = np.random.default_rng(0), Sensors(len(OFFSETS), engine)
    noise = rng.normal(size=(2, 1500, rows, len(OFFSETS)))
    early, late = (
        np.float32(OFFSETS + SPREADS * noise[0]),
        np.float32(OFFSETS + SPREADS * (3 * noise[1] + 20)),
    )
    late[..., -1] += noise[1, ..., -1]  # constant at first
    moments, flat = sensors.moments, [each.reshape(-1, len(OFFSETS)).astype(float) for each in (early, late)]
    sensors.read(Tensor(early)).asnumpy()
    np.testing.assert_allclose(moments.std.asnumpy()[:6], flat[0].std(0)[:6], rtol=1e-3)
    assert not moments.std.asnumpy()[6:].any()

    before = 2**26 * rows  # as if the early rows had come again and again: a row is now lost in rounding
    write(moments.count, before)
    mean, std = (
        moments.mean.asnumpy().astype(float) + moments.mean_remainder.asnumpy(),
        moments.std.asnumpy().copy(),
    )
    sensors.read(Tensor(late)).asnumpy()
    share, shift = len(flat[1]) / (before + len(flat[1])), flat[1].mean(0) - mean
    variance = (1 - share) * (std.astype(float) ** 2 + share * shift**2) + share * flat[1].var(0)
    moved = moments.mean.asnumpy() - mean + moments.mean_remainder.asnumpy()
    varies = np.r_[:6, -1]
    assert float(moments.count) + float(moments.count_remainder) == before + len(flat[1])
    np.testing.assert_allclose(moved[:6], share * shift[:6], rtol=0.01)
    np.testing.assert_allclose(
        (moments.std.asnumpy() - std)[varies], (variance**0.5 - std)[varies], rtol=0.01
    )
    scaled = moments.scale(
        Tensor(np.float32(np.where(variance**0.5 > 1e-6 * SPREADS, variance**0.5, 1)))
    ).asnumpy()
    np.testing.assert_allclose(scaled[varies], 1, rtol=1e-3)
    assert not scaled[6:-1].any() and np.isfinite(moments.variance.asnumpy()).all()


def test_a_value_counts_once_some_dataset_has_it_vary():
    normalizer = ObservationNormalizer(ObservationSpec.of(Box(-np.inf, np.inf, (3,))))
    obs = Tensor(np.float32([[3e25, 9e4, 1.001]]))
    normalizer.moments.begin_with(np.array([1e25, 7e4, 1]), np.array([1e50, 0, 1e-15]), 50)
    np.testing.assert_allclose(normalizer(obs).asnumpy(), [[2, 0, 0]], rtol=1e-5)
    normalizer.moments.begin_with(np.array([0, 6e4, 1]), np.array([1, 1e8, 0]), 50)
    np.testing.assert_allclose(normalizer(obs).asnumpy(), [[2, 3, 0]], rtol=1e-5)


def test_statistics_from_an_older_file_keep_their_epsilon_and_go_on():
    moments = RunningMoments((2,))
    for key, parameter in named_state(moments).items():
        old = {"mean": [1, 1], "variance": [4, 0], "count": 2}
        assert parameter.zero_if_absent == (key not in old)
        write(parameter, old.get(key, np.zeros(parameter.shape)))
    np.testing.assert_allclose(moments.scale(Tensor(np.float32([1, 1e-4]))).asnumpy(), [0.5, 1], rtol=1e-5)
    moments.add(Tensor(np.float32([[-3, 1], [5, 1]])))
    np.testing.assert_allclose(
        moments.scale(Tensor(np.float32([1, 1e-4]))).asnumpy(), [0.1**0.5, 1], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([-2e-12, 2e-12], [-1, 1]), ([0, 4e30], [0, 2]), ([999, 1001], [4.995, 5.005]), ([-7, -7], [-5, -5])],
)
def test_rewards_keep_their_differences_at_any_offset_and_scale(returns, expected):
    moments, rewards = Rewards(2, 0, normalize=True).moments, Tensor(np.float32(returns))
    moments.add(rewards)
    np.testing.assert_allclose(moments.scale(rewards).asnumpy(), expected, rtol=1e-5)


def test_a_long_episodes_return_and_length_lose_nothing():
    statistics, step = EpisodeStatistics(1), Tensor(np.float32([0.25]))
    write(statistics.running_return, [2**25])
    write(statistics.running_length, [2**25])
    for _ in range(16):
        statistics.report()
        statistics.add_reward(step)
    statistics.end_episodes(Tensor([True]))
    assert [float(each) for each in statistics.report()] == [1, 2**25 + 4, 2**25 + 16]
    assert not statistics.earlier.asnumpy().any()


def test_a_target_network_standardises_as_its_source_does():
    source = ObservationNormalizer(ObservationSpec.of(Box(0, 1e9, (1,))))
    target, obs = Target(source, 0.005), Tensor(np.float32([[5e6 - 8], [5e6 + 8]]))
    source.add(obs)
    target.follow()
    np.testing.assert_allclose(target.net(obs).asnumpy(), [[-1], [1]], rtol=1e-5)
