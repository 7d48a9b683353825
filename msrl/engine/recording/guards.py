"""The state of Python's that a recording has read, and the check that it is still the same."""

import functools
import operator
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from mindspore import Tensor

from msrl.engine import private
from msrl.engine.private.dispatch import data_of
from msrl.engine.recording import structures
from msrl.engine.recording.places import Place
from msrl.engine.recording.stamps import Stamps
from msrl.engine.recording.structures import ABSENT, Parts, parts, same_parts

_STAMPED = ("a function", "an object")
_BOOKKEEPING = ("__", "amp_strategy", "_func_graph_flags", "_msrl_")


@dataclass(eq=False)
class Watched:
    """Something that Python can change. Its state is a dict, which `read` gives."""

    name: str
    holder: Any
    read: Callable[[], Parts]
    write: Callable[[Parts], None] | None
    is_lasting: bool = False  # whether it outlives the call
    place: Place | None = None  # of its latest change
    probes: tuple[Callable[[], int | bytes], ...] = ()  # if its state is plain data, they give that faster

    def __post_init__(self) -> None:
        self.first = self.latest = self.read()


def entry(name: str, table: dict[str, Any], owner: Any) -> Watched:
    def write(state: Parts) -> None:
        if state[name] is ABSENT:
            delattr(owner, name) if isinstance(owner, type) else table.pop(name, None)
        else:
            setattr(owner, name, state[name]) if isinstance(owner, type) else table.update(state)

    return Watched(name, table, lambda: {name: table.get(name, ABSENT)}, write)


def attribute(thing: Any, name: str) -> Watched:
    def write(state: Parts) -> None:
        delattr(thing, name) if state[name] is ABSENT else setattr(thing, name, state[name])

    return Watched(name, thing, lambda: {name: getattr(thing, name, ABSENT)}, write)


def flag(thing: Any, name: str) -> Watched:
    """An attribute that is True or False."""
    return replace(attribute(thing, name), probes=(functools.partial(getattr, thing, name),))


def names_in(table: dict[str, Any], classes: list[type]) -> Watched:
    """An attribute that is added may hide another. Its state has the values of the added ones alone."""
    known = frozenset(table)

    def read() -> Parts:
        added = table.keys() - known if len(table) != len(known) else ()
        cached = [
            n for n in added for kind in classes if isinstance(vars(kind).get(n), functools.cached_property)
        ]
        return {
            name: table[name] for name in added if name not in cached and not name.startswith(_BOOKKEEPING)
        }

    def write(state: Parts) -> None:
        for name in read():
            del table[name]
        table.update(state)

    return Watched("attributes", table, read, write)


def class_and_dict(thing: Any) -> Watched:
    """Where its attributes are looked up. Reloading a module in a notebook replaces an object's class."""
    return Watched("an object", thing, lambda: {0: type(thing), 1: getattr(thing, "__dict__", None)}, None)


def whole(thing: Any) -> Watched:
    write = None if structures.is_sealed(thing) else functools.partial(structures.refill, thing)
    name = "dict" if isinstance(thing, dict) else type(thing).__name__
    return Watched(name, thing, lambda: parts(thing) or {}, write)


def settings_of(thing: Any) -> Watched:
    """For an object of Python's library, such as an Event, whose methods are not watched."""
    own = vars(thing)
    return Watched(type(thing).__name__, thing, lambda: dict(own), functools.partial(structures.refill, own))


def contents(tensor: Tensor) -> Watched:
    """For a Tensor that outlives the call."""
    array = data_of(tensor)  # its own memory, unless it is a view; so that address is not used again
    address = functools.partial(private.address_of, tensor)
    probes = address, array.tobytes if array.ctypes.data == address() else lambda: data_of(tensor).tobytes()
    return Watched("a Tensor", tensor, lambda: {0: probes[0](), 1: probes[1]()}, None, probes=probes)


def _definition(function: types.FunctionType, code: types.CodeType) -> Watched:
    """Reloading a module in a notebook replaces the code of its functions."""
    watched = Watched("a function", function, lambda: {0: function.__code__, 1: function.__defaults__}, None)
    watched.first = watched.first | {0: code}  # for now it has the rewritten code
    return watched


def _changed_among(watched: Iterable[Watched]) -> str | None:
    for each in watched:
        if not same_parts(each.read(), each.first):
            return each.name
    return None


class Guards:
    """Whether all that a recording has read is still the same.

    Every call passes through `changed`, so it looks into a dict or a function only if its stamp is new, and
    compares lists and tensors all at once.
    """

    def __init__(self, watched: Collection[Watched], functions: dict[types.FunctionType, Any]) -> None:
        """`functions` has the code of each."""
        self._by_holder: dict[int, list[Watched]] = {}
        self._probed: list[Watched] = []
        self._others: list[Watched] = []
        for each in (*watched, *map(_definition, functions, functions.values())):
            if _has_stamp(each):
                self._by_holder.setdefault(id(each.holder), []).append(each)
            else:
                (self._probed if each.probes else self._others).append(each)
        holders = [group[0].holder for group in self._by_holder.values()]
        self._stamps, self._lists = Stamps(holders), [each for each in holders if type(each) is list]
        self._items: list[Any] = []  # of all the lists, whose stamps have only their lengths
        self._probes = [probe for each in self._probed for probe in each.probes]
        self._data = [value for each in self._probed for value in each.first.values()]

    def changed(self) -> str | None:
        """The name of something that has changed."""
        stamps = self._stamps.read()
        if stamps is not None or not all(map(operator.is_, chain.from_iterable(self._lists), self._items)):
            touched = self._lists + ([] if stamps is None else self._stamps.touched(stamps))
            if name := _changed_among(each for holder in touched for each in self._by_holder[id(holder)]):
                return name
            self._items = list(chain.from_iterable(self._lists))  # equal numbers may have replaced others
            if stamps is not None:
                self._stamps.accept(stamps)
        if self._probes and [probe() for probe in self._probes] != self._data:
            return _changed_among(self._probed)
        return _changed_among(self._others) if self._others else None


def _has_stamp(watched: Watched) -> bool:
    return isinstance(watched.holder, dict) or type(watched.holder) is list or watched.name in _STAMPED
