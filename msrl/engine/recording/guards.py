"""The state of Python's that a recording has read, and the check that it is still the same."""

import functools
import operator
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from mindspore import Tensor

from msrl.engine import private
from msrl.engine.private.dispatch import data_of
from msrl.engine.recording import structures
from msrl.engine.recording.places import Place
from msrl.engine.recording.structures import ABSENT, Parts, parts, same_parts

_BOOKKEEPING = ("__", "amp_strategy", "_func_graph_flags", "_msrl_")
_DEFINITION = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")


@dataclass(eq=False)
class Watched:
    """Something that Python can change. Its state is a dict, which `read` gives."""

    name: str
    holder: Any
    read: Callable[[], Parts]
    write: Callable[[Parts], None] | None
    is_lasting: bool = False  # whether it outlives the call
    place: Place | None = None  # of its latest change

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
    is_own = array.ctypes.data == private.address_of(tensor)

    def read() -> Parts:
        return {0: private.address_of(tensor), 1: (array if is_own else data_of(tensor)).tobytes()}

    return Watched("a Tensor", tensor, read, None)


class Guards:
    """Whether all that a recording has read is still the same."""

    def __init__(self, watched: Collection[Watched], functions: dict[types.FunctionType, Any]) -> None:
        """`functions` has the code of each, which reloading a module in a notebook replaces."""
        self._all, self._functions = list(watched), list(functions)
        self._definitions = [*functions.values(), *map(_DEFINITION[1], functions)]
        self._prepare()

    def _prepare(self) -> None:
        """Every call passes through `changed`, so all that is in a dict is checked by loops that run in C."""
        tables = [each for each in self._all if isinstance(each.holder, dict)]
        self._others = [each for each in self._all if not isinstance(each.holder, dict | Tensor)]
        tensors = [each for each in self._all if isinstance(each.holder, Tensor)]
        self._reads, self._states = [each.read for each in tensors], [each.first for each in tensors]
        self._tables = [each.holder for each in tables for _ in each.first]
        self._keys = [key for each in tables for key in each.first]
        self._absent = [ABSENT] * len(self._keys)
        self._values = list(map(dict.get, self._tables, self._keys, self._absent))
        self._sized = [each.holder for each in tables if each.name == "attributes"]
        self._ordered = [each.holder for each in tables if each.name == "dict"]
        self._outline = self._present_outline()

    def _present_outline(self) -> list[Any]:
        return [*map(len, self._sized), *map(list, self._ordered)]

    def changed(self) -> str | None:
        """The name of something that has changed."""
        definitions = [*map(_DEFINITION[0], self._functions), *map(_DEFINITION[1], self._functions)]
        if not all(map(operator.is_, definitions, self._definitions)):
            return "a function"
        present = map(dict.get, self._tables, self._keys, self._absent)
        is_same = all(map(operator.is_, present, self._values)) and self._present_outline() == self._outline
        is_same = is_same and [read() for read in self._reads] == self._states
        for each in self._others if is_same else self._all:
            if not same_parts(each.read(), each.first):
                return each.name
        if not is_same:  # equal numbers have taken the place of others
            self._prepare()
        return None
