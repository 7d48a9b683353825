"""`@jit`: records a function or a Cell's method, and compiles that for one of the engines."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.engine import native, private
from msrl.engine.choice import card_in, resolve_engine
from msrl.engine.cuda import executable as on_card
from msrl.engine.errors import NativeUnavailable
from msrl.engine.memory import Binding, GraphBinding
from msrl.engine.private import eager, guards
from msrl.engine.recording.recorder import current
from msrl.engine.recording.session import Arguments, Recording, record
from msrl.engine.recording.source import Source
from msrl.engine.recording.structures import mapped
from msrl.errors import UsageError

_MOST_VARIANTS = 8  # of one method for one kind of arguments, such as its training and evaluation modes
_MANY_RECORDINGS = 10  # in as many calls; then a warning says why
_PRECISIONS = ("float32", "bfloat16")
_FORM = operator.attrgetter("shape", "dtype")
_F = TypeVar("_F", bound=Callable[..., Any])

# For `check`: who is told before a compiled method runs.
watcher: ContextVar["Callable[[Compiled], None] | None"] = ContextVar("watcher", default=None)


class _InGraph(ops.constexpr(lambda: True, get_instance=False, name="InGraph")):  # type: ignore[misc]
    """A constant under `mindspore.jit`, whose compiler evaluates it."""

    def __call__(self) -> bool:
        return current.get() is not None


#: Whether the caller is being compiled. The branch that it rules out may hold what no graph can.
in_graph = _InGraph()


def while_compiling(function: Callable[..., Any]) -> Any:
    """For a function of constants that may change Python's state once, even if a compiled loop calls it."""

    def call(*arguments: Any) -> Any:
        if (recorder := current.get()) is None:
            return function(*arguments)
        with recorder.unrecorded():
            return function(*arguments)

    return ops.constexpr(call, name=function.__name__, reuse_result=False)


def _device() -> str:
    return str(ms.get_context("device_target"))


class Compiled:
    """A recording, compiled for one choice of engine."""

    def __init__(self, source: Source, name: str, choice: str, precision: str, owner: nn.Cell | None) -> None:
        self.source, self.name, self.card = source, name, card_in(choice)
        if precision not in _PRECISIONS:
            raise UsageError(
                f"matmul_precision should be {' or '.join(map(repr, _PRECISIONS))}, not {precision!r}."
            )
        self.wants_bfloat16 = precision == "bfloat16"
        self.source_path: Path | None = None
        executable = self._on_native_engine(choice, owner)
        self.run: Callable[..., Any]
        self.binding: Binding
        if executable is None:
            if self.wants_bfloat16:
                warnings.warn("bfloat16 needs the native engine, so products are in float32.", stacklevel=1)
            self.engine, self.run = "graph", private.GraphExecutable(source)
            self.binding = (GraphBinding if _device() == "CPU" else Binding)(source.parameters)
        else:
            self.engine, self.run = "native", executable
            self.binding, self.source_path = executable.binding, executable.source_path

    def refresh(self) -> bool:
        """Gets ready for a call. False if the Parameters have changed too much for that."""
        if self.card is None:
            guards.report_use(self.binding.parameters)
        return self.binding.refresh()

    def release(self) -> None:
        """Lets go of the code, its working memory and the Parameters' memory. It cannot run again."""
        if isinstance(self.run, private.GraphExecutable):
            self.run.release()
        del self.run, self.binding

    def _on_native_engine(self, choice: str, owner: Any) -> native.Executable | on_card.Executable | None:
        device = _device()
        if choice == "graph" or (choice == "auto" and device != "CPU"):
            return None
        try:
            if device != "CPU":
                raise NativeUnavailable(f"it needs MindSpore on the CPU, and MindSpore's device is {device}")
            if self.card is not None:
                return on_card.compile_source(self.source, self.name, self.wants_bfloat16, self.card)
            bfloat16 = self.wants_bfloat16 and native.has_bfloat16()
            if self.wants_bfloat16 and not bfloat16:
                warnings.warn(
                    "bfloat16 needs an AMD CPU with AVX-512 BF16 or an Intel one with AMX, and gcc 11 or "
                    "clang 12. Products are in float32.",
                    stacklevel=1,
                )
            return native.compile_source(self.source, self.name, bfloat16)
        except NativeUnavailable as reason:
            problem, stop, advice = str(reason).partition(". ")
            where = self.source.describe(reason.node, owner) if reason.node else ""
            message = f"The native engine cannot run {self.name}: {problem}{where}{stop}{advice}."
            if choice != "auto":
                raise NativeUnavailable(message) from None
            print(f"{message} Using the graph engine.", file=sys.stderr, flush=True)
            return None


class _Variant(NamedTuple):
    recording: Recording
    compiled: Compiled


class _Cache(dict[Any, tuple[_Variant, ...]]):
    misses = 0  # since the last call that found its recording

    def __deepcopy__(self, memo: Any) -> "_Cache":
        """The copy of a Cell has other Parameters, and compiles for itself."""
        return _Cache()

    def find(self, key: Any) -> _Variant | None:
        for each in self.get(key, ()):
            if not (each.recording.changes or each.recording.guards.changed()) and each.compiled.refresh():
                self.misses = 0
                return each
        return None

    def add(self, key: Any, owner: nn.Cell | None, given: Arguments) -> _Variant:
        function, choice, precision, _ = key
        earlier = self.get(key, ())
        self.misses += bool(earlier)
        if self.misses == _MANY_RECORDINGS:
            cause = earlier[0].recording.changes or earlier[0].recording.guards.changed()
            warnings.warn(
                f"{function.__qualname__} is recorded anew at each call, which is slow, since {cause} keeps "
                "changing. Keep what changes in a Parameter, or pass it as a tensor.",
                stacklevel=3,
            )
        guards.report_use()  # MindSpore's compiler sees Parameters as they are
        recording = record(function, owner, given)
        try:
            alike = (x.compiled for x in earlier if x.compiled.source.is_like(recording.source))
            compiled = next(alike, None) or Compiled(
                recording.source, function.__qualname__, choice, precision, owner
            )
            compiled.refresh()
        except BaseException:
            recording.undo()
            raise
        kept = [x for x in earlier if not (x.recording.changes and x.compiled is compiled)]
        self[key] = (_Variant(recording, compiled), *kept)[:_MOST_VARIANTS]
        return self[key][0]


def compiled_methods(cell: nn.Cell) -> list[Compiled]:
    """What `jit` has compiled for this Cell so far."""
    variants = vars(cell).get("_msrl_compiled", {}).values()
    return list(dict.fromkeys(variant.compiled for each in variants for variant in each))


def _engines(cell: nn.Cell) -> set[str]:
    return {method.engine for method in compiled_methods(cell)} or vars(cell).get("_msrl_engines", set())


def engine_of(cell: nn.Cell, *others: nn.Cell) -> str | None:
    """The slowest engine among the methods that these Cells have run, or None before the first call."""
    engines = {engine for each in (cell, *others) for engine in _engines(each)}
    return next((engine for engine in ("eager", "graph", "native") if engine in engines), None)


def forget_compiled(cell: nn.Cell) -> None:
    """Drop the code and the working memory of `cell` and its children. The next call compiles again."""
    for _, each in cell.cells_and_names():
        vars(each)["_msrl_engines"] = _engines(each)
        for method in compiled_methods(each):
            method.release()
        vars(each).pop("_msrl_compiled", None)


def dry_run(function: Callable[..., Any], *arguments: Any) -> None:
    """Raises what compiling it would, with the line, though nothing is computed or built."""
    with private.taking_turns():
        record(function, None, Arguments(arguments, {})).undo()


def _uncompiled(function: Callable[..., Any], *given: Any) -> Any:
    arguments, keywords = mapped(lambda x: Tensor(x) if isinstance(x, np.ndarray) else x, given)
    return function(*arguments, **keywords)


def _key(function: Any, choice: str, own: dict[str, Any], given: Arguments) -> tuple[Any, ...]:
    return function, choice, own.get("matmul_precision", "float32"), given.key


def jit(function: _F) -> _F:
    """Compile `function`, or a method of a Cell, when it is first called.

    The engine is the Cell's attribute `engine`, or else `$MSRL_ENGINE`, or else "auto". Tensors and NumPy
    arrays are arguments; any other value is a constant, and a new one compiles again. Called from another
    graph, the function is simply part of that graph. Under an eager `mindspore.grad`, it runs eagerly.
    """
    unowned = _Cache()

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # MindSpore's own transforms cannot see into a compiled call.
        if current.get() is not None or eager.is_running.get() or private.is_recording():
            return _uncompiled(function, arguments, keywords)
        owner = arguments[0] if arguments and isinstance(arguments[0], nn.Cell) else None
        own = {} if owner is None else vars(owner)
        choice = resolve_engine(getattr(owner, "engine", None))
        if choice == "eager":
            own["_msrl_engines"] = {choice}
            with eager.running():
                return _uncompiled(function, arguments, keywords)
        cache = unowned if owner is None else own.get("_msrl_compiled")
        if cache is None:
            cache = own.setdefault("_msrl_compiled", _Cache())
        given = Arguments(arguments[owner is not None :], keywords)
        key = _key(function, choice, own, given)
        if (variant := cache.find(key)) is None:
            with private.taking_turns():  # another thread may just have compiled it
                variant = cache.find(key) or cache.add(key, owner, given)
        try:
            if watch := watcher.get():
                watch(variant.compiled)
            outputs = variant.compiled.run(*given.tensors)
        except BaseException:
            variant.recording.undo()
            raise
        return variant.recording.finish(outputs, given)

    return cast(_F, call)


def on_arrays(
    method: Any, owner: nn.Cell, arrays: list[np.ndarray], around: Callable[[], AbstractContextManager[Any]]
) -> Sequence[np.ndarray]:
    """Calls a compiled `method` that takes tensors and gives a tuple of them, with arrays for both.

    Making a Tensor takes longer than a small network does, so none is made once the method is native.
    Until then, and on the other engines, the call is made within `around()`.
    """
    own, key = vars(owner), (method, *map(_FORM, arrays))
    if (cache := own.get("_msrl_compiled")) and (variant := cache.find(key)):
        return variant.recording.finish(variant.compiled.run.on_arrays(arrays), None)
    tensors = tuple(Tensor(np.ascontiguousarray(each).reshape(each.shape)) for each in arrays)
    with around():
        results = [each.asnumpy() for each in method(owner, *tensors)]
    if cache := own.get("_msrl_compiled"):
        choice = resolve_engine(getattr(owner, "engine", None))
        found = cache.get(_key(method.__wrapped__, choice, own, Arguments(tensors, {})), ())
        cache[key] = tuple(x for x in found if x.compiled.engine == "native" and x.recording.is_pure)
    return results
