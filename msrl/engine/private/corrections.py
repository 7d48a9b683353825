"""Makes a graph mean what its code means in eager Python, above all where it uses Parameters.

MindSpore compiles indexing and a tensor's methods by calling Python functions of its own. While one of our
graphs compiles, it finds corrected ones in their place, and our parser in the place of its own.
"""

import ast
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from mindspore import Parameter, Tensor, nn, ops
from mindspore.graph import _parse
from mindspore.graph._parse import parser
from mindspore.ops import _grad_experimental, tensor_method
from mindspore.ops.composite.multitype_ops import _compile_utils

from msrl.engine.errors import AmbiguousParameter
from msrl.engine.private import indexing, omissions, rewrites
from msrl.engine.private.effects import without_stray_marks
from msrl.engine.private.optimizer import without_merged_reads

_SOURCES: dict[tuple[str, CodeType], Any] = {}


@dataclass
class Parsed:
    """What the parser met in one graph."""

    cells: list[nn.Cell] = field(default_factory=list)  # whose methods are part of it
    asks_for_mode: bool = False  # whether any code reads a Cell's `training`
    functions: dict[FunctionType, ast.AST] = field(default_factory=dict)
    effects: list[tuple[Callable[..., Any], tuple[Any, ...]]] = field(default_factory=list)  # calls, in order
    generation: int = 0  # see `for_bprop`


class _Parser(parser.Parser):
    parsed: ClassVar[Parsed]
    lines: list[str]
    line_offset: int
    col_offset: int

    def __init__(self, function: Any, *others: Any) -> None:
        super().__init__(function, *others)
        self.owner = getattr(function, "__self__", None)
        rewrites.refusals.extend(omissions.dropped_decorators(getattr(function, "__func__", function)))

    def parse(self) -> Any:
        code = self.filename, self.fn.__code__  # equal code may come from two files
        if code not in _SOURCES:  # MindSpore would read and tokenise a function anew for each call of it
            _SOURCES[code] = super().parse(), (self.lines, self.line_offset, self.col_offset)
        (tokens, tree), (self.lines, self.line_offset, self.col_offset) = _SOURCES[code]
        self.parsed.functions[self.fn] = tree
        self.parsed.generation += hasattr(self.fn, "is_for_bprop")
        if isinstance(self.owner, nn.Cell):
            self.parsed.cells.append(self.owner)
        self.parsed.asks_for_mode |= any("training" in line for line in self.lines)
        try:
            return tokens, rewrites.rewritten(self.fn, self.owner, tree)
        except AmbiguousParameter as refusal:
            rewrites.refusals.append(refusal)
            return tokens, tree


def _noting_python(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_bprop_fn(operator: Any, *others: Any) -> Any:
        if getattr(operator, "name", operator) == "PyExecute":
            rewrites.refusals.extend(omissions.lost_gradients(_Parser.parsed.functions))
        return original(operator, *others)

    return get_bprop_fn


def _evaluating(original: Callable[..., Any]) -> Callable[..., Any]:
    """What Python gives the compiler becomes a constant, a Parameter too."""

    def eval_script(*arguments: Any) -> Any:
        result = original(*arguments)
        items = list(result.values()) if isinstance(result, dict) else result
        for item in items if isinstance(items, list | tuple) else [items]:
            if isinstance(item, Parameter):
                problem = f"The graph would take the Parameter {item.name} for a constant, in a plain object."
                rewrites.refusals.append(AmbiguousParameter(f"{problem} Make it an attribute of a Cell."))
        return result

    return eval_script


def note_effect(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Record a call that the compiler makes, if the graph is one of ours."""
    if hasattr(_Parser, "parsed"):
        _Parser.parsed.effects.append((function, arguments))


def for_bprop(function: Any) -> Callable[..., Any]:
    """A copy of a function of the forward pass, for a `bprop` to call. What it calls is parsed anew.

    MindSpore keeps each function's parsed graph, and empties some branches once the forward pass is compiled.
    A `bprop` is compiled later, and would fail on those with "The func graph is empty".
    """
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    vars(twin)["is_for_bprop"] = True
    return twin


def _by_generation(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_object_key(thing: Any) -> tuple[str, str]:
        identity, key = original(thing)
        generation = _Parser.parsed.generation
        return f"{identity}#{generation}" if generation and isinstance(thing, FunctionType) else identity, key

    return get_object_key


class _PublicNames:
    """A module's, as a table. The parser reads only `vars`, which lacks the names that load on first use."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __contains__(self, name: str) -> bool:
        return name in self.module.__all__

    def __getitem__(self, name: str) -> Any:
        return getattr(self.module, name)


def _with_public_names(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `msrl.COLLECT` and the like. The program cache could not follow such a name of another package."""

    def get_module_namespace(module: Any) -> Any:
        namespace = original(module)
        if (
            namespace is not None
            and module.__name__.partition(".")[0] == "msrl"
            and "__all__" in vars(module)
        ):
            namespace.dicts += (_PublicNames(module),)
        return namespace

    return get_module_namespace


def _transposing(original: Callable[..., Any]) -> Callable[..., Any]:
    """In eager mode `x.transpose(0, 1)` swaps two axes. A graph takes them for the new order of all."""

    def transpose(x: Tensor, *axes: Any) -> Any:
        return ops.swapaxes(x, axes[0], axes[1]) if len(axes) == 2 else original(x, *axes)

    return transpose


def _replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield parser, "Parser", _Parser
    yield _parse, "get_object_key", _by_generation(_parse.get_object_key)
    yield _parse, "get_module_namespace", _with_public_names(_parse.get_module_namespace)
    yield _parse, "eval_script", _evaluating(_parse.eval_script)
    yield _grad_experimental, "get_bprop_fn", _noting_python(_grad_experimental.get_bprop_fn)
    yield (
        tensor_method,
        "deprecated_tensor_transpose",
        _transposing(tensor_method.deprecated_tensor_transpose),
    )
    for name, function in vars(_compile_utils).items():
        if name in ("tensor_index_by_slice", "tensor_index_by_tuple"):
            yield _compile_utils, name, indexing.reading(function)
        elif name.startswith("tensor_setitem_by_"):
            yield (
                _compile_utils,
                name,
                (indexing.filling if "ellipsis" in name else indexing.writing)(function),
            )


_REPLACEMENTS = list(_replacements())


@contextlib.contextmanager
def corrected() -> Iterator[Parsed]:
    """Other graphs, such as those of an ONNX export, find MindSpore as it was."""
    originals = [(module, name, getattr(module, name)) for module, name, _ in _REPLACEMENTS]
    for replacement in _REPLACEMENTS:
        setattr(*replacement)
    parsed = _Parser.parsed = Parsed()
    rewrites.refusals.clear()
    try:
        with without_merged_reads(), without_stray_marks():
            yield parsed
    finally:
        del _Parser.parsed
        while rewrites.lent_globals:
            namespace, name = rewrites.lent_globals.pop()
            del namespace[name]
        for original in originals:
            setattr(*original)
        if rewrites.refusals:  # which also explains any error that MindSpore went on to
            raise rewrites.refusals[0] from None
