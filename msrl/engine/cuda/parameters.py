"""Keeps a Parameter on a card for as long as Python leaves it alone."""

import gc
import time
import weakref

import numpy as np
from mindspore import Parameter, Tensor

from msrl.engine import private
from msrl.engine.cuda.driver import Card
from msrl.engine.memory import held_memory, make_contiguous, memory_of
from msrl.engine.private import guards, views
from msrl.errors import UsageError

_MOST_AXES = 8  # a Parameter of up to so many numbers could be a shape
_SECONDS_BETWEEN_COLLECTIONS = 10
_next_collection = 0.0


class _Page:
    """Memory that small Parameters share, so that one copy brings all of them back."""

    SLOT, SLOTS = 8 * _MOST_AXES, 256

    def __init__(self, card: Card) -> None:
        self.card, self.free = card, list(range(0, self.SLOT * self.SLOTS, self.SLOT))[::-1]
        self.memory = card.allocate(self.SLOT * self.SLOTS, "small Parameters")
        _pages.add(self)


_pages: weakref.WeakSet[_Page] = weakref.WeakSet()


class CardParameter:
    """A Parameter's memory on a card, which all programs there share.

    Python's first use of the Parameter brings its value back, if a program may have written it. That use may
    be a write, so the next program sends the value again. The use of a view goes unseen, so a Parameter that
    has one counts as used after every launch. `guards.for_reading` gets the value without a use.
    """

    def __init__(self, card: Card, parameter: Parameter) -> None:
        self._card, self._parameter, self._size = card, parameter, parameter.nbytes
        self.page: _Page | None = None
        with card.held():
            # A guard does not see MindSpore read a size from a Parameter, so these go back after each call.
            if parameter.size <= _MOST_AXES:
                self.page = next((x for x in _pages if x.card is card and x.free), None) or _Page(card)
                self._memory, start = self.page.memory, self.page.free.pop()
                weakref.finalize(self, self.page.free.append, start)
            else:
                title = f"the Parameter {parameter.name} {parameter.shape}"
                self._memory, start = card.allocate(self._size, title), 0
        self.address = int(self._memory.handle) + start
        self.is_on_card = self.is_written = False
        self._home: Tensor  # keeps the Parameter's memory on the host
        self._bytes: np.ndarray  # of that memory

    def send(self) -> None:
        """With the card held."""
        private.finish_eager_work()
        guards.report_use([self._parameter])  # another card may have a newer value
        if self._parameter.nbytes != self._size:
            raise UsageError(
                f"{self._parameter.name} changed its shape or dtype while a compiled method ran."
            )
        self._home = held_memory(make_contiguous(self._parameter))
        self._bytes = memory_of(self._home)
        self._card.upload(self.address, self._bytes)
        guards.guard(self._parameter, self.bring_back, self.read)
        self.is_on_card = True

    def has_views(self) -> bool:
        return self.is_on_card and views.has_views(self._parameter)

    def copy_back(self) -> None:
        """With the card held. The value also stays on the card."""
        if self.is_written:
            self._card.download(self._bytes, self.address)
            self.is_written = False

    def take_from(self, copied: np.ndarray, address: int) -> None:
        """Like `copy_back`, from the bytes that were `copied` from `address` on."""
        self._bytes[:], self.is_written = copied[self.address - address :][: self._size], False

    def read(self) -> Tensor:
        with self._card.held():
            self.copy_back()
            return self._home if self.is_on_card else self._parameter

    def bring_back(self) -> None:
        with self._card.held():
            if not self.is_on_card:  # another thread came first
                return
            self.copy_back()
            self.is_on_card = False
            guards.unguard(self._parameter)
            del self._home, self._bytes


def copy_back_small(parameters: list[CardParameter]) -> None:
    """With the card held."""
    by_page: dict[_Page, list[CardParameter]] = {}
    for each in parameters:
        if each.page and each.is_written:
            by_page.setdefault(each.page, []).append(each)
    for page, written in by_page.items():
        addresses = [each.address for each in written]
        copied = np.empty(max(addresses) + page.SLOT - min(addresses), np.uint8)
        page.card.download(copied, min(addresses))
        for each in written:
            each.take_from(copied, min(addresses))


def update_views(sent: list[CardParameter]) -> None:
    """After the launch that these were sent for. To take a view later on is a use, which the guard sees."""
    global _next_collection
    viewed = list(filter(CardParameter.has_views, sent))
    if viewed and time.monotonic() >= _next_collection:
        gc.collect()  # until then, a dead Parameter, such as a loaded checkpoint's, holds its memory
        _next_collection = time.monotonic() + _SECONDS_BETWEEN_COLLECTIONS
        viewed = list(filter(CardParameter.has_views, viewed))
    for each in viewed:
        each.bring_back()


_card_parameters: weakref.WeakValueDictionary[tuple[Card, int, int], CardParameter] = (
    weakref.WeakValueDictionary()
)


def card_parameter(card: Card, parameter: Parameter) -> CardParameter:
    key = card, id(parameter), parameter.nbytes
    if (found := _card_parameters.get(key)) is None:
        found = _card_parameters[key] = CardParameter(card, parameter)
    return found
