"""Counter-based random numbers, built from integer operators.

MindSpore's own random operators keep a state that cannot be saved. Here a draw is a hash of
(key, counter, position), so both engines draw the same numbers and a checkpoint holds the whole stream.
"""

import math
import zlib

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.state import CheckpointKeys, variable, write

Shape = tuple[int, ...]


def seed_sequence(seed: int, purpose: str) -> np.random.SeedSequence:
    """Independent entropy for each purpose of one seed."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode())])


def _key(seed: int, purpose: str) -> np.ndarray:
    return seed_sequence(seed, purpose).generate_state(2).view(np.int32)


@ops.constexpr
def _lanes(shape: Shape, multiplier: int) -> Tensor:
    """A different word for each position of a draw."""
    positions = np.arange(math.prod(shape), dtype=np.uint32)
    return Tensor((positions * np.uint32(multiplier)).view(np.int32))


@ops.constexpr
def _word(value: int) -> Tensor:
    return Tensor(value, ms.int32)


def _high_bits(x: Tensor, shift: int) -> Tensor:
    """A logical right shift. MindSpore's is arithmetic on int32, and uint32 is missing on some devices."""
    return ops.bitwise_and(ops.bitwise_right_shift(x, _word(shift)), _word(2 ** (32 - shift) - 1))


def _scramble(x: Tensor, shift: int, multiplier: int) -> Tensor:
    return ops.bitwise_xor(x, _high_bits(x, shift)) * _word(multiplier)


class RandomStream(nn.Cell):
    """A stream of random tensors for use in a graph. Streams with different purposes are independent."""

    def __init__(self, seed: int, purpose: str) -> None:
        super().__init__()
        self.purpose = purpose
        first, second = _key(seed, purpose)
        self.offset = variable(first, np.int32)
        self.salt = variable(second, np.int32)
        self.counter = variable(0, np.int32)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"offset": self.offset, "salt": self.salt, "counter": self.counter}

    def reseed(self, seed: int) -> None:
        """Start again from `seed`. Call it from Python, not from a graph."""
        for parameter, value in zip(
            (self.offset, self.salt, self.counter), (*_key(seed, self.purpose), 0), strict=True
        ):
            write(parameter, value)

    def rewind(self) -> None:
        """Go back to the first draw."""
        ops.assign(self.counter, _word(0))

    def _words(self, shape: Shape) -> Tensor:
        start = self.counter * _word(0x61C88647) + self.offset
        ops.assign(self.counter, self.counter + _word(1))
        x = _scramble(start + _lanes(shape, 0x85EBCA77), 16, 0x21F0AAAD)
        x = ops.bitwise_xor(x, self.salt + _lanes(shape, 0xC2B2AE3D))
        return _scramble(_scramble(x, 15, 0x735A2D97), 15, 0x7FEB352D)

    def uniform(self, shape: Shape) -> Tensor:
        """float32 in the open interval (0, 1), so that its logarithm is finite."""
        return ((_high_bits(self._words(shape), 9).astype(ms.float32) + 0.5) * 2.0**-23).reshape(shape)

    def normal(self, shape: Shape) -> Tensor:
        """Standard normal float32, by the Box-Muller transform."""
        pair = self.uniform((2,) + shape)
        return ops.sqrt(-2.0 * ops.log(pair[0])) * ops.cos(6.283185307179586 * pair[1])

    def integers(self, shape: Shape, bound: Tensor | int) -> Tensor:
        """int32 from 0 up to, but without, `bound`."""
        return _high_bits(self._words(shape), 1).reshape(shape) % bound

    def permutation(self, size: int) -> Tensor:
        """The int32 numbers below `size` in random order."""
        return ops.sort(self.uniform((size,)))[1].astype(ms.int32)
