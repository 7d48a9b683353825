"""Keeps a Parameter on a card for as long as Python leaves it alone."""

import weakref

import numpy as np
from mindspore import Parameter

from msrl.engine import private
from msrl.engine.cuda.driver import Card
from msrl.engine.memory import make_contiguous
from msrl.engine.private import guards
from msrl.errors import UsageError

_MOST_AXES = 8  # a Parameter of up to so many numbers could be a shape


class Resident:
    """A Parameter's memory on a card, which all programs there share.

    Python's first use of the Parameter brings its value back, if a program may have written it. That use may
    be a write, so the next program sends the value again.
    """

    def __init__(self, card: Card, parameter: Parameter) -> None:
        self._card, self._parameter, self._size = card, parameter, parameter.nbytes
        with card.held():
            self.memory = card.allocate(self._size, f"the Parameter {parameter.name} {parameter.shape}")
        self.is_on_card = self.is_written = False
        # A guard does not see MindSpore read a size from a Parameter, so small ones go back after each call.
        self.is_small = parameter.size <= _MOST_AXES
        self._home: np.ndarray  # the Parameter's memory on the host
        self._guarded: list[Parameter] = []

    def send(self) -> None:
        """With the card held."""
        private.finish_eager_work()
        self._home = make_contiguous(self._parameter).asnumpy()
        if self._home.nbytes != self._size:
            raise UsageError(
                f"{self._parameter.name} changed its shape or dtype while a compiled method ran."
            )
        sharers = self._sharers()
        guards.report_use(sharers)  # one of them may have newer values on a card
        self._card.upload(self.memory.handle, self._home)
        self._guarded = sharers
        for each in sharers:
            guards.guard(each, self._bring_back)
        self.is_on_card = True

    def _sharers(self) -> list[Parameter]:
        """This Parameter, and the others of cards' programs that `set_data` has put on the same memory."""
        address = private.address_of(self._parameter)
        others = [each._parameter for each in _residents.values()] if self._size else []
        same = [self._parameter, *(each for each in others if private.address_of(each) == address)]
        return list({id(each): each for each in same}.values())

    def copy_back(self) -> None:
        """With the card held. The value also stays on the card."""
        if self.is_written:
            self._card.download(self._home, self.memory.handle)
            self.is_written = False

    def _bring_back(self) -> None:
        with self._card.held():
            if not self.is_on_card:  # another thread came first
                return
            self.copy_back()
            self.is_on_card = False
            while self._guarded:
                guards.unguard(self._guarded.pop())
            del self._home


_residents: weakref.WeakValueDictionary[tuple[Card, int, int], Resident] = weakref.WeakValueDictionary()


def resident(card: Card, parameter: Parameter) -> Resident:
    key = card, id(parameter), parameter.nbytes
    if (found := _residents.get(key)) is None:
        found = _residents[key] = Resident(card, parameter)
    return found
