"""Counter-based random numbers, built from integer operators.

MindSpore's own random operators keep a state that cannot be saved. Here a draw is a hash of
(key, counter, position), so both engines draw the same numbers and a checkpoint holds the whole stream.
"""

import math
import zlib

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.integers import LARGEST, remainder
from msrl.blocks.state import increase, variable, write, zeros

Shape = tuple[int, ...]
_AHEAD = 128  # draws in a block; a power of 2
_LARGEST_AHEAD = 256  # numbers in such a draw, so that a block stays in a processor's cache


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


def _hash(counter: Tensor, offset: Tensor, salt: Tensor, shape: Shape) -> Tensor:
    """The words of a draw, flat: the GPU plugin cannot shift a tensor whose first of several axes is 1."""
    x = _scramble(counter * _word(0x61C88647) + offset + _lanes(shape, 0x85EBCA77), 16, 0x21F0AAAD)
    x = ops.bitwise_xor(x, salt + _lanes(shape, 0xC2B2AE3D))
    return _scramble(_scramble(x, 15, 0x735A2D97), 15, 0x7FEB352D)


def _numbers(words: Tensor, whole: bool) -> Tensor:
    """Whole numbers below 2^31, or floats between 0 and 1."""
    return _high_bits(words, 1) if whole else (_high_bits(words, 9).astype(ms.float32) + 0.5) * 2.0**-23


class _Block(nn.Cell):
    """The next draws of one shape, made at once. A draw then takes 5 operators in place of 24."""

    is_unstored = True  # it follows from the stream's state

    def __init__(self, shape: Shape, whole: bool, offset: int) -> None:
        super().__init__()
        self.shape, self.whole = shape, whole
        self.draws = zeros((_AHEAD, *shape), np.int32 if whole else np.float32)
        # The counter of the first draw, plus the stream's offset: another seed then finds no draw of its own.
        self.start = variable(offset ^ -(2**31), np.int32)
        self.rows = Tensor(np.arange(_AHEAD, dtype=np.int32)[:, None])

    def construct(self, counter: Tensor, offset: Tensor, salt: Tensor) -> Tensor:
        row = counter + offset - self.start
        if ops.bitwise_and(row, _word(-_AHEAD)) != 0:
            row = self._refill(counter, offset, salt)
        return ops.gather(self.draws, row, 0)

    def _refill(self, counter: Tensor, offset: Tensor, salt: Tensor) -> Tensor:
        words = _hash(counter + self.rows, offset, salt, self.shape)
        ops.assign(self.draws, _numbers(words, self.whole).reshape(self.draws.shape))
        ops.assign(self.start, counter + offset)
        return _word(0)


@ops.constexpr
def _place(kinds: tuple[tuple[Shape, bool], ...], shape: Shape, whole: bool) -> int:
    return kinds.index((shape, whole)) if (shape, whole) in kinds else -1


class RandomStream(nn.Cell):
    """A stream of random tensors for use in a graph. Streams with different purposes are independent."""

    def __init__(self, seed: int, purpose: str) -> None:
        super().__init__()
        self.purpose = purpose
        first, second = _key(seed, purpose)
        self.offset = variable(first, np.int32)
        self.salt = variable(second, np.int32)
        self.counter = variable(0, np.int32)
        self._blocks = nn.CellList()
        self._kinds: tuple[tuple[Shape, bool], ...] = ()

    def reseed(self, seed: int) -> None:
        """Start again from `seed`. Call it from Python, not from a graph."""
        for parameter, value in zip(
            (self.offset, self.salt, self.counter), (*_key(seed, self.purpose), 0), strict=True
        ):
            write(parameter, value)

    def restart(self, key: Tensor) -> None:
        """Like `reseed`, in a graph, from two int32 words."""
        ops.assign(self.offset, key[0])
        ops.assign(self.salt, key[1])
        self.rewind()

    def rewind(self) -> None:
        """Go back to the first draw."""
        ops.assign(self.counter, _word(0))

    def draw_ahead(self, shape: Shape, whole: bool = False) -> None:
        """Make `uniform`, or `integers` if `whole`, cheap for a shape that every step draws.

        The numbers stay the same. Call it from Python, before compiling.
        """
        if math.prod(shape) <= _LARGEST_AHEAD and (shape, whole) not in self._kinds:
            self._kinds += ((shape, whole),)
            self._blocks.append(_Block(shape, whole, int(self.offset.asnumpy())))

    def skip(self) -> Tensor:
        """Pass over a draw."""
        return increase(self.counter, 1)

    def _draw(self, shape: Shape, whole: bool) -> Tensor:
        place = _place(self._kinds, tuple(shape), whole)
        if place < 0:
            numbers = _numbers(_hash(self.counter, self.offset, self.salt, shape), whole).reshape(shape)
        else:
            numbers = self._blocks[place](self.counter, self.offset, self.salt)
        self.skip()
        return numbers

    def uniform(self, shape: Shape) -> Tensor:
        """float32 in the open interval (0, 1), so that its logarithm is finite."""
        return self._draw(shape, False)

    def normal(self, shape: Shape) -> Tensor:
        """Standard normal float32, by the Box-Muller transform."""
        pair = self.uniform((2,) + shape)
        return ops.sqrt(-2.0 * ops.log(pair[0])) * ops.cos(6.283185307179586 * pair[1])

    def integers(self, shape: Shape, bound: Tensor | int, most: int = LARGEST) -> Tensor:
        """int32 from 0 up to, but without, `bound`. A small `most` that it never exceeds saves operators."""
        return remainder(self._draw(shape, True), bound, most)

    def permutation(self, size: int) -> Tensor:
        """The int32 numbers below `size` in random order."""
        return ops.sort(self.uniform((size,)))[1].astype(ms.int32)
