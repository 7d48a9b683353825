"""The state of a recording under way: what each Python tensor holds, and where the next operator goes.

The code runs on stand-ins, which are Tensors with a shape and a dtype but no data. Each has a Slot, which
says which Value it holds now. A write in place changes that, and a view follows what it was made from.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, NamedTuple, NoReturn

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor

from msrl.engine.errors import Refused
from msrl.engine.private import dispatch
from msrl.engine.recording.places import Place, brief, is_engine
from msrl.engine.recording.structures import ABSENT, Unset, same_parts
from msrl.engine.recording.tape import Op, Value, values_in
from msrl.engine.recording.watch import Watcher

current: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
_clock = itertools.count()
_DEEPEST = 64  # Python's parser, which reads the recording, takes 100 levels
_COPY = "Take a `.copy()` of it first."


class State(NamedTuple):
    value: Value | Unset
    version: int = 0
    roots: "dict[Slot, int]" = {}  # noqa: RUF012  (whose memory it may share, with their versions then)


@dataclass(eq=False)
class Slot:
    recording: int
    state: State
    born: int = field(default_factory=lambda: next(_clock))
    is_parameter: bool = False
    is_number: bool = False  # it stands for one of Python's
    is_outside: bool = False  # the caller has it too
    is_constant: bool = False  # ... and it was no argument
    is_compact: bool = True  # a reshape of it is a view, and no copy
    derive: Callable[[], Tensor] | None = None  # for a view: makes it anew
    store: Callable[[Tensor], None] | None = None  # ... and writes through it

    def roots(self) -> "dict[Slot, int]":
        return {root: root.state.version for root in self.state.roots or [self]}

    def is_stale(self) -> bool:
        return any(root.state.version != version for root, version in self.state.roots.items())


@dataclass(eq=False)
class Region:
    """One side of a branch on a tensor, the body of a loop on one, or the whole method."""

    what: str
    place: Place
    changes: dict[Any, Any]  # the watcher's, when it began
    frame: FrameType | None = None
    steps: list[Any] = field(default_factory=list)
    born: int = field(default_factory=lambda: next(_clock))
    written: dict[Slot, State] = field(default_factory=dict)  # older Slots, with their states before it
    viewed: set[Slot] = field(default_factory=set)
    is_open: bool = True
    has_raised: bool = False


class _Unrecorded:
    """Called, it gives a context in which Python runs as it always does."""

    is_on = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        token, was_on, self.is_on = current.set(None), self.is_on, True
        try:
            yield
        finally:
            current.reset(token)
            self.is_on = was_on


def numpy_type(dtype: Any) -> np.dtype:
    return np.dtype("float32" if dtype == ms.bfloat16 else str(dtype).lower())


def describe(x: Any) -> str:
    return f"{str(x.dtype).lower()}{list(x.shape)}"


class Recorder:
    def __init__(self, base: FrameType, meet_function: Callable[[Any], None]) -> None:
        self.number, self.base, self._meet_function = next(_clock), base, meet_function
        self.unrecorded = _Unrecorded()
        self.watcher = Watcher(self._meet, self.place, self.unrecorded)
        self.regions = [Region("method", Place(()), {})]
        self.layers: list[Any] = []
        self.gradients = self.tries = 0  # how many are open
        self.raises = 0  # that are left to the running program
        self.is_repeatable = True
        self.refusal: Refused | None = None  # kept, since the code may catch it
        self.unused: dict[Slot, Refused] = {}  # results that would be lost if nothing read them
        self.last_checks: list[Callable[[], None]] = []
        self.cleanup = contextlib.ExitStack()
        self._parameters: dict[int, Slot] = {}
        self._memory: dict[int, Tensor] = {}  # for each Parameter that was met, a Tensor on its own memory
        self._constants: dict[int, tuple[Tensor, Place]] = {}  # the Tensors that outlive the call

    def _meet(self, thing: Any, is_lasting: bool) -> None:
        if isinstance(thing, Unset):
            self.refuse(thing.problem)
        if isinstance(thing, FunctionType):
            self._meet_function(thing)
        elif not isinstance(thing, Tensor):
            if len(self.regions) > 1:
                self.refuse(
                    f"`{thing.__name__}` would run once, while compiling, and not each time that the "
                    f"{self.regions[-1].what} at {self.regions[-1].place} does. "
                    "Use a callback or an `ops.PyFunc`."
                )
            self.is_repeatable = False
        elif isinstance(thing, Parameter):
            if id(thing) not in self._memory:
                self._make_plain(thing)
        elif is_lasting and not thing.is_meta:
            slot = self.slot(thing)
            slot.is_outside = slot.is_constant = True
            if id(thing) not in self._constants:
                self._constants[id(thing)] = thing, self.place()

    def _make_plain(self, parameter: Parameter) -> None:
        """One that is a view holds a copy while the recording lasts, so that operators know it."""
        with self.unrecorded():
            self._memory[id(parameter)] = parameter
            if dispatch.is_view(parameter):
                view = self._memory[id(parameter)] = Tensor(parameter)
                dispatch.point_at(parameter, Tensor(parameter.asnumpy()))
                self.cleanup.callback(dispatch.point_at, parameter, view)

    def check_constants(self) -> None:
        written = [x.state.value.parameter for x in self._parameters.values() if x.state.version]  # type: ignore[union-attr]
        for (tensor, place), parameter in itertools.product(self._constants.values(), written):
            if dispatch.lies_in(tensor, self._memory.get(id(parameter), parameter)):
                self.refuse(
                    f"a Tensor from before the call is a view of the Parameter {parameter.name}, which the "
                    "call writes. Make the view here, or keep a `.copy()`.",
                    place,
                )

    def frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.base:
            yield frame
            frame = frame.f_back

    def caller(self) -> FrameType:
        """The innermost frame outside the engine."""
        return next(x for x in self.frames() if not is_engine(x.f_code.co_filename))

    def place(self) -> Place:
        place = Place.of(((x, x.f_lineno) for x in self.frames()), self.layers[-1] if self.layers else None)
        return place if place.lines else self.watcher.end

    def refuse(self, problem: str, place: Place | None = None) -> NoReturn:
        self.refusal = self.refusal or (place or self.place()).refusal(problem)
        raise self.refusal

    # Tensors and their Values.

    def stand_in(self, value: Value, roots: dict[Slot, int] | None = None, kind: type = Tensor) -> Tensor:
        tensor = dispatch.stand_in(value.shape, value.dtype, kind)
        dispatch.tag(tensor, Slot(self.number, State(value, 0, roots or {}), is_number=kind is not Tensor))
        return tensor

    def new_value(self, like: Any) -> Value:
        return Value(tuple(like.shape), like.dtype, self.regions[-1])

    def slot(self, tensor: Tensor) -> Slot:
        if (parameter := dispatch.parameter_of(tensor)) is not None:
            if id(parameter) not in self._parameters:
                value = Value(parameter.shape, parameter.dtype, parameter=parameter)
                self._parameters[id(parameter)] = Slot(self.number, State(value), -1, True, True)
            return self._parameters[id(parameter)]
        slot = dispatch.tag_of(tensor)
        if slot is not None and slot.recording == self.number:
            return slot
        kept = slot and slot.state.value  # from an earlier recording, as by `functools.cache`
        if tensor.is_meta and not (isinstance(kept, Value) and kept.is_constant):
            self.refuse(
                "this tensor has no data: it was kept from an earlier compilation, or made in a way that "
                "cannot be recorded."
            )
        data = np.array(self.data(kept) if isinstance(kept, Value) else dispatch.data_of(tensor))
        self.cleanup.callback(dispatch.tag, tensor, slot)
        dispatch.tag(tensor, slot := Slot(self.number, State(Value(data.shape, tensor.dtype, data=data)), -1))
        return slot

    def read(self, x: Any) -> Any:
        """What an operator gets for an argument, now."""
        if isinstance(x, tuple | list):
            return tuple(map(self.read, x))
        if isinstance(x, np.ndarray):
            return Value(x.shape, dispatch.dtype_of(x), data=x)
        if not isinstance(x, Tensor):
            return x
        slot = self.slot(x)
        self.unused.pop(slot, None)
        for region in self.regions if slot.state.roots else ():
            region.viewed.add(slot)
        if problem := self.problem_with(slot):
            self.refuse(problem)
        return self.read(slot.derive()) if slot.derive and slot.is_stale() else slot.state.value

    @staticmethod
    def problem_with(slot: Slot) -> str | None:
        value = slot.state.value
        if slot.is_stale():
            return (
                None if slot.derive else f"a tensor may be a view of one that has been written since. {_COPY}"
            )
        if isinstance(value, Unset):
            return value.problem
        if value.region is not None and not value.region.is_open:
            return f"a tensor is used outside the {value.region.what} at {value.region.place} that made it."
        return None

    def owned(self, tensor: Tensor) -> Value:
        """Its present value, which no later write to a Parameter changes."""
        value = self.read(tensor)
        if not any(root.is_parameter for root in self.slot(tensor).roots()):
            return value
        return self.read(self.apply("LogicalOr" if value.dtype == ms.bool_ else "Maximum", value, value))

    def is_known(self, tensor: Tensor) -> bool:
        return bool(self.read(tensor).is_constant)

    def data(self, value: Value) -> np.ndarray:
        """Of a Value that follows from constants."""
        if value.data is None:
            assert value.origin is not None
            op = value.origin
            with self.unrecorded():
                results = dispatch.run(op.operator, op.inputs, self.data)
            return results[list(values_in(op.outputs)).index(value)]
        return value.data

    # Operators.

    def apply(self, operator: Any, *arguments: Any) -> Any:
        """Records a Primitive, or the one of this name. The arguments end with those of its constructor."""
        inputs = self.read(arguments)
        operator = dispatch.operator_for(operator, inputs)
        types = self.types(operator, inputs)
        written = [arguments[k] for k in dispatch.written_by(operator, inputs)]
        op = Op(operator, inputs, None, dispatch.has_effect(operator), self.place())
        for tensor in written:
            if not (slot := self.slot(tensor)).is_parameter:
                self.refuse(f"{operator.name} writes to a tensor that is no Parameter.")
            self.set(slot, slot.state.value)
        self.regions[-1].steps.append(op)
        if written and written[0] is arguments[0]:
            return tuple(written[: len(types)]) if isinstance(types, tuple) else written[0]
        if not list(values_in(types)):  # such as a shape
            return types
        is_constant = not op.has_effect and all(x.is_constant for x in values_in(inputs))
        op.outputs = tuple(map(self.new_value, types)) if isinstance(types, tuple) else self.new_value(types)
        for value in values_in(op.outputs):
            value.origin = op if is_constant else None
        results = list(map(self.stand_in, values_in(op.outputs)))
        return tuple(results) if isinstance(types, tuple) else results[0]

    def types(self, operator: Any, inputs: tuple[Any, ...]) -> Any:
        try:
            with self.unrecorded():
                return dispatch.infer(operator, inputs, self.data)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            if "shape is dynamic" in str(error):
                self.refuse(
                    f"the shape of {operator.name}'s result depends on the data, and shapes are fixed while "
                    "compiling. Multiply by a mask, or use `ops.where`."
                )
            got = ", ".join(map(describe, values_in(inputs)))
            raise type(error)(f"{brief(error)} ({operator.name} got {got}.)") from None

    def converted(self, x: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
        """A tensor or a number in this dtype and, if one is given, broadcast to this shape."""
        if not isinstance(x, Tensor | Value):
            x = self.stand_in(self.read(np.array(x).astype(numpy_type(dtype))))
        if x.dtype != dtype:
            x = self.apply("Cast", x, dispatch.number_of(dtype))
        if shape is not None and len(x.shape) > len(shape):
            x = self.apply("Reshape", x, x.shape[len(x.shape) - len(shape) :])
        return x if shape is None or x.shape == shape else self.apply("BroadcastTo", x, shape)

    def view(
        self, base: Tensor, make: Callable[[], Tensor], store: Any = None, is_compact: bool = False
    ) -> Any:
        """`make()`, which shares the memory of `base`. Without `store`, that is not certain."""
        roots, result = self.slot(base).roots(), make()
        if not isinstance(result, Tensor):
            return tuple(self.stand_in(self.read(each), roots) for each in result)
        slot = self.slot(view := self.stand_in(self.read(result), roots))
        if store is not None:
            self.follow(slot, make, store)
            slot.is_compact = is_compact
        return view

    def follow(self, slot: Slot, derive: Callable[[], Tensor], store: Callable[[Tensor], None]) -> None:
        """Make `slot` a view, which `derive` reads anew and `store` writes through."""
        slot.derive, slot.store = derive, store
        self._forget_at_the_end(slot, derive=None, store=None)

    # Writes.

    def set(self, slot: Slot, value: Value | Unset) -> None:
        for region in self.regions:
            if slot.born < region.born:
                region.written.setdefault(slot, slot.state)
        slot.state = State(value, next(_clock))

    def write(self, tensor: Tensor, new: Any) -> Tensor:
        """`tensor[...] = new`."""
        slot, new = self.slot(tensor), self.converted(new, tensor.dtype, tensor.shape)
        if slot.is_parameter:
            self.apply("Assign", tensor, new)
            source = self.slot(new)
            if slot in source.state.roots and source.derive is None:  # view or copy, they are equal now
                source.state = source.state._replace(roots=source.state.roots | slot.roots())
        elif slot.store is not None:
            slot.store(new)
        elif slot.is_constant:
            self.refuse("this writes to a Tensor that outlives the call. Make it a Parameter.")
        else:
            value, problem = (
                self.owned(new),
                f"this writes to a tensor that may or may not be a view. {_COPY}",
            )
            for root in slot.state.roots:
                if root.is_outside:
                    self.refuse(problem)
                self.set(
                    root, Unset(f"a tensor may have been written through a view, at {self.place()}. {_COPY}")
                )
            self.set(slot, value)
            if not tensor.is_meta:
                self.cleanup.enter_context(dispatch.without_data(tensor))
        return tensor

    # Regions.

    def open(self, what: str, frame: FrameType | None = None) -> Region:
        self.watcher.check()
        if len(self.regions) > _DEEPEST:
            self.refuse(
                f"branches on tensors lie over {_DEEPEST} deep here. Both sides of each are compiled, so a "
                "recursion that only a tensor ends never does. Use `while`."
            )
        self.regions.append(Region(what, self.place(), dict(self.watcher.changed), frame))
        self._forget_at_the_end(self.regions[-1], frame=None, changes={})
        return self.regions[-1]

    def _forget_at_the_end(self, holder: Slot | Region, **emptied: Any) -> None:
        """Python's collector cannot see a tensor's tag, so nothing that a Slot leads to may hold a tensor."""
        self.cleanup.callback(vars(holder).update, emptied)

    def close(self, region: Region) -> dict[Slot, State]:
        """Puts the Slots that it has written back. Returns the states that it left them in."""
        self.require_innermost(region)
        self.watcher.check()
        changed = self.watcher.changed
        for each in changed | region.changes:
            before, after = region.changes.get(each, each.first), changed.get(each, each.first)
            if not same_parts(before, after):
                name = each.name if each.name in after else f"a {each.name}"
                if each.name == "attributes":
                    name = next(iter(after or before), ABSENT)
                self.refuse(
                    f"this changes {name}, which outlives the call, inside the compiled {region.what} at "
                    f"{region.place}. That would happen once, while compiling. Keep such state in a "
                    "Parameter, or return the value.",
                    each.place,
                )
        self.regions.pop().is_open = False
        return self.exchange(region.written)

    def require_innermost(self, region: Region) -> None:
        if (left := self.regions[-1]) is not region:
            self.refuse(
                f"an exception leaves this {left.what} on a tensor, and is caught outside it. Whether that "
                "happens is not known while compiling.",
                left.place,
            )

    @staticmethod
    def exchange(states: dict[Slot, State]) -> dict[Slot, State]:
        before = {slot: slot.state for slot in states}
        for slot, state in states.items():
            slot.state = state
        return before

    @contextlib.contextmanager
    def reopened(self, region: Region, states: dict[Slot, State]) -> Iterator[None]:
        """Back at the end of a closed region."""
        self.regions.append(region)
        region.is_open, before = True, self.exchange(states)
        try:
            yield
        finally:
            self.regions.pop().is_open = False
            self.exchange(before)
