"""Division on a device that works it out in float32, as the GPU plugin does."""

import numpy as np
import pytest

from msrl.blocks.integers import LARGEST, divide, remainder, wrap

DIVISORS = [1, 2, 3, 7, 255, 100_000, 2**23, 2**23 + 1, 2**24 + 1, 10**9 + 7, LARGEST]


class OnACard(np.ndarray):
    def __floordiv__(self, divisor):
        quotient = np.floor(np.asarray(self, np.float32) / np.asarray(divisor, np.float32))
        return np.minimum(quotient.astype(np.int64), LARGEST).astype(np.int32).view(OnACard)  # it saturates

    def __mod__(self, divisor):
        return np.mod(np.asarray(self, np.float32), np.float32(divisor)).astype(np.int32).view(OnACard)

    def astype(self, _):
        return np.asarray(self, np.int32)


def numbers(divisor):
    drawn = np.random.default_rng(divisor).integers(0, 2**31, 20_000)
    multiples = drawn // divisor * divisor
    edges = [0, 1, 2**24 - 1, 2**24, 2**24 + 1, LARGEST]
    return np.clip(np.concatenate([drawn, multiples, multiples - 1, edges]), 0, LARGEST).astype(np.int32)


def test_plain_division_is_wrong_there():
    x = numbers(3)
    assert (x.view(OnACard) // 3 != x // 3).mean() > 0.5


@pytest.mark.parametrize("divisor", DIVISORS)
def test_division_is_exact(divisor):
    x = numbers(divisor)
    for given in (divisor, np.full(1, divisor, np.int32)):
        np.testing.assert_array_equal(divide(x.view(OnACard), given), np.divmod(x, divisor))
        np.testing.assert_array_equal(remainder(x.view(OnACard), given, most=divisor), x % divisor)
        small = x % 2**23
        np.testing.assert_array_equal(divide(small.view(OnACard), given, 2**23), np.divmod(small, divisor))


@pytest.mark.parametrize("size", [1, 5, 2**23, 2**24 + 1, 2**30])
def test_a_position_wraps_around_its_ring(size):
    x = np.array([-size, -1, 0, size - 1, size, 2 * size - 1], np.int32)
    np.testing.assert_array_equal(wrap(x.view(OnACard), size), x % size)
