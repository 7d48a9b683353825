"""C for the IR's types, literals and scalar functions."""

import math

import numpy as np

from msrl.engine.errors import NativeUnavailable
from msrl.engine.ir import Literal

# {0}, {1} and {2} are plain names or literals, so a template may repeat them.
_ANY = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
    "cast": "{0}",
}
_INTEGER = _ANY | {
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "(uint64_t){0} << ({1} & 63)",
    "shift_right": "{0} >> ({1} & (sizeof({0}) * 8 - 1))",
    "div": "int_div({0}, {1})",
    "floor_div": "int_floor_div({0}, {1})",
    "floor_mod": "int_floor_mod({0}, {1})",
    "pow": "int_pow({0}, {1})",
    "sort_key": "sort_key({0})",
}
_BOOL = _INTEGER | {"add": "{0} | {1}", "cast": "{0} != 0"}
_FLOAT = _ANY | {
    "div": "{0} / {1}",
    "max": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",  # a NaN on either side comes through
    "min": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
_FROM_LIBM = ["sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "atan", "atanh", "erf"]


def _libm(suffix: str) -> dict[str, str]:
    table = {name: f"{name}{suffix}({{0}})" for name in [*_FROM_LIBM, "floor", "ceil", "rint"]}
    table |= {name: f"{name}{suffix}({{0}}, {{1}})" for name in ("pow", "atan2")}
    return table | {
        "abs": f"fabs{suffix}({{0}})",
        "floor_div": "float_floor_div({0}, {1})",
        "floor_mod": "float_floor_mod({0}, {1})",
    }


_VECTOR_MATH = {name: f"vector_{name}({{0}})" for name in ("exp", "log", "log1p", "tanh", "sin", "cos")}
_TABLES = {"float32": _FLOAT | _libm("f") | _VECTOR_MATH, "float64": _FLOAT | _libm(""), "bool": _BOOL}


def call(function: str, arguments: list[str], dtype: np.dtype) -> str:
    """`function` of `arguments`, for a result of `dtype`."""
    template = _TABLES.get(dtype.name, _INTEGER).get(function)
    if template is None:
        raise NativeUnavailable(f"it has no {function} for {dtype}")
    return template.format(*arguments)


def memory_type(dtype: np.dtype) -> str:
    return {"float32": "float", "float64": "double", "bool": "uint8_t"}.get(dtype.name, f"{dtype.name}_t")


def value_type(dtype: np.dtype) -> str:
    return "int32_t" if dtype.kind == "b" else memory_type(dtype)


def literal(number: Literal) -> str:
    value, dtype = number.value, number.dtype
    if dtype.kind != "f":
        text = f"({value_type(dtype)}){int(value) % 2**64:#x}u" if abs(value) >= 2**31 else str(int(value))
        text = f"({value_type(dtype)}){text}" if dtype.name in ("int64", "uint64", "uint32") else text
    elif math.isfinite(value):
        text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
    else:
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"({text})" if text.startswith("-") else text
