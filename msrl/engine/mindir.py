"""Reads a MindIR model into plain graphs of nodes. Nothing after this module sees protobuf."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from msrl.engine.errors import NativeUnavailable, blaming

DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    11: "float64", 12: "uint32", 13: "uint64", 17: "float64",
}  # fmt: skip
_OTHER_DTYPES = {10: "float16", 14: "complex64", 15: "complex128", 16: "bfloat16"}


class Type(NamedTuple):
    """Of a tensor."""

    dtype: np.dtype
    shape: tuple[int, ...]


class Monad:
    """The token that MindIR threads through operators to give their effects an order."""


MONAD = Monad()


@dataclass
class Node:
    """`operator` applied to `inputs`. A call has the operator "Call", and its callee as first input."""

    name: str
    operator: str
    inputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    type: Any = None  # a Type, a tuple of such, MONAD, or None
    # For messages: the Cells around it, its graph, and how many nodes of its operator come before it there.
    scope: str = ""
    graph: str = ""
    ordinal: int = 0


@dataclass
class Graph:
    name: str
    inputs: list[str]
    nodes: list[Node]
    output: str


@dataclass
class Model:
    main: Graph
    graphs: dict[str, Graph]
    constants: dict[str, Any]  # numbers, strings, tuples, NumPy arrays and MONAD
    parameters: dict[str, str]  # a value's name -> the name of its Parameter


def read(proto: Any) -> Model:
    primitives = {
        f"REF::{p.name}": (p.op_type, {a.name: _attribute(a) for a in p.attribute if "types" not in a.name})
        for p in proto.primitives
    }
    constants: dict[str, Any] = {}
    graphs = {g.name: _graph(g, primitives, constants) for g in (proto.graph, *proto.functions)}
    return Model(graphs[proto.graph.name], graphs, constants, parameters(proto))


def parameters(proto: Any) -> dict[str, str]:
    """Not by their `ref_key`: after views of two Parameters, both can have the same one."""
    return {p.name: p.name.removeprefix(f"{proto.graph.name}:") for p in proto.graph.parameter}


def _graph(proto: Any, primitives: dict[str, Any], constants: dict[str, Any]) -> Graph:
    nodes = []
    counts: Counter[str] = Counter()
    for node in proto.node:
        name, inputs = node.output[0], list(node.input)
        if node.op_type == "Constant":
            constants[name] = _attribute(node.attribute[0])
        elif node.op_type in primitives:
            operator, attributes = primitives[node.op_type]
            new = Node(name, operator, inputs, attributes, None, node.domain, proto.name, counts[operator])
            counts[operator] += 1
            with blaming(new):
                new.type = next((_type(a) for a in node.attribute if a.name == "shape"), None)
            nodes.append(new)
        else:
            nodes.append(Node(name, "Call", [node.op_type.removeprefix("REF::"), *inputs]))
    return Graph(proto.name, [value.name for value in proto.input], nodes, proto.output[0].name)


def _dtype(code: int) -> np.dtype:
    if code not in DTYPES:
        raise NativeUnavailable(f"it has no {_OTHER_DTYPES.get(code, 'such')} tensors")
    return np.dtype(DTYPES[code])


def _kind(attribute: Any) -> str:
    return str(attribute.AttributeType.Name(attribute.type))


def _type(attribute: Any) -> Any:
    kind = _kind(attribute)
    if kind in ("TUPLE", "LIST"):
        return tuple(map(_type, attribute.values))
    if kind == "TENSORS" and attribute.tensors and attribute.tensors[0].data_type not in (0, 8):
        tensor = attribute.tensors[0]
        return Type(_dtype(tensor.data_type), tuple(tensor.dims))
    return MONAD if kind.endswith("MONAD") else None


def _attribute(attribute: Any) -> Any:
    kind = _kind(attribute)
    if kind in ("TUPLE", "LIST", "UNDEFINED"):
        return tuple(map(_attribute, attribute.values))
    if kind == "TENSORS":
        tensor = attribute.tensors[0]
        if not tensor.raw_data and 0 not in tensor.dims:  # it names a dtype, which declared types repeat
            return None
        return np.frombuffer(tensor.raw_data, _dtype(tensor.data_type)).reshape(tuple(tensor.dims))
    if kind.endswith("MONAD"):
        return MONAD
    if kind == "STRING":
        return (attribute.strings or [attribute.s])[0].decode()
    if kind == "FLOAT":
        return (attribute.floats or [attribute.f])[0]
    if kind == "DOUBLE":
        return (attribute.doubles or [attribute.d])[0]
    if kind == "BOOL" or "INT" in kind:
        value = (attribute.ints or [attribute.i])[0]
        return bool(value) if kind == "BOOL" else value
    return None
