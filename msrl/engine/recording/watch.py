"""Watches which attributes, globals and containers the recorded code uses, line by line.

That gives the guards, which notice when one changes between calls, and shows which of them the code changes.
Before a line runs, the watcher starts at the variables that it names and follows the attributes that it names.
"""

import contextlib
import dis
import functools
import gc
import itertools
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindspore import Parameter, Tensor, nn

from msrl.engine import private
from msrl.engine.private.dispatch import data_of
from msrl.engine.recording import structures
from msrl.engine.recording.places import Place, is_library_module, is_model
from msrl.engine.recording.structures import ABSENT, ATOMS, Parts, Unset, parts, same_parts

_ANY = object()
_SURVEYS = {
    "get",
    "pop",
    "setdefault",
    "keys",
    "values",
    "items",
    "len",
    "list",
    "sorted",
    "hasattr",
    "getattr",
}
_BOOKKEEPING = ("__", "_func_graph_flags", "_msrl_")
_WHOLE = ("attributes", "dict")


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


def _entry(name: str, table: dict[str, Any], owner: Any) -> Watched:
    def write(state: Parts) -> None:
        if state[name] is ABSENT:
            delattr(owner, name) if isinstance(owner, type) else table.pop(name, None)
        else:
            setattr(owner, name, state[name]) if isinstance(owner, type) else table.update(state)

    return Watched(name, table, lambda: {name: table.get(name, ABSENT)}, write)


class _Line(NamedTuple):
    """What a line names."""

    variables: set[str]
    globals: set[str]
    attributes: set[str]
    reads: set[Any]  # attributes and constant keys, and _ANY if it may look at any part of something


@functools.cache
def _lines(code: types.CodeType) -> dict[int | None, _Line]:
    """Under None are the attributes of all lines."""
    lines: dict[int | None, _Line] = defaultdict(lambda: _Line(set(), set(), set(), set()))
    line = start = code.co_firstlineno
    for last, each in itertools.pairwise([None, *dis.get_instructions(code)]):
        line, name = each.starts_line or line, each.opname
        if "ATTR" in name or "METHOD" in name:  # a chain of them may go on in the next line
            for key in (start, line, None):
                lines[key].attributes.add(each.argval)
            lines[start].reads.update([each.argval] * name.startswith("LOAD"))
        elif name.endswith(("_FAST", "_FAST_CHECK", "_DEREF", "_GLOBAL")):
            start = line
            (lines[line].globals if "GLOBAL" in name else lines[line].variables).add(each.argval)
        if name == "BINARY_SUBSCR":
            lines[start].reads.add(last.argval if last.opname == "LOAD_CONST" else _ANY)
        elif name in ("CONTAINS_OP", "GET_ITER") or (
            name.startswith("LOAD") and each.argrepr.split(" ")[-1] in _SURVEYS
        ):
            lines[line].reads.add(_ANY)
    return lines


class Guards:
    """Whether all that a recording has read is still the same."""

    def __init__(self, watched: Collection[Watched]) -> None:
        self._all = list(watched)
        self._prepare()

    def _prepare(self) -> None:
        """Every call passes through `changed`, so all that is in a dict is checked by loops that run in C."""
        tables = [each for each in self._all if isinstance(each.holder, dict) and each.name != "attributes"]
        self._others = [each for each in self._all if not isinstance(each.holder, dict | Tensor)]
        tensors = [each for each in self._all if isinstance(each.holder, Tensor)]
        self._reads, self._states = [each.read for each in tensors], [each.first for each in tensors]
        self._tables = [each.holder for each in tables for _ in each.first]
        self._keys = [key for each in tables for key in each.first]
        self._absent = [ABSENT] * len(self._keys)
        self._values = list(map(dict.get, self._tables, self._keys, self._absent))
        self._sized = list(
            {
                id(x.holder): x.holder for x in self._all if x.name in _WHOLE and isinstance(x.holder, dict)
            }.values()
        )
        self._sizes = list(map(len, self._sized))

    def changed(self) -> str | None:
        """The name of something that has changed."""
        present = map(dict.get, self._tables, self._keys, self._absent)
        is_same = all(map(operator.is_, present, self._values)) and list(map(len, self._sized)) == self._sizes
        is_same = is_same and [read() for read in self._reads] == self._states
        for each in self._others if is_same else self._all:
            if not same_parts(each.read(), each.first):
                return each.name
        if not is_same:  # equal numbers have taken the place of others
            self._prepare()
        return None


class Watcher:
    def __init__(
        self, meet: Callable[[Any, bool], None], place: Callable[[], Place], unrecorded: Any
    ) -> None:
        """`meet` hears of each function, tensor and Unset part before the code uses it, and if it is lasting."""
        self._meet, self._place, self._unrecorded = meet, place, unrecorded
        self.watched: dict[Any, Watched] = {}
        self.changed: dict[Watched, Parts] = {}  # lasting things that are not as they were, with their states
        self._lasting: dict[int, Any] = {}
        self._running: list[
            tuple[types.FrameType, int, list[Watched]]
        ] = []  # each frame's line and its things
        self._pause: Any = None
        self._reads: set[Any] = set()  # of the line that is about to run
        self.end = Place(())  # where the call has returned

    def is_lasting(self, thing: Any) -> bool:
        return id(thing) in self._lasting

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            self.is_complete = sys.gettrace() == self._on_call  # not if a debugger has taken over
            sys.settrace(previous)

    def unwatched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For the engine's own work, which watching would make several times slower."""
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*arguments)
        finally:
            sys.settrace(tracer)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if self._unrecorded.is_on:
            return None
        file = code.co_filename
        if file == "<string>":  # such as a dataclass's __init__
            file = frame.f_globals.get("__file__", file)
        if code.co_name != "_find_and_load" and not is_model(file):
            return None
        is_handler = code.co_argcount > 1 and any(x is frame.f_back for x in frame.f_locals.values())
        if is_handler or code.co_name in ("_find_and_load", "__del__"):
            # An import, a signal's handler and a finaliser are no part of the method.
            self._pause = self._unrecorded()
            self._pause.__enter__()
            return self._on_pause
        self._running.append((frame, frame.f_lineno, []))
        return self._on_line

    def _on_pause(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._pause.__exit__(None, None, None)
        return self._on_pause

    def _on_line(self, frame: types.FrameType, event: str, result: Any) -> Any:
        self.check()
        if event == "line":
            self._running[-1] = frame, frame.f_lineno, []
            variables, globals_, attributes, self._reads = _lines(frame.f_code)[frame.f_lineno]
            seen: set[int] = set()
            own = frame.f_locals
            for name in variables & own.keys():
                self._follow(own[name], attributes, False, seen)
            for name in globals_:
                self._follow(self._watch_entry(name, frame.f_globals, None, True), attributes, True, seen)
            self._reads = set()
        elif event == "return":
            self._running.pop()
            self.end = Place(((frame.f_code, frame.f_lineno),))
            if self._running:
                self._follow(result, _lines(self._running[-1][0].f_code)[None].attributes, False, set())
        return self._on_line

    def check(self) -> None:
        """Notes what the present line has changed so far."""
        for frame, line, things in self._running[-1:]:
            for each in things:
                if not same_parts(state := each.read(), each.latest):
                    each.latest, each.place = state, Place(((frame.f_code, line), *self._place().lines[1:]))
                    self.changed[each] = state
                    if same_parts(state, each.first):
                        del self.changed[each]

    def see(self, thing: Any, *attributes: str, is_lasting: bool = False) -> None:
        """Like a line that names it and these attributes."""
        self._follow(thing, attributes, is_lasting, set())

    def watch(self, key: Any, make: Callable[[], Watched], is_lasting: bool) -> Watched:
        each = self.watched.get(key) or self.watched.setdefault(key, make())
        each.is_lasting |= is_lasting
        if each.is_lasting and self._running:
            self._running[-1][2].append(each)
        return each

    def _watch_entry(self, name: str, table: dict[str, Any], owner: Any, is_lasting: bool) -> Any:
        self.watch((id(table), name), lambda: _entry(name, table, owner), is_lasting)
        return table.get(name)

    def _follow(self, thing: Any, names: Collection[str], is_lasting: bool, seen: set[int]) -> None:
        if type(thing) in ATOMS or id(thing) in seen:
            return
        seen.add(id(thing))
        if is_lasting := is_lasting or id(thing) in self._lasting or isinstance(thing, nn.Cell):
            self._lasting[id(thing)] = thing
        if isinstance(thing, Tensor | types.FunctionType):
            self._meet(thing, is_lasting)
        for each in self._next(thing, names, is_lasting):
            self._follow(each, names, is_lasting, seen)

    def _next(self, thing: Any, names: Collection[str], is_lasting: bool) -> Iterator[Any]:
        """Watches `thing`, and gives what it leads to."""
        kind = type(thing)
        if isinstance(thing, Tensor):
            if is_lasting and not isinstance(thing, Parameter) and not thing.is_meta:
                self.watch(id(thing), functools.partial(_contents, thing), False)
            return
        if kind is types.FunctionType and not is_model(thing.__code__.co_filename):  # it may wrap the user's
            inner = [(parts(cell) or {}).get("contents") for cell in thing.__closure__ or ()]
            yield from (x for x in inner if isinstance(x, types.FunctionType | types.MethodType))
            return
        yield from structures.behind(thing)
        if isinstance(thing, types.ModuleType):
            table, is_fixed = vars(thing), is_library_module(thing.__name__)
            for name in table.keys() & names:
                self._lasting[id(table[name])] = table[name]
                yield table[name] if is_fixed else self._watch_entry(name, table, None, True)
            return
        is_own = not is_library_module(kind.__module__)
        has_attributes = is_own or isinstance(
            thing, type | nn.Cell | types.SimpleNamespace | types.FunctionType
        )
        if has_attributes and names:
            yield from self._attributes(thing, names, is_lasting)
        if (not has_attributes or isinstance(thing, tuple | list | dict)) and (
            held := parts(thing)
        ) is not None:
            if not isinstance(thing, tuple):
                write = None if structures.is_sealed(thing) else functools.partial(structures.refill, thing)
                name = "dict" if isinstance(thing, dict) else kind.__name__
                self.watch(
                    id(thing), lambda: Watched(name, thing, lambda: parts(thing) or {}, write), is_lasting
                )
            if not ATOMS.issuperset(map(type, held.values())):
                yield from map(self._part, held, held.values())

    def _part(self, key: Any, part: Any) -> Any:
        if type(part) is Unset and (key in self._reads or _ANY in self._reads):
            self._meet(part, False)
        return part

    def _attributes(self, thing: Any, names: Collection[str], is_lasting: bool) -> Iterator[Any]:
        is_class = isinstance(thing, type)
        classes = [
            x for x in (thing if is_class else type(thing)).__mro__ if not is_library_module(x.__module__)
        ]
        # `vars` of a class is a read-only view of the dict that is its only referent.
        tables = [(gc.get_referents(vars(kind))[0], kind) for kind in classes]
        if not is_class and (own := getattr(thing, "__dict__", None)) is not None:
            tables[:0] = [
                (x, thing) for x in (own, *(private.members(thing) if isinstance(thing, nn.Cell) else ()))
            ]
        for table, owner in tables:
            lasts = is_lasting or isinstance(owner, type)
            self.watch((id(table), None), functools.partial(_names_in, table, classes), lasts)
            for name in table.keys() & names:
                member = self._watch_entry(name, table, owner, lasts)
                if isinstance(owner, type):
                    self._lasting[id(member)] = member
                if not is_class and isinstance(member, functools.cached_property) and is_lasting:
                    with (
                        self._unrecorded(),
                        contextlib.suppress(Exception),
                    ):  # the line itself will raise that
                        getattr(thing, name)
                    yield self._watch_entry(name, vars(thing), thing, True)
                elif not is_class and isinstance(member, types.MemberDescriptorType):
                    self.watch((id(thing), name), functools.partial(_attribute, thing, name), is_lasting)
                    yield getattr(thing, name, None)
                yield self._part(name, member)

    def watch_attribute(self, thing: Any, name: str) -> None:
        """For one that is in no dict."""
        self.watch((id(thing), name), functools.partial(_attribute, thing, name), True)

    def undo(self) -> None:
        for each in self.changed:
            if each.write:
                each.write(each.first)

    def guards(self, is_made_up: Callable[[Any], bool]) -> Guards:
        """What the call has made cannot change after it. But an object may also come from a library's cache."""
        doubtful = [x for x in self.watched.values() if not x.is_lasting and same_parts(x.read(), x.first)]
        doubtful = [x for x in doubtful if not any(map(is_made_up, x.first.values()))]
        held = {id(part) for x in doubtful if isinstance(x.holder, dict) for part in x.first.values()}
        kept = [x for x in doubtful if isinstance(x.holder, dict | Tensor) or id(x.holder) in held]
        return Guards([x for x in self.watched.values() if x.is_lasting] + kept)


def _contents(tensor: Tensor) -> Watched:
    """On a CPU the array is the tensor's own memory. It also keeps that address from being used again."""
    array = data_of(tensor)
    return Watched("a Tensor", tensor, lambda: {0: private.address_of(tensor), 1: array.tobytes()}, None)


def _attribute(thing: Any, name: str) -> Watched:
    def write(state: Parts) -> None:
        delattr(thing, name) if state[name] is ABSENT else setattr(thing, name, state[name])

    return Watched(name, thing, lambda: {name: getattr(thing, name, ABSENT)}, write)


def _names_in(table: dict[str, Any], classes: list[type]) -> Watched:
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
