"""Keeps a Parameter on a card for as long as Python leaves it alone."""

import weakref

import numpy as np
from mindspore import Parameter

from msrl.engine import private
from msrl.engine.cuda.driver import Card
from msrl.engine.memory import make_contiguous
from msrl.engine.private import guards
from msrl.errors import UsageError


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
        self._home: np.ndarray  # the Parameter's memory on the host

    def send(self) -> None:
        """With the card held."""
        private.finish_eager_work()
        self._home = make_contiguous(self._parameter).asnumpy()
        if self._home.nbytes != self._size:
            raise UsageError(
                f"{self._parameter.name} changed its shape or dtype while a compiled method ran."
            )
        self._card.upload(self.memory.handle, self._home)
        guards.guard(self._parameter, self._bring_back)
        self.is_on_card = True

    def _bring_back(self) -> None:
        with self._card.held():
            if not self.is_on_card:  # another thread came first
                return
            if self.is_written:
                self._card.download(self._home, self.memory.handle)
            self.is_on_card = self.is_written = False
            guards.unguard(self._parameter)
            del self._home


_residents: weakref.WeakValueDictionary[tuple[Card, int, int], Resident] = weakref.WeakValueDictionary()


def resident(card: Card, parameter: Parameter) -> Resident:
    key = card, id(parameter), parameter.nbytes
    if (found := _residents.get(key)) is None:
        found = _residents[key] = Resident(card, parameter)
    return found
