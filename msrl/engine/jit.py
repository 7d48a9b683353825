"""`@jit`: compiles a function or a Cell's method, for the native engine or for MindSpore's runtime."""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.engine import native, ports, private
from msrl.engine.choice import card_in, resolve_engine
from msrl.engine.cuda import executable as on_card
from msrl.engine.errors import NativeUnavailable
from msrl.engine.memory import Binding, GraphBinding
from msrl.engine.private import guards
from msrl.engine.structure import Structure
from msrl.errors import UsageError

_MOST_VARIANTS = 8  # of one method for one kind of arguments, such as its training and evaluation modes
_F = TypeVar("_F", bound=Callable[..., Any])

# For `check`: whether methods run as plain Python, and who is told before a compiled one runs.
running_eagerly: ContextVar[bool] = ContextVar("running_eagerly", default=False)
watcher: ContextVar["Callable[[Compiled, list[Tensor]], None] | None"] = ContextVar("watcher", default=None)


Template = tuple[tuple[str, Any], ...]


class _Arguments:
    """A call's arguments, taken apart. `nodes` lists their structure, with the outermost tuple last.

    Nodes name their children by place, since MindSpore refuses constants that nest deeply.
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.nodes: list[tuple[str, Any]] = []
        self.tensors: list[Tensor] = []
        self.parameters: list[Parameter] = []  # these are not values: the graph may write them
        self._describe(arguments)

    def _describe(self, value: Any) -> int:
        node: tuple[str, Any]
        if isinstance(value, tuple | list):
            node = "tuple", tuple([self._describe(item) for item in value])
        elif isinstance(value, dict):
            node = "dict", tuple([(key, self._describe(item)) for key, item in value.items()])
        elif isinstance(value, Parameter):
            node = "parameter", len(self.parameters)
            self.parameters.append(value)
        elif isinstance(value, Tensor | np.ndarray):
            node = "tensor", len(self.tensors)
            self.tensors.append(value if isinstance(value, Tensor) else Tensor(value))
        else:  # 1 == 1.0 == True, and 0.0 == -0.0
            node = f"constant {type(value).__name__} {value if isinstance(value, float) else ''}", value
        self.nodes.append(node)
        return len(self.nodes) - 1

    def key(self) -> tuple[Any, ...]:
        return tuple(self.nodes), *map(id, self.parameters), *[(x.shape, x.dtype) for x in self.tensors]


_NO_ARGUMENTS = _Arguments(())


def _rebuilt(template: Template, tensors: tuple[Tensor, ...], parameters: tuple[Any, ...], place: int) -> Any:
    """Puts `_Arguments` together again, while the graph compiles."""
    kind, content = template[place]
    if kind == "tuple":
        return tuple(map(ops.partial(_rebuilt, template, tensors, parameters), content)) if content else ()
    if kind == "dict":
        return {item[0]: _rebuilt(template, tensors, parameters, item[1]) for item in content}
    if kind == "parameter":
        return parameters[content]
    return tensors[content] if kind == "tensor" else content


@ops.constexpr
def _is_a(kind: Any, *names: str) -> bool:
    """`isinstance` has no answer while compiling for a number that a loop turns into a tensor."""
    return type(kind).__name__ in names


def _without_dicts(value: Any) -> Any:
    """A result with each dict as (DICT, keys, *values). Exporting would leave no trace of a dict."""
    if _is_a(ops.typeof(value), "Dict"):
        return (ports.DICT, tuple(value.keys())) + _without_dicts(tuple(value.values()))
    if _is_a(ops.typeof(value), "Tuple", "List") and len(value) > 0:
        return tuple(map(_without_dicts, value))
    return value


class _Entry(nn.Cell):
    """A function as a Cell that takes only tensors, which is what MindSpore can export."""

    def __init__(self, function: Callable[..., Any], owner: nn.Cell | None, arguments: _Arguments) -> None:
        super().__init__(auto_prefix=False)
        self.owner = owner
        # MindSpore binds only a parameter that is called `self`.
        self.passes_owner = owner is not None and "self" not in inspect.signature(function).parameters
        self.function = function if owner is None or self.passes_owner else types.MethodType(function, owner)
        self.template = tuple(arguments.nodes)
        self.is_exported = True
        object.__setattr__(self, "given", tuple(arguments.parameters))  # an assignment would rename them
        cells = [value for _, value in self.template if isinstance(value, nn.Cell)]
        parameters = dict(self.parameters_and_names())
        for k, root in enumerate(cells):
            parameters |= dict(root.parameters_and_names(f"cell{k}"))
        parameters |= {f"argument{k}": parameter for k, parameter in enumerate(self.given)}
        paths = {
            id(parameter): (path, parameter) for path, parameter in reversed(parameters.items())
        }.values()
        if len({parameter.name for _, parameter in paths}) < len(paths):
            for path, parameter in paths:  # a graph tells Parameters apart by name
                parameter.name = path

    def construct(self, *tensors: Tensor) -> Any:
        arguments = _rebuilt(self.template, tensors, self.given, -1)
        result = self.function(self.owner, *arguments) if self.passes_owner else self.function(*arguments)
        return _without_dicts(result) if self.is_exported else result


class _InGraph(ops.constexpr(lambda: True, get_instance=False, name="InGraph")):  # type: ignore[misc]
    """A constant in a graph, where the compiler evaluates it. Python calls it instead."""

    def __call__(self) -> bool:
        return False


#: Whether the caller is being compiled. The branch that it rules out may hold what no graph can.
in_graph = _InGraph()


def _device() -> str:
    return str(ms.get_context("device_target"))


def takes_graph_engine(engine: str | None) -> bool:
    """Whether this choice of engine means MindSpore's runtime, whatever the graph."""
    choice = resolve_engine(engine)
    return choice == "graph" or (choice == "auto" and _device() != "CPU")


def _precision_of(owner: nn.Cell | None) -> str:
    return str(vars(owner).get("matmul_precision", "float32")) if owner is not None else "float32"


class Compiled:
    """One function, compiled for one choice of engine, one kind of arguments and one state of its Cells."""

    def __init__(self, entry: _Entry, name: str, choice: str, tensors: list[Tensor]) -> None:
        self.entry, self.name = entry, name
        self._wants_bfloat16 = _precision_of(entry.owner) == "bfloat16"
        self.source_path: Path | None = None
        self.operators: set[str] = set()  # known on the native engine
        self.card = card_in(choice)
        executable = self._on_native_engine(choice, tensors)
        self.run: Callable[..., Any]
        if executable is None:
            if self._wants_bfloat16:
                warnings.warn("bfloat16 needs the native engine, so products are in float32.", stacklevel=1)
            entry.is_exported = False
            graph = private.GraphExecutable(entry, tensors)
            self.engine, self.run, parsed = "graph", graph, graph.parsed
        else:
            self.engine, self.run, parsed = "native", executable, executable.parsed
        self._structure = Structure([entry, *parsed.cells], parsed.asks_for_mode)
        self.binding: Binding
        if executable is None:
            self.binding = (GraphBinding if _device() == "CPU" else Binding)(
                [*self._structure.parameters, *entry.given]
            )
        else:
            self.binding, self.source_path = executable.binding, executable.source_path
            self.operators = executable.operators

    def refresh(self) -> bool:
        """Gets ready for a call. False if the Cells or their Parameters have changed too much for that."""
        if self.card is None:
            guards.report_use(self.binding.parameters)
        return self._structure.is_unchanged() and self.binding.refresh()

    def release(self) -> None:
        """Lets go of the code, its working memory and the Parameters' memory. It cannot run again."""
        if isinstance(self.run, private.GraphExecutable):
            self.run.release()
        del self.run, self.binding

    def _on_native_engine(
        self, choice: str, tensors: list[Tensor]
    ) -> native.Executable | on_card.Executable | None:
        if takes_graph_engine(choice):
            return None
        device = _device()
        try:
            if device != "CPU":
                raise NativeUnavailable(f"it needs MindSpore on the CPU, and MindSpore's device is {device}")
            if self.card is not None:
                return on_card.compile_cell(
                    self.entry, tensors, self.entry.function, self._wants_bfloat16, self.card
                )
            bfloat16 = self._wants_bfloat16 and native.has_bfloat16()
            if self._wants_bfloat16 and not bfloat16:
                warnings.warn(
                    "bfloat16 needs a CPU with AVX-512 BF16, and gcc 10 or clang 9. Products are in float32.",
                    stacklevel=1,
                )
            return native.compile_cell(self.entry, tensors, self.entry.function, bfloat16)
        except NativeUnavailable as reason:
            message = f"The native engine cannot run {self.name}: {reason}."
            if choice != "auto":
                raise NativeUnavailable(message) from reason
            print(f"{message} Using the graph engine.", file=sys.stderr, flush=True)
            return None


class _Cache(dict[Any, tuple[Compiled, ...]]):
    def __deepcopy__(self, memo: Any) -> "_Cache":
        """The copy of a Cell has other Parameters, and compiles for itself."""
        return _Cache()

    def find(self, key: Any) -> Compiled | None:
        for compiled in self.get(key, ()):
            if compiled.refresh():
                return compiled
        return None


def compiled_methods(cell: nn.Cell) -> list[Compiled]:
    """What `jit` has compiled for this Cell so far."""
    return [method for variants in vars(cell).get("_msrl_compiled", {}).values() for method in variants]


def _engines(cell: nn.Cell) -> set[str]:
    return {method.engine for method in compiled_methods(cell)} or vars(cell).get("_msrl_engines", set())


def engine_of(cell: nn.Cell, *others: nn.Cell) -> str | None:
    """The slower engine among the compiled methods of these Cells, or None before the first call."""
    engines = {engine for each in (cell, *others) for engine in _engines(each)}
    return "graph" if "graph" in engines else next(iter(engines), None)


def forget_compiled(cell: nn.Cell) -> None:
    """Drop the code and the working memory of `cell` and its children. The next call compiles again."""
    for _, each in cell.cells_and_names():
        vars(each)["_msrl_engines"] = _engines(each)
        for method in compiled_methods(each):
            method.release()
        vars(each).pop("_msrl_compiled", None)


def as_tensors(value: Any, convert: Callable[[Any], Tensor]) -> Any:
    """Nested arguments, with `convert` applied to each array and each tensor that is no Parameter."""
    if isinstance(value, tuple | list):
        return tuple(as_tensors(item, convert) for item in value)
    if isinstance(value, dict):
        return {key: as_tensors(item, convert) for key, item in value.items()}
    is_data = isinstance(value, Tensor | np.ndarray) and not isinstance(value, Parameter)
    return convert(value) if is_data else value


def jit(function: _F) -> _F:
    """Compile `function`, or a method of a Cell, when it is first called.

    The engine is the Cell's attribute `engine`, or else `$MSRL_ENGINE`, or else "auto". Tensors and NumPy
    arrays are arguments; any other value is a constant, and a new one compiles again. Called from another
    graph, the function is simply part of that graph. Under an eager `mindspore.grad`, it runs eagerly.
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
        if running_eagerly.get() or private.is_recording():  # MindSpore cannot see into a compiled call
            return function(*as_tensors(arguments, lambda x: x if isinstance(x, Tensor) else Tensor(x)))
        owner = arguments[0] if arguments and isinstance(arguments[0], nn.Cell) else None
        cache = unowned if owner is None else vars(owner).get("_msrl_compiled")
        if cache is None:
            cache = vars(owner).setdefault("_msrl_compiled", _Cache())
        rest = arguments[owner is not None :]
        given = _Arguments(rest) if rest else _NO_ARGUMENTS
        choice = resolve_engine(getattr(owner, "engine", None))
        key = function, choice, _precision_of(owner), given.key() if rest else None
        if (compiled := cache.find(key)) is None:
            with private.taking_turns():
                if (compiled := cache.find(key)) is None:  # or another thread has just compiled it
                    guards.report_use()  # the compiler, and the key of its cache, see Parameters as they are
                    entry = _Entry(function, owner, given)
                    compiled = Compiled(entry, function.__qualname__, choice, given.tensors)
                    compiled.refresh()
                    cache[key] = (compiled, *cache.get(key, ()))[:_MOST_VARIANTS]
        if watch := watcher.get():
            watch(compiled, given.tensors)
        return compiled.run(*given.tensors)

    return cast(_F, call)
