"""Reads from a function's bytecode what each of its lines names."""

import dis
import functools
import itertools
import types
from collections import defaultdict
from typing import Any, NamedTuple

ANY, ORDER = (
    object(),
    object(),
)  # among the reads of a line: any part of something, and the order of its parts
_LOOKUPS = {"get", "pop", "setdefault", "len", "bool", "set", "sorted", "hasattr", "getattr", "CONTAINS_OP"}
_WALKS = {"keys", "values", "items", "list", "tuple", "dict", "iter", "map", "filter", "zip", "enumerate"}
_WALKS |= {"reversed", "sum", "GET_ITER", "DICT_MERGE", "LIST_EXTEND"}


class Line(NamedTuple):
    variables: set[str]
    globals: set[str]
    attributes: set[str]
    reads: set[Any]  # attributes, constant keys, ANY and ORDER


def _words(constant: Any) -> list[str]:
    """Text may name attributes, as in `attrgetter("a.b")`."""
    return list(filter(str.isidentifier, constant.split("."))) if isinstance(constant, str) else []


@functools.cache
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    """Under None are the attributes of all lines."""
    lines: dict[int | None, Line] = defaultdict(lambda: Line(set(), set(), set(), set()))
    line = start = code.co_firstlineno
    instructions = list(dis.get_instructions(code))
    for last, each in itertools.pairwise(instructions[:1] + instructions):
        line, name = each.starts_line or line, each.opname
        if "ATTR" in name or "METHOD" in name:  # a chain of them may go on in the next line
            for key in (start, line, None):
                lines[key].attributes.add(each.argval)
            lines[start].reads.update([each.argval] * name.startswith("LOAD"))
        elif name.endswith(("_FAST", "_FAST_CHECK", "_DEREF", "_GLOBAL")):
            start = line
            (lines[line].globals if "GLOBAL" in name else lines[line].variables).add(each.argval)
            lines[line].variables.update(code.co_varnames[:1] * (each.argval == "super"))
        elif name == "LOAD_CONST":
            lines[start].attributes.update(_words(each.argval))
        elif name == "IMPORT_FROM":
            lines[line].attributes.add(each.argval)
        elif name == "IMPORT_NAME":
            lines[line].globals.add(f"import {each.argval}")
        if name == "BINARY_SUBSCR":
            lines[start].reads.add(last.argval if last.opname == "LOAD_CONST" else ANY)
        word = each.argrepr.split(" ")[-1] if name.startswith("LOAD") else name
        lines[line].reads.update([ANY, ORDER] if word in _WALKS else [ANY] * (word in _LOOKUPS))
    for each_line in lines.values():
        if "globals" in each_line.globals:
            each_line.globals.update(each_line.attributes)
    return lines
