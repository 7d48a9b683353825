"""Tells in one read which of many objects may have changed.

An object's stamp is a few words of its struct in CPython: a dict's version (PEP 509), an OrderedDict's
count of reorderings, a list's length, a function's code and defaults, and any object's class and `__dict__`.
"""

import ctypes
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_WORD = ctypes.sizeof(ctypes.c_size_t)
_CLASS = object.__basicsize__ - _WORD  # the offset of `ob_type`
_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(
    ("_PyObject_GetDictPtr", ctypes.pythonapi)
)


def _telling(sample: Any, *changes: Callable[[Any], Any]) -> list[int]:
    """The offsets of the words in the struct of `sample` that `changes` alter. Each must alter one."""

    def words() -> dict[int, int]:
        offsets = range(object.__basicsize__, type(sample).__basicsize__, _WORD)
        return {offset: ctypes.c_size_t.from_address(id(sample) + offset).value for offset in offsets}

    found: set[int] = set()
    for change in changes:
        before = words()
        change(sample)
        altered = {offset for offset, word in words().items() if word != before[offset]}
        assert altered, f"This Python does not stamp a {type(sample).__name__}."
        found |= altered
    return sorted(found)


_OFFSETS: dict[type, list[int]] = {
    OrderedDict: _telling(OrderedDict(a=0, b=0), lambda x: x.update(a=1), lambda x: x.move_to_end("a")),
    dict: _telling({"a": 0}, lambda x: x.update(a=1)),
    list: _telling([0, 0, 0], list.pop),
    types.FunctionType: _telling(
        lambda: 0,
        lambda x: setattr(x, "__code__", (lambda: 1).__code__),
        lambda x: setattr(x, "__defaults__", (1,)),
    ),
}


def _addresses(thing: Any) -> list[int]:
    """Of the words of its stamp."""
    offsets = next((offsets for kind, offsets in _OFFSETS.items() if isinstance(thing, kind)), [])
    if type(thing) in _OFFSETS:  # whose class cannot be replaced
        return [id(thing) + offset for offset in offsets]
    return [id(thing) + offset for offset in (*offsets, _CLASS)] + list(filter(None, [_dict_pointer(thing)]))


class Stamps:
    """Of `things`, which it keeps alive. Until `accept`, each counts as touched."""

    def __init__(self, things: Iterable[Any]) -> None:
        self._things = list(things)
        words = [
            (k, address // _WORD) for k, thing in enumerate(self._things) for address in _addresses(thing)
        ]
        self._owners, places = np.array(words, np.intp).reshape(-1, 2).T
        low, high = (int(places.min()), int(places.max())) if words else (1, 1)
        # Most of this span is not ours. Only the words at `places` are ever read.
        span = np.ctypeslib.as_array((ctypes.c_size_t * (high - low + 1)).from_address(low * _WORD))
        self._take, self._places = span.take, places - low
        self._accepted: bytes | None = None

    def read(self) -> bytes | None:
        """The present stamps, or None if they are those that were accepted."""
        stamps = self._take(self._places).tobytes()
        return None if stamps == self._accepted else stamps

    def touched(self, stamps: bytes) -> list[Any]:
        if self._accepted is None:
            return self._things
        differs = np.frombuffer(stamps, np.uintp) != np.frombuffer(self._accepted, np.uintp)
        return [self._things[number] for number in dict.fromkeys(self._owners[differs].tolist())]

    def accept(self, stamps: bytes) -> None:
        self._accepted = stamps
