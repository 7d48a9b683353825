"""Makes one value of two: of what a variable is after either side of a branch, or before and after a turn."""

import ctypes
import functools
import math
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from msrl.engine.recording import structures
from msrl.engine.recording.places import is_library
from msrl.engine.recording.recorder import Recorder, Region, describe, numpy_type
from msrl.engine.recording.structures import ABSENT, ATOMS, Parts, Unset, parts, same
from msrl.engine.recording.tape import Value

OWN = "flow:"  # the rewritten code's variables that begin so are no part of its state
ANYTHING: Any = object()  # for a side whose value is never used
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
_KINDS = "biuf"


class Number(Tensor):
    """A Python number that is known only when the program runs. It comes back from a call as a number."""


class Expression(types.SimpleNamespace):
    """Holds the value of `a if test else b`, or of `a and b`."""


class Mismatch(Exception):
    """Two values have no form in common."""


def _shown(x: Any) -> str:
    if isinstance(x, Tensor):
        return describe(x)
    if isinstance(x, dict | list | tuple):
        return f"a {type(x).__name__} " + (
            f"with the keys {list(x)}" if isinstance(x, dict) else f"of {len(x)}"
        )
    return "unset" if x is ABSENT or isinstance(x, Unset) else f"{x!r:.40}"


def _type_of(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype
    if isinstance(x, bool | np.bool_):
        return ms.bool_
    return ms.float32 if isinstance(x, float | np.floating) else ms.int64


def widest(values: Iterable[Any]) -> Any:
    """The dtype that can hold these tensors and numbers."""
    return max(
        map(_type_of, values), key=lambda t: (_KINDS.index(numpy_type(t).kind), numpy_type(t).itemsize)
    )


def _fits(x: Any, like: Any) -> bool:
    if isinstance(x, Tensor) and not isinstance(x, Number):
        return bool((x.shape, x.dtype) == (like.shape, like.dtype))
    own, wanted = numpy_type(_type_of(x)), numpy_type(like.dtype)
    # A number that is spread over several entries counts several times in a sum. That of 0 is the same.
    if math.prod(like.shape) != 1 and (isinstance(x, Tensor) or x != 0):
        return False
    if own.kind == "i" and wanted.kind in "iu":
        return (
            wanted.itemsize >= 4
            if isinstance(x, Tensor)
            else np.iinfo(wanted).min <= x <= np.iinfo(wanted).max
        )
    return own.kind == "b" or wanted.kind == "f"


def common(*values: Any) -> tuple[Value, type]:
    """The shape, the dtype and the class that can stand for each. A number fits a tensor that can hold it."""
    given = [x for x in values if x is not ANYTHING]
    tensors = [x for x in given if isinstance(x, Tensor) and not isinstance(x, Number)]
    like = tensors[0] if tensors else Value((), widest(given))
    if not all(_fits(x, like) for x in given):
        raise Mismatch(*map(_shown, given))
    return Value(tuple(like.shape), like.dtype), Tensor if tensors else Number


def fitted(recorder: Recorder, x: Any, like: Value) -> Value:
    if isinstance(x, Tensor) and recorder.problem_with(recorder.slot(x)):
        raise Mismatch("a tensor", "a possible view of one that was written since, with no `.copy()`,")
    return recorder.owned(recorder.converted(0 if x is ANYTHING else x, like.dtype, like.shape))


def reachable(recorder: Recorder, roots: Iterable[Any]) -> dict[int, tuple[Any, Parts]]:
    """The containers and objects that the call itself has made, as far as these lead to them."""
    found: dict[int, tuple[Any, Parts]] = {}
    waiting, seen = list(roots), set()
    while waiting:
        thing = waiting.pop()
        if type(thing) in ATOMS or id(thing) in seen or recorder.watcher.is_lasting(thing):
            continue
        seen.add(id(thing))
        waiting += structures.behind(thing)
        if (held := parts(thing)) is not None:
            found[id(thing)] = thing, held
            waiting += held.values()
    return found


def variables(frame: types.FrameType) -> Parts:
    return {name: x for name, x in frame.f_locals.items() if not name.startswith(OWN)}


class World:
    """All that a statement can change and the call has made: the function's variables and what they hold."""

    def __init__(self, recorder: Recorder, frame: types.FrameType, *others: Any) -> None:
        self.frame, own = frame, variables(frame)
        found = reachable(recorder, [*own.values(), *others])
        shared = [own.get(name, ABSENT) for name in frame.f_code.co_cellvars]
        self.things: dict[int, Any] = {id(frame): frame} | {
            key: thing
            for key, (thing, held) in found.items()
            if not isinstance(thing, tuple)
            # The cell of one of its own variables is no second place.
            and not (isinstance(thing, types.CellType) and self._is_own(thing, held, shared))
        }

    def _is_own(self, cell: types.CellType, held: Parts, shared: list[Any]) -> bool:
        if not any(x is held.get("contents", ABSENT) for x in shared):
            return False
        cell.cell_contents = cell
        is_own = any(x is cell for x in self.frame.f_locals.values())
        structures.refill(cell, held)
        return is_own

    def state(self) -> dict[int, Parts]:
        return {
            key: variables(thing) if thing is self.frame else parts(thing) or {}
            for key, thing in self.things.items()
        }

    def put(self, state: dict[int, Parts]) -> None:
        for key, thing in self.things.items():
            if thing is self.frame:
                self.frame.f_locals.update(dict.fromkeys(variables(thing), Unset("")) | state[key])
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(thing), ctypes.c_int(0))
            elif not structures.is_sealed(thing) and not structures.same_parts(
                parts(thing) or {}, state[key]
            ):
                structures.refill(thing, state[key])

    def is_variable(self, key: int, name: Any) -> bool:
        """Whether every use of it passes `flow.read`, which refuses one that is Unset."""
        return key == id(self.frame) and name not in self.frame.f_code.co_freevars

    def may_be_unset(self, key: int, name: Any) -> bool:
        """The watcher refuses the use of an Unset entry of a dict, or attribute of an object."""
        thing = self.things[key]
        return self.is_variable(key, name) or isinstance(thing, dict) or structures.is_record(thing)

    def label(self, key: int, name: Any) -> str:
        if key == id(self.frame):
            return "the value that is returned" if name == "exit:value" else f"`{name}`"
        if isinstance(thing := self.things[key], Expression):
            return "this expression"
        holder = next((x for x, value in variables(self.frame).items() if value is thing), None)
        if holder is None or structures.is_sealed(thing):
            return f"a part of `{holder}`" if holder else f"the {name!r} of a {type(thing).__name__}"
        return f"`{holder}[{name!r}]`" if isinstance(thing, dict | list) else f"`{holder}.{name}`"

    def unjoinable(self, key: int, region: Region) -> str:
        """For something sealed that has changed."""
        label, kind = self.label(key, "state"), type(self.things[key]).__name__
        return f"{label} changes in this {region.what} on a tensor, which no {kind} can follow. Use a tensor."


class Zip:
    """Walks two values side by side. `leaf` gives what stands for two tensors or numbers that differ."""

    def __init__(
        self, leaf: Callable[[Any, Any], Any], *states: dict[int, Parts], forced: Container[int] | None = None
    ) -> None:
        """`states` have what the containers of either side held. With `forced`, even a tensor that is the
        same on both sides is a pair, in tuples too and in the containers with these ids.
        """
        self._leaf, self._states, self._forced = leaf, states, forced
        self._done: dict[tuple[int, int], Any] = {}
        # Each container that it made, with its parts then, and one that it stands for.
        self.copies: list[tuple[Any, Parts, Any]] = []
        self.unordered: list[Any] = []  # those of them that stand for dicts in two orders

    def __call__(self, a: Any, b: Any) -> Any:
        if same(a, b) and not self._is_forced(a):
            return a
        given = [x for x in (a, b) if x is not ANYTHING]
        if len(given) == 1 and id(given[0]) in self._states[0]:  # it is older, and is joined in its own place
            return given[0]
        if all(isinstance(x, (Tensor, *_NUMBERS)) for x in given):
            return self._leaf(a, b)
        if (id(a), id(b)) not in self._done:
            self._done[id(a), id(b)] = self._containers(a, b, given[0]), a, b
        return self._done[id(a), id(b)][0]

    def _is_forced(self, x: Any) -> bool:
        return self._forced is not None and (isinstance(x, Tensor | tuple) or id(x) in self._forced)

    def _containers(self, a: Any, b: Any, like: Any) -> Any:
        is_open = isinstance(like, tuple | list | dict) or structures.is_plain_object(like)
        if (not is_open or isinstance(like, Unset)) and (a is ANYTHING or b is ANYTHING):
            return like
        sides = [
            dict.fromkeys(parts(like) or {}, ANYTHING) if x is ANYTHING else state.get(id(x)) or parts(x)
            for x, state in zip((a, b), self._states, strict=True)
        ]
        is_alike = all(
            x is ANYTHING or type(x) is type(like) or {type(x), type(like)} == {list, tuple} for x in (a, b)
        )
        if (
            not (is_open and is_alike and sides[0] is not None and sides[1] is not None)
            or sides[0].keys() != sides[1].keys()
        ):
            raise Mismatch(_shown(a), _shown(b))
        held = {key: self(x, sides[1][key]) for key, x in sides[0].items()}
        if isinstance(like, tuple) and structures.same_parts(held, parts(like) or {}):
            return like
        made = structures.rebuilt(like, held)
        self.unordered += [made] * (list(sides[0]) != list(sides[1]))
        if not isinstance(made, tuple):
            self.copies += [(made, parts(made) or {}, x) for x in (a, b) if x is not ANYTHING]
        return made


def doubt_order(recorder: Recorder, things: Iterable[Any], region: Region) -> None:
    problem = Unset(
        f"the order of a dict's keys depends on a tensor, in the {region.what} at {region.place}."
    )
    recorder.watcher.unordered.update({id(x): (x, problem) for x in things if isinstance(x, dict)})


def keep_alike(recorder: Recorder, copies: list[tuple[Any, Parts, Any]], what: str) -> None:
    """A container that stands for one of two is a copy. While the original is in use, neither may change."""
    if not copies:
        return
    frames = [frame for frame in recorder.frames() if not is_library(frame.f_code.co_filename)]
    in_use = reachable(recorder, [x for frame in frames for x in variables(frame).values()])
    place = recorder.place()
    problem = f"this {what} may give one container two names, and it is changed afterwards. Copy it first."

    def check(thing: Any, held: Parts) -> None:
        if not structures.same_parts(parts(thing) or {}, held):
            recorder.refuse(problem, place)

    for made, held, original in copies:
        if id(original) in in_use or recorder.watcher.is_lasting(original):
            pairs = (made, held), (original, parts(original) or {})
            recorder.last_checks += [functools.partial(check, *pair) for pair in pairs]
