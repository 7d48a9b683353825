"""The memory that one run of a program works in."""

import struct
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.loading import Image
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.layout import WORD

_FIRST_WORDS, _MOST_WORDS = 1 << 12, 1 << 26
_START = struct.Struct(f"{at.STOPPED // WORD + 1}q")


class Heap:
    """`header` is the words at `address`, by their offsets in `layout` divided by WORD."""

    def __init__(self, header: np.ndarray) -> None:
        self.header: Any = header.data
        self.address = header.ctypes.data
        pointers = [self.address + at.OPERANDS_OF_ONE + k * WORD for k in range(4)]
        header[at.LOOP_OF_ONE // WORD :][:5] = *pointers, 1
        self._allocate(_FIRST_WORDS)

    def _allocate(self, words: int) -> None:
        self._words, self._marks = np.zeros(words, np.int64), np.zeros(words + 1, np.uint8)
        first, end = self._words.ctypes.data, self._words.ctypes.data + words * WORD
        self._when_empty = first, end, first, end, self._marks.ctypes.data

    def grow(self) -> None:
        """Takes effect at the next `start`."""
        self._allocate(min(4 * len(self._words), _MOST_WORDS))

    def start(self, image: Image, argument: int, outside: int) -> None:
        """Empty it, for objects that have just been loaded."""
        _START.pack_into(self.header, 0, *self._when_empty, image.chunks.address, argument, outside, 0, 0, 0)
