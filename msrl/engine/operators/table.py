"""The table from MindSpore's operators to the rules that lower them, and the values that rules work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from msrl.engine.array import Array, Builder
from msrl.engine.errors import NativeUnavailable
from msrl.engine.ir import Buffer, Port, Role, Shape
from msrl.engine.mindir import MONAD, Node, Type


@dataclass(frozen=True, eq=False)
class Reference:
    """A Parameter itself, as opposed to its value at some moment."""

    memory: Array

    @property
    def buffer(self) -> Buffer:
        assert self.memory.view.buffer is not None
        return self.memory.view.buffer

    def read(self) -> Array:
        """Its value now. A pass removes the copy unless the Parameter changes while the value is needed."""
        builder = self.memory.builder
        return builder.once(_snapshot, self.memory, builder.writes.count(self.buffer))


def _snapshot(memory: Array, writes_so_far: int) -> Array:
    """Reads with no write between them give one value, so what is made of it is made once."""
    return memory.copy(range(memory.ndim))


def to_port(value: Array | Reference, copy: bool = True) -> Port:
    """`value` in memory that Python can see."""
    array = value.memory if isinstance(value, Reference) else value
    buffer = Buffer(array.dtype, array.size, Role.SHARED) if copy else array.view.buffer
    assert buffer is not None
    if copy:
        array.builder.store(array.builder.over(buffer, array.shape), array)
    return Port(buffer, array.shape)


@dataclass(frozen=True)
class Operation:
    """The first argument of a rule: the node that it lowers."""

    builder: Builder
    node: Node
    has_effect: bool

    @property
    def name(self) -> str:
        return self.node.operator

    @property
    def result(self) -> Type:
        """The declared type of the result, or of the first of several."""
        return self.node.type if isinstance(self.node.type, Type) else self.node.type[0]

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> np.dtype:
        return self.result.dtype

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attributes[attribute]

    def static(self, value: Any) -> Any:
        """A number or a tuple that must be known while compiling, however the graph spells it."""
        if isinstance(value, tuple):
            return tuple(map(self.static, value))
        if not isinstance(value, Array):
            return value
        known = value.known()
        if known is None:
            raise self.unsupported("an argument that is known only at run time")
        return tuple(known.tolist()) if known.ndim else known.item()

    def unsupported(self, what: str) -> NativeUnavailable:
        return NativeUnavailable(f"it has no {self.name} with {what}")


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    references: int  # this many leading inputs stay References; in the others, Parameters are read


_RANDOM = "StandardNormal UniformReal UniformInt Multinomial RandomShuffle RandomCategorical Bernoulli"
_ADVICE = dict.fromkeys(_RANDOM.split(), ". Draw from a RandomStream")
_ADVICE["Dropout"] = ". Multiply by a mask that a RandomStream draws"
RULES: dict[str, Rule] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def rule(*names: str, references: int = 0) -> Callable[[_F], _F]:
    """Registers `function(operation, *inputs)` for the operators `names`."""

    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names, Rule(function, references)))
        return function

    return register


def rules(table: dict[str, Callable[..., Any]]) -> None:
    """Registers a table of rules; a key lists operators with spaces between them."""
    for names, function in table.items():
        rule(*names.split())(function)


def lower_operator(builder: Builder, node: Node, inputs: list[Any]) -> Any:
    if node.operator not in RULES:
        raise NativeUnavailable(f"it has no operator {node.operator}{_ADVICE.get(node.operator, '')}")
    found = RULES[node.operator]
    operation = Operation(builder, node, any(value is MONAD for value in inputs))
    if isinstance(node.type, Type) and min(node.type.shape, default=0) < 0:
        raise operation.unsupported("a dynamic shape")
    values = [v if k < found.references else _data(v) for k, v in enumerate(inputs) if v is not MONAD]
    return _as_declared(operation, found.lower(operation, *values), node.type)


def _data(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_data, value))
    return value.read() if isinstance(value, Reference) else value


def _as_declared(operation: Operation, value: Any, declared: Any) -> Any:
    """A rule may leave out or keep axes of extent 1, and need not cast: MindSpore's inference decides."""
    if isinstance(value, tuple):
        return tuple(_as_declared(operation, *pair) for pair in zip(value, declared, strict=False))
    if not isinstance(value, Array) or declared is None:
        return value
    if value.size != np.prod(declared.shape):
        raise operation.unsupported(f"a result of shape {declared.shape}")
    return (value if value.shape == declared.shape else value.reshape(declared.shape)).astype(declared.dtype)
