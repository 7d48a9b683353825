import numpy as np
import pytest
from mindspore import nn
from scipy import stats

from msrl import jit
from msrl.blocks.random import RandomStream
from msrl.blocks.state import named_state, write

SIZE = 100_000
NO_CORRELATION = 4.5 / SIZE**0.5
UNLIKELY = 1e-4


class Draws(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.random = engine, RandomStream(7, "test")

    @jit
    def of_each_kind(self):
        random = self.random
        return (
            random.uniform((3, 5)),
            random.integers((9,), 1000),
            random.permutation(4096),
            random.normal((9,)),
        )

    @jit
    def small(self):
        return self.random.uniform((2,)), self.random.permutation(3)


def draw(seed=0, purpose="test"):
    return RandomStream(seed, purpose).uniform((SIZE,)).asnumpy()


def correlation(a, b):
    return abs(np.corrcoef(a, b)[0, 1])


def test_the_distributions_are_right():
    random, uniform = RandomStream(1, "test"), draw()
    assert uniform.dtype == np.float32 and uniform.min() > 0 and uniform.max() < 1
    assert stats.kstest(uniform, "uniform").pvalue > UNLIKELY
    assert stats.kstest(random.normal((SIZE,)).asnumpy(), "norm").pvalue > UNLIKELY
    for bound in (2, 7, 256):
        counts = np.bincount(random.integers((SIZE,), bound).asnumpy())
        assert len(counts) == bound and stats.chisquare(counts).pvalue > UNLIKELY


def test_positions_draws_purposes_and_seeds_are_independent():
    random = RandomStream(0, "test")
    first, second = (random.uniform((SIZE,)).asnumpy() for _ in range(2))
    others = [second, draw(seed=1), draw(purpose="other"), *(np.roll(first, lag) for lag in (1, 2, 16, 1024))]
    for other in [*others, np.roll(second, 1), np.roll(second, -1)]:
        assert correlation(first, other) < NO_CORRELATION
        cells = np.histogram2d(first, other, 16, [[0, 1], [0, 1]])[0]
        assert stats.chisquare(cells.ravel()).pvalue > UNLIKELY


def test_many_small_draws_are_as_random_as_a_large_one():
    draws = Draws("native")
    numbers, orders = (
        np.array([x.asnumpy() for x in xs]) for xs in zip(*(draws.small() for _ in range(5000)), strict=True)
    )
    orders, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all() and len(orders) == 6
    assert stats.chisquare(counts).pvalue > UNLIKELY
    assert stats.kstest(numbers[:, 0], "uniform").pvalue > UNLIKELY
    for a, b in [(numbers[:, 0], numbers[:, 1]), (numbers[1:, 0], numbers[:-1, 0])]:
        assert stats.chisquare(np.histogram2d(a, b, 8, [[0, 1], [0, 1]])[0].ravel()).pvalue > UNLIKELY


def test_a_stream_goes_on_from_its_state_and_can_start_again():
    random, other = RandomStream(0, "test"), RandomStream(5, "test")
    random.uniform((3,)).asnumpy()
    for key, parameter in named_state(random).items():
        write(named_state(other)[key], parameter.asnumpy())
    np.testing.assert_array_equal(random.normal((4,)).asnumpy(), other.normal((4,)).asnumpy())
    random.rewind()
    other.reseed(1)
    np.testing.assert_array_equal(random.uniform((SIZE,)).asnumpy(), draw())
    np.testing.assert_array_equal(other.uniform((SIZE,)).asnumpy(), draw(seed=1))


def test_the_engines_draw_the_same_numbers():
    native, graph = Draws("native"), Draws("graph")
    for _ in range(8):  # some of these permutations sort equal keys
        *exact, normal = zip(native.of_each_kind(), graph.of_each_kind(), strict=True)
        for one, other in exact:
            np.testing.assert_array_equal(one.asnumpy(), other.asnumpy(), strict=True)
        assert normal[0].asnumpy() == pytest.approx(normal[1].asnumpy(), abs=1e-5)


class Ahead(nn.Cell):
    def __init__(self, engine, ahead):
        super().__init__()
        self.engine, self.random = engine, RandomStream(7, "test")
        if ahead:
            self.random.draw_ahead((2, 3))
            self.random.draw_ahead((4,), whole=True)

    @jit
    def draw(self):
        return self.random.uniform((2, 3)), self.random.integers((4,), 1000), self.random.uniform((5,))


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_drawing_ahead_changes_no_number_and_no_checkpoint(engine):
    plain, ahead = Ahead(engine, False), Ahead(engine, True)
    assert named_state(ahead).keys() == named_state(plain).keys()
    for change in (
        lambda random: None,
        lambda random: random.rewind(),
        lambda random: random.reseed(8),
        lambda random: write(random.counter, 100),  # as a load does
        lambda random: write(random.counter, 2**31 - 20),
    ):
        for cell in (plain, ahead):
            change(cell.random)
        for _ in range(50):
            for found, expected in zip(ahead.draw(), plain.draw(), strict=True):
                np.testing.assert_array_equal(found.asnumpy(), expected.asnumpy())
