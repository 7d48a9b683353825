"""The memory that one run of a program works in."""

import numpy as np

from msrl.blocks.envs.translator.loading import Image
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.layout import WORD

_FIRST_WORDS, _MOST_WORDS = 1 << 11, 1 << 26


class Heap:
    """`header` is the words at `address`, by their offsets in `layout` divided by WORD."""

    def __init__(self, header: np.ndarray) -> None:
        self.header, self.address = header, header.ctypes.data
        self._allocate(_FIRST_WORDS)

    def _allocate(self, words: int) -> None:
        self._words, self._marks = np.zeros(words, np.int64), np.zeros(words + 1, np.uint8)

    def grow(self) -> bool:
        """Takes effect at the next `start`. Returns whether it could."""
        if can := len(self._words) < _MOST_WORDS:
            self._allocate(4 * len(self._words))
        return can

    def start(self, image: Image, arguments: int, outside: int) -> None:
        """Empty it, for objects that have just been loaded."""
        first, header = self._words.ctypes.data, self.header
        end = first + self._words.nbytes
        self._marks.fill(0)
        header[: at.SITE // WORD + 1] = first, end, first, end, self._marks.ctypes.data, image.chunks.address, arguments, outside, 0
        header[at.LOGGED // WORD] = header[at.STOPPED // WORD] = 0
