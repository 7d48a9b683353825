"""Runs a compiled program on a card, from one call into Python to the next. It needs no MindSpore."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from msrl.engine.cuda.driver import Card
from msrl.engine.errors import IndexOutOfRange

# A program's memory is in slots. INCOMING has its arguments and what Python returns, and OUTGOING its results
# and what it gives to Python. From FIRST_OWN on, each has one Parameter.
ARENA, CONSTANTS, INCOMING, OUTGOING, FIRST_OWN = range(5)
# The words of `struct Addresses`, and the statuses, of teams.h.
_STATUS, _FAILURE, _SLOTS = range(3)
_FINISHED, _FAILED = 0, -1
_NO_FAILURE = np.full(1, 2**64 - 1, np.uint64)

Around = Callable[[], AbstractContextManager[None]]


class Checked(NamedTuple):
    """A Check, with where its indices lie."""

    operator: str
    bound: int
    dtype: str
    slot: int
    start: int


class Manifest(NamedTuple):
    threads: int  # of a block
    blocks: int  # the most that any stage has work for
    sizes: Sequence[int]  # of the slots, in bytes
    uploads: Sequence[
        tuple[int, int]
    ]  # the bytes of INCOMING that are new: at the start, and after each call
    checks: Sequence[Checked]


class Launcher:
    """Write arguments into `host[INCOMING]`, `run`, and read results from `host[OUTGOING]`.

    Both are pinned. The program writes straight into the second. The first it may read many times, so that is
    copied to the card.
    """

    def __init__(self, card: Card, manifest: Manifest, image: bytes, constants: bytes) -> None:
        self.card, self._manifest, sizes = card, manifest, manifest.sizes
        self._addresses = np.zeros(_SLOTS + len(sizes), np.uint64)
        with card.held():
            self._kernel, self._table = card.load(image, "msrl_run", "msrl_addresses")
            self.blocks = min(manifest.blocks, card.most_blocks(self._kernel, manifest.threads))
            self._memory = {
                slot: card.allocate(sizes[slot], "a compiled method's working memory")
                for slot in (ARENA, CONSTANTS, INCOMING)
            }
            card.upload(self._memory[CONSTANTS].handle, np.frombuffer(constants, np.uint8))
            self._failure = card.allocate(_NO_FAILURE.nbytes, "a compiled method")
            card.upload(self._failure.handle, _NO_FAILURE)
            status, self._addresses[_STATUS] = card.pinned(8)
            (incoming, _), (outgoing, address) = card.pinned(sizes[INCOMING]), card.pinned(sizes[OUTGOING])
        self._status, self._addresses[_FAILURE] = status.view(np.int64), self._failure.handle
        self.host = {INCOMING: incoming, OUTGOING: outgoing}
        self.bind(OUTGOING, address)
        for slot, memory in self._memory.items():
            self.bind(slot, memory.handle)

    def bind(self, slot: int, address: int) -> None:
        self._addresses[_SLOTS + slot], self._is_table_current = address, False

    def run(self, call_host: Callable[[int], None], around_launch: Around = nullcontext) -> None:
        """`call_host` gets the number of a call, from 0. Others may use the card meanwhile."""
        status = self._launch(0, around_launch)
        while status != _FINISHED:
            call_host(status - 1)
            status = self._launch(status, around_launch)

    def _launch(self, resume: int, around: Around) -> int:
        card, (start, end) = self.card, self._manifest.uploads[resume]
        with card.held(), around():
            if not self._is_table_current:
                card.upload(self._table, self._addresses)
                self._is_table_current = True
            card.upload_pinned(self._memory[INCOMING].handle + start, self.host[INCOMING][start:end])
            card.run(self._kernel, self.blocks, self._manifest.threads, np.array([resume], np.int64))
            if self._status[0] == _FAILED:
                raise self._bad_index()
        return int(self._status[0])

    def _bad_index(self) -> IndexOutOfRange:
        failure = np.empty_like(_NO_FAILURE)
        self.card.download(failure, self._failure.handle)
        self.card.upload(self._failure.handle, _NO_FAILURE)
        number, place = divmod(int(failure[0]), 1 << 40)
        operator, bound, dtype, slot, start = self._manifest.checks[number]
        index = np.empty(1, dtype)
        self.card.download(index, int(self._addresses[_SLOTS + slot]) + start + place * index.itemsize)
        return IndexOutOfRange.of(operator, int(index[0]), bound)
