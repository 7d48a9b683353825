"""Watches which attributes, globals and containers the recorded code uses, line by line.

That gives the guards, which notice when one changes between calls, and shows which of them the code changes.
Before a line runs, the watcher starts at the variables that it names, and follows the attributes it names.
"""

import contextlib
import functools
import gc
import os
import sys
import time
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from mindspore import Parameter, Tensor, nn

from msrl.engine import private
from msrl.engine.recording import guards, structures
from msrl.engine.recording.guards import Guards, Watched
from msrl.engine.recording.lines import ANY, ORDER, lines_of
from msrl.engine.recording.places import Place, is_library_module, is_model
from msrl.engine.recording.structures import ATOMS, Parts, Unset, is_made_up, parts, same_parts

# These give or do something new at each call, and have no state that could be watched.
_CLOCKS = [x for name, x in vars(time).items() if name.startswith(("time", "perf", "monotonic", "sleep"))]
_WORLDLY = {id(x): x for x in (open, input, os.urandom, *filter(callable, _CLOCKS))}


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


class Watcher:
    def __init__(
        self, meet: Callable[[Any, bool], None], place: Callable[[], Place], unrecorded: Any
    ) -> None:
        """`meet` hears of each function, tensor and Unset part before its use, and if it is lasting."""
        self._meet, self._place, self._unrecorded = meet, place, unrecorded
        self.watched: dict[Any, Watched] = {}
        self.changed: dict[Watched, Parts] = {}  # lasting things that are not as they were, with their states
        self._lasting: dict[int, Any] = {}
        self.functions: dict[types.FunctionType, types.CodeType] = {}  # with their own code
        self.unordered: dict[int, tuple[Any, Unset]] = {}  # dicts whose order a tensor decides
        # For each frame: its line, and the lasting things that this line names.
        self._running: list[tuple[types.FrameType, int, list[Watched]]] = []
        self._unbuilt: dict[int, types.FrameType] = {}  # Cells whose `__init__` is running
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
            if "_tuple_new" in frame.f_globals:  # a NamedTuple's __new__
                return None
        if code.co_name != "_find_and_load" and not is_model(file):
            return None
        is_handler = code.co_argcount > 1 and any(x is frame.f_back for x in frame.f_locals.values())
        if is_handler or code.co_name in ("_find_and_load", "__del__"):
            # An import, a signal's handler and a finaliser are no part of the method.
            self._pause = self._unrecorded()
            self._pause.__enter__()
            return self._on_pause
        self._running.append((frame, frame.f_lineno, []))
        if code.co_name.startswith("__") and code.co_argcount:  # no line names such a method
            owner = frame.f_locals.get(code.co_varnames[0])
            if code.co_name == "__init__" and isinstance(owner, nn.Cell):
                self._unbuilt.setdefault(id(owner), frame)
            elif self.is_lasting(owner):
                self.see(owner, code.co_name)
        return self._on_line

    def _on_pause(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._pause.__exit__(None, None, None)
        return self._on_pause

    def _on_line(self, frame: types.FrameType, event: str, result: Any) -> Any:
        self.check()
        if event == "line":
            self._running[-1] = frame, frame.f_lineno, []
            variables, globals_, attributes, self._reads = lines_of(frame.f_code)[frame.f_lineno]
            seen: set[int] = set()
            own = frame.f_locals
            for name in variables & own.keys():
                self._follow(own[name], attributes, False, seen)
            for name in globals_:
                self._follow(self._global(name, frame), attributes, True, seen)
            self._reads = set()
        elif event == "return":
            self._running.pop()
            self._unbuilt = {key: x for key, x in self._unbuilt.items() if x is not frame}
            self.end = Place(((frame.f_code, frame.f_lineno),))
            if self._running:
                self._follow(result, lines_of(self._running[-1][0].f_code)[None].attributes, False, set())
        return self._on_line

    def _global(self, name: str, frame: types.FrameType) -> Any:
        if name.startswith("import "):
            return sys.modules.get(name.removeprefix("import "))
        self._watch_entry(name, frame.f_globals, None, True)
        return self._named(frame.f_globals.get(name, frame.f_builtins.get(name)))

    def _named(self, thing: Any) -> Any:
        if id(thing) in _WORLDLY:
            self._meet(thing, True)
        return thing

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
        self.unwatched(self._follow, thing, attributes, is_lasting, set())

    def watch(self, key: Any, make: Callable[[], Watched], is_lasting: bool) -> Watched:
        each = self.watched.get(key) or self.watched.setdefault(key, make())
        each.is_lasting |= is_lasting
        if each.is_lasting and self._running:
            self._running[-1][2].append(each)
        return each

    def _watch_entry(self, name: str, table: dict[str, Any], owner: Any, is_lasting: bool) -> Any:
        self.watch((id(table), name), lambda: guards.entry(name, table, owner), is_lasting)
        return table.get(name)

    def _follow(self, thing: Any, names: Collection[str], is_lasting: bool, seen: set[int]) -> None:
        if type(thing) in ATOMS or id(thing) in seen or id(thing) in self._unbuilt:
            return
        seen.add(id(thing))
        if is_lasting := is_lasting or id(thing) in self._lasting or isinstance(thing, nn.Cell):
            self._lasting[id(thing)] = thing
        if isinstance(thing, types.FunctionType):
            self.functions.setdefault(thing, thing.__code__)
        if isinstance(thing, Tensor | types.FunctionType):
            self._meet(thing, is_lasting)
        for each in self._next(thing, names, is_lasting):
            self._follow(each, names, is_lasting, seen)

    def _next(self, thing: Any, names: Collection[str], is_lasting: bool) -> Iterator[Any]:
        """Watches `thing`, and gives what it leads to."""
        kind = type(thing)
        if isinstance(thing, Tensor):
            if isinstance(thing, Parameter) and "requires_grad" in names:
                self.watch_flag(thing, "requires_grad")
            elif is_lasting and not isinstance(thing, Parameter) and not thing.is_meta:
                self.watch(id(thing), functools.partial(guards.contents, thing), False)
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
                yield self._named(table[name]) if is_fixed else self._watch_entry(name, table, None, True)
            return
        is_own = not is_library_module(kind.__module__)
        has_attributes = is_own or isinstance(thing, type | nn.Cell | types.FunctionType)
        has_attributes |= isinstance(thing, structures.NAMESPACES)
        if is_own and callable(thing) and not isinstance(thing, type | nn.Cell):
            names = {*names, "__call__"}
        if has_attributes and names:
            yield from self._attributes(thing, names, is_lasting)
        if has_attributes and not isinstance(thing, tuple | list | dict):
            return
        if (held := parts(thing)) is not None:
            if not isinstance(thing, tuple):
                self.watch(id(thing), functools.partial(guards.whole, thing), is_lasting)
            if ORDER in self._reads and id(thing) in self.unordered:
                self._meet(self.unordered[id(thing)][1], False)
            if not ATOMS.issuperset(map(type, held.values())):
                yield from map(self._part, held, held.values())
        elif _is_standard(kind) and hasattr(thing, "__dict__") and not callable(thing):
            self.watch(id(thing), functools.partial(guards.settings_of, thing), is_lasting)
            yield from map(vars(thing).get, names)

    def _part(self, key: Any, part: Any) -> Any:
        if type(part) is Unset and (key in self._reads or ANY in self._reads):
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
            self.watch((id(thing), type), functools.partial(guards.class_and_dict, thing), is_lasting)
            if "__dict__" in names:
                names = {*names, *own}
        for table, owner in tables:
            lasts = is_lasting or isinstance(owner, type)
            self.watch((id(table), None), functools.partial(guards.names_in, table, classes), lasts)
            for name in table.keys() & names:
                member = self._watch_entry(name, table, owner, lasts)
                if isinstance(owner, type):
                    self._lasting[id(member)] = member
                if not is_class and isinstance(member, functools.cached_property) and is_lasting:
                    with self._unrecorded(), contextlib.suppress(Exception):  # the line will raise it
                        getattr(thing, name)
                    yield self._watch_entry(name, vars(thing), thing, True)
                elif not is_class and isinstance(member, types.MemberDescriptorType):
                    self.watch(
                        (id(thing), name), functools.partial(guards.attribute, thing, name), is_lasting
                    )
                    yield getattr(thing, name, None)
                yield self._part(name, member)

    def watch_flag(self, thing: Any, name: str) -> None:
        """For an attribute that is True or False, and in no dict."""
        self.watch((id(thing), name), functools.partial(guards.flag, thing, name), True)

    def undo(self) -> None:
        for each in self.changed:
            if each.write:
                each.write(each.first)

    def guards(self) -> Guards:
        """What the call has made cannot change after it. But an object may come from a library's cache."""
        doubtful = [x for x in self.watched.values() if not x.is_lasting and same_parts(x.read(), x.first)]
        doubtful = [x for x in doubtful if not any(map(is_made_up, x.first.values()))]
        held = {id(part) for x in doubtful if isinstance(x.holder, dict) for part in x.first.values()}
        kept = [x for x in doubtful if isinstance(x.holder, dict | Tensor) or id(x.holder) in held]
        functions = {x: code for x, code in self.functions.items() if self.is_lasting(x)}
        return Guards([x for x in self.watched.values() if x.is_lasting] + kept, functions)
