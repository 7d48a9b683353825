"""Records one call of a function: from its arguments to a program, and from its outputs to a result."""

import contextlib
import functools
import operator
import sys
import traceback
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from msrl.engine import private
from msrl.engine.private import dispatch, patches
from msrl.engine.recording import joins, operators, rewriting, stdlib, structures
from msrl.engine.recording.places import Place, brief, is_library
from msrl.engine.recording.recorder import Recorder, Slot, current
from msrl.engine.recording.source import Source
from msrl.engine.recording.structures import parts, same_parts
from msrl.engine.recording.tape import Function, Value, pruned
from msrl.engine.recording.watch import Guards
from msrl.errors import MsrlError

Builder = Callable[[Sequence[Tensor]], Any]


class Arguments:
    """A call's arguments, taken apart. Tensors and arrays are data, and all else is a constant."""

    def __init__(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.given = given, keywords
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # those that the function could change
        self._places: dict[int, int] = {}
        self.key = (self._describe(given), self._describe(keywords)) if given or keywords else None

    def _describe(self, x: Any) -> Any:
        if isinstance(x, Parameter):
            return id(x)
        if isinstance(x, Tensor | np.ndarray):
            if (place := self._places.setdefault(id(x), len(self.tensors))) == len(self.tensors):
                self.tensors.append(x if isinstance(x, Tensor) else Tensor(x))
            return place, x.shape, self.tensors[place].dtype
        if isinstance(x, tuple):
            return type(x), *map(self._describe, x)
        if structures.is_data(x):
            if id(x) in self._places:
                return self._places[id(x)]
            self._places[id(x)] = len(self.containers)
            self.containers.append(x)
            return type(x), *[(key, self._describe(item)) for key, item in (parts(x) or {}).items()]
        if isinstance(x, float):  # 0.0 == -0.0
            return type(x), x.hex()
        return (type(x), x) if isinstance(x, Hashable) else _Itself(x)

    def on(self, stand_ins: list[Tensor]) -> tuple[Any, list[Any]]:
        """The arguments with these in the place of the tensors, and the copies of the containers."""
        copies: dict[int, Any] = {}

        def copied(x: Any) -> Any:
            if isinstance(x, Tensor | np.ndarray) and not isinstance(x, Parameter):
                return stand_ins[self._places[id(x)]]
            if structures.is_data(x) and id(x) not in copies:
                copies[id(x)] = structures.rebuilt(
                    x, {key: copied(item) for key, item in (parts(x) or {}).items()}
                )
            return copies.get(id(x), x)

        return copied(self.given), [copies[id(x)] for x in self.containers]


class _Itself:
    """A key for an object that has no hash."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Itself) and self.thing is other.thing


@dataclass
class Recording:
    source: Source
    guards: Guards
    changes: str | None  # names what the call changes in Python, if anything. It is then good for one call.
    finish: Callable[[Sequence[Tensor], Arguments], Any]  # from the program's outputs to the call's result
    undo: Callable[[], None]  # for a call that does not come to its end
    is_pure: bool  # whether it gives new tensors alone, and writes to no argument


class _Outputs:
    """Collects the tensors that leave the call."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.values = recorder, list[Value]()
        self._holders: dict[Value, Slot] = {}  # the first tensor that left with each

    def builder(self, x: Any) -> Builder:
        """Makes `x` again, around the outputs of a run."""
        recorder = self.recorder
        if isinstance(x, Tensor) and not recorder.slot(x).is_constant:
            value = recorder.owned(x)
            self.values += [value] * (value not in self.values)
            k = self.values.index(value)
            if isinstance(x, joins.Number):
                return lambda outputs: outputs[k].item()
            is_first = self._holders.setdefault(value, recorder.slot(x)) is recorder.slot(x)
            return operator.itemgetter(k) if is_first else lambda outputs: outputs[k].copy()
        if isinstance(x, structures.Unset):
            recorder.refuse(x.problem)
        if recorder.watcher.is_lasting(x):
            return lambda _: x
        if not (structures.is_data(x) or structures.is_plain_object(x)):
            if self.is_made_up(x):
                recorder.refuse(f"a {type(x).__name__} that holds a tensor cannot leave a compiled method.")
            return (lambda _: x.copy()) if isinstance(x, np.ndarray | set) else lambda _: x
        builders = {key: self.builder(item) for key, item in (parts(x) or {}).items()}
        if type(x) is tuple:
            return lambda outputs: tuple([build(outputs) for build in builders.values()])
        like = structures.rebuilt(x, dict.fromkeys(builders))
        return lambda outputs: structures.rebuilt(
            like, {key: build(outputs) for key, build in builders.items()}
        )

    def parts(self, held: dict[Any, Any]) -> Builder:
        """Likewise for what was stored. Only what holds a tensor of the call is made again."""
        builders = {key: self.builder(x) for key, x in held.items() if self.is_made_up(x)}
        return lambda outputs: held | {key: build(outputs) for key, build in builders.items()}

    def is_made_up(self, x: Any) -> bool:
        inner = [each for _, held in joins.reachable(self.recorder, [x]).values() for each in held.values()]
        return any(map(structures.is_made_up, (x, *inner)))


def _finishing(
    recorder: Recorder, result: Any, stand_ins: list[Tensor], copies: list[tuple[Any, Any]]
) -> tuple[list[Value], Any]:
    outputs = _Outputs(recorder)
    build = outputs.builder(result)
    stores = []
    for each in recorder.watcher.changed:
        state = each.read()
        if any(
            isinstance(each.first.get(key), Parameter) and outputs.is_made_up(x) for key, x in state.items()
        ):
            recorder.refuse("this replaces a Parameter by a tensor. Use `ops.assign`.", each.place)
        if each.write and any(map(outputs.is_made_up, state.values())):
            stores.append((each.write, outputs.parts(state)))
    written = {k: outputs.builder(x) for k, x in enumerate(stand_ins) if recorder.slot(x).state.version}
    refills = {
        k: outputs.parts(
            {key: x for key, x in (parts(new) or {}).items() if key not in held or held[key] is not x}
        )
        for k, (new, held) in enumerate(copies)
        if not same_parts(parts(new) or {}, held)
    }
    keys = {k: list(parts(copies[k][0]) or {}) for k in refills}

    def finish(found: Sequence[Tensor], arguments: Arguments) -> Any:
        for write, make in stores:
            write(make(found))
        for k, make in written.items():
            arguments.tensors[k].copy_(make(found))
        for k, make in refills.items():
            held = (parts(arguments.containers[k]) or {}) | make(found)
            structures.refill(arguments.containers[k], {key: held[key] for key in keys[k]})
        return build(found)

    return outputs.values, finish


@contextlib.contextmanager
def _recording(base: types.FrameType) -> Iterator[Recorder]:
    def rewrite(function: types.FunctionType, is_needed: bool = False) -> None:
        if (is_needed or not is_library(function.__code__.co_filename)) and (
            new := rewriting.rewritten(function)
        ):
            recorder.cleanup.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = new

    recorder = Recorder(base, rewrite)
    with recorder.cleanup as cleanup:
        for function in list(patches.missed):
            recorder.watcher.functions[function] = function.__code__  # before it is rewritten
            rewrite(function, True)
        cleanup.enter_context(private.without_garbage_collection(is_frozen=False))
        cleanup.enter_context(patches.patched())
        cleanup.enter_context(stdlib.patched())
        cleanup.enter_context(dispatch.with_gradients())
        cleanup.enter_context(
            dispatch.Catching(
                functools.partial(recorder.watcher.unwatched, operators.record, recorder), current.get
            )
        )
        cleanup.callback(current.reset, current.set(recorder))
        try:
            yield recorder
        except BaseException as error:
            current.set(None)
            recorder.watcher.undo()
            if isinstance(error, Exception) and (plain := recorder.refusal or _explained(error)):
                raise plain.with_traceback(None) from None
            raise


def _explained(error: Exception) -> Exception | None:
    """An error of MindSpore's, as a few lines. The user's own stays as it is."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    is_foreign = is_library(frames[0][0].f_code.co_filename) or "C++ Call Stack" in str(error)
    if isinstance(error, MsrlError) or not is_foreign or isinstance(error, UnboundLocalError):
        return None
    return Place.of(frames).refusal(f"{type(error).__name__}: {brief(error)}")


def record(function: Callable[..., Any], owner: Any, arguments: Arguments) -> Recording:
    """`owner` is the function's first argument, unless it is None."""
    while True:
        with contextlib.suppress(patches.Missed), _recording(sys._getframe()) as recorder:
            return _record(recorder, function, () if owner is None else (owner,), arguments)


def _record(recorder: Recorder, function: Any, owner: tuple[Any, ...], arguments: Arguments) -> Recording:
    watcher, inputs = recorder.watcher, list(map(recorder.new_value, arguments.tensors))
    stand_ins = list(map(recorder.stand_in, inputs))
    for each in stand_ins:
        recorder.slot(each).is_outside = True
    (given, keywords), copies = arguments.on(stand_ins)
    before = [(each, parts(each) or {}) for each in copies]
    for each in (function, *owner, *structures.leaves((given, keywords), object)):
        watcher.see(each, is_lasting=not (isinstance(each, Tensor) and each.is_meta))
    with watcher.watching():
        result = function(*owner, *given, **keywords)
    recorder.require_innermost(recorder.regions[0])
    outputs, finish = _finishing(recorder, result, stand_ins, before)
    for original, (copy, held) in zip(arguments.containers, before, strict=True):
        if watcher.is_lasting(original) and not same_parts(parts(copy) or {}, held):
            recorder.refuse("this changes an argument that it also reaches by another name. Pass a copy.")
    for check in (recorder.check_constants, *recorder.last_checks):
        check()
    if refusal := recorder.refusal or next(iter(recorder.unused.values()), None):
        raise refusal
    outputs = outputs or [recorder.read(np.zeros((), np.float32))]  # a graph must return something
    changes = next((each.name for each in watcher.changed), None)
    is_pure = not any(recorder.slot(x).state.version for x in stand_ins) and not any(
        recorder.slot(x).is_constant for x in structures.leaves(result, Tensor)
    )
    with recorder.unrecorded():
        return Recording(
            Source(pruned(Function(inputs, recorder.regions[0].steps, outputs))),
            watcher.guards(),
            changes or (None if recorder.is_repeatable and watcher.is_complete else "something"),
            finish,
            watcher.undo,
            is_pure,
        )
