"""`@jit`: compiles a function or a Cell's method, for the native engine or for MindSpore's runtime."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.engine import native
from msrl.engine.errors import NativeUnavailable
from msrl.errors import UsageError, suggestion

ENGINES = ("auto", "native", "graph")
_F = TypeVar("_F", bound=Callable[..., Any])


def resolve_engine(engine: str | None = None) -> str:
    """The choice of engine: `engine`, or else `$MSRL_ENGINE`, or else "auto"."""
    chosen = str(engine or os.environ.get("MSRL_ENGINE") or "auto").strip().lower()
    if chosen not in ENGINES:
        origin = "engine" if engine else "MSRL_ENGINE"
        raise UsageError(f"{origin} is {chosen!r}, which is no engine. {suggestion(chosen, ENGINES)}")
    return chosen


Template = tuple[tuple[str, Any], ...]


def _describe(value: Any, nodes: list[tuple[str, Any]], tensors: list[Tensor]) -> int:
    """Moves an argument's tensors to `tensors`, and lists its structure in `nodes`. Returns its node's place.

    Nodes name their children by place, since MindSpore refuses constants that nest deeply.
    """
    node: tuple[str, Any]
    if isinstance(value, tuple | list):
        node = "tuple", tuple([_describe(item, nodes, tensors) for item in value])
    elif isinstance(value, dict):
        node = "dict", tuple([(key, _describe(item, nodes, tensors)) for key, item in value.items()])
    elif isinstance(value, Tensor | np.ndarray):
        node = "tensor", len(tensors)
        tensors.append(value if isinstance(value, Tensor) else Tensor(value))
    else:
        node = f"constant {type(value).__name__}", value  # with its type, because 1 == 1.0 == True
    nodes.append(node)
    return len(nodes) - 1


def _rebuilt(template: Template, tensors: tuple[Tensor, ...], place: int) -> Any:
    """Undoes `_describe`, while the graph compiles."""
    kind, content = template[place]
    if kind == "tuple":
        return tuple(map(ops.partial(_rebuilt, template, tensors), content)) if content else ()
    if kind == "dict":
        return {item[0]: _rebuilt(template, tensors, item[1]) for item in content}
    return tensors[content] if kind == "tensor" else content


class _Entry(nn.Cell):
    """A function as a Cell that takes only tensors, which is what MindSpore can export."""

    def __init__(self, function: Callable[..., Any], owner: nn.Cell | None, template: Template) -> None:
        super().__init__(auto_prefix=False)
        self.owner = owner
        self.function = function if owner is None else types.MethodType(function, owner)
        self.template = template
        parameters = dict(self.parameters_and_names())
        if len({parameter.name for parameter in parameters.values()}) < len(parameters):
            for path, parameter in parameters.items():  # a graph tells Parameters apart by name
                parameter.name = path

    def construct(self, *tensors: Tensor) -> Any:
        return self.function(*_rebuilt(self.template, tensors, -1))

    @ms.jit
    def on_graph_engine(self, *tensors: Tensor) -> Any:
        return self.construct(*tensors)


class Compiled:
    """One function, compiled for one choice of engine and one kind of arguments."""

    def __init__(self, entry: _Entry, name: str, choice: str, tensors: list[Tensor]) -> None:
        self.engine, self.run = "graph", entry.on_graph_engine
        self.source_path: Path | None = None
        device = ms.get_context("device_target")
        if choice == "graph" or (choice == "auto" and device != "CPU"):
            return
        try:
            if device != "CPU":
                raise NativeUnavailable(f"it runs on a CPU, and the device is {device}")
            executable = native.compile_cell(entry, tensors)
        except NativeUnavailable as reason:
            message = f"The native engine cannot run {name}: {reason}."
            if choice == "native":
                raise NativeUnavailable(message) from reason
            print(f"{message} Using the graph engine.", file=sys.stderr, flush=True)
            return
        self.engine, self.run, self.source_path = "native", executable, executable.source_path


class _Cache(dict[Any, Compiled]):
    def __deepcopy__(self, memo: Any) -> "_Cache":
        """The copy of a Cell has other Parameters, and compiles for itself."""
        return _Cache()


def compiled_methods(cell: nn.Cell) -> list[Compiled]:
    """What `jit` has compiled for this Cell so far."""
    return list(vars(cell).get("_msrl_compiled", {}).values())


def engine_of(cell: nn.Cell) -> str | None:
    """The slower engine among the compiled methods of `cell`, or None before the first call."""
    engines = {method.engine for method in compiled_methods(cell)}
    return "graph" if "graph" in engines else next(iter(engines), None)


def jit(function: _F) -> _F:
    """Compile `function`, or a method of a Cell, when it is first called.

    The engine is the Cell's attribute `engine`, or else `$MSRL_ENGINE`, or else "auto". Tensors and NumPy
    arrays are arguments; any other value is a constant, and a new one compiles again. Called from another
    graph, the function is simply part of that graph.
    """
    signature, unowned = inspect.signature(function), _Cache()

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            if bound.kwargs:
                raise UsageError(
                    f"{function.__qualname__} is compiled, so it takes no keyword-only arguments."
                )
            arguments = bound.args
        owner = arguments[0] if arguments and isinstance(arguments[0], nn.Cell) else None
        cache = unowned if owner is None else vars(owner).setdefault("_msrl_compiled", _Cache())
        tensors: list[Tensor] = []
        nodes: list[tuple[str, Any]] = []
        _describe(arguments[owner is not None :], nodes, tensors)
        template = tuple(nodes)
        choice = resolve_engine(getattr(owner, "engine", None))
        key = (function, choice, template, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        if key not in cache:
            cache[key] = Compiled(_Entry(function, owner, template), function.__qualname__, choice, tensors)
        return cache[key].run(*tensors)

    return cast(_F, call)
