"""Gives a Number the arithmetic of Python's numbers: with other numbers it stays one."""

from typing import Any

import mindspore as ms
from mindspore import Tensor

from msrl.engine.recording import flow, operators
from msrl.engine.recording.joins import Number
from msrl.engine.recording.recorder import current

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")


def _is_flag(x: Any) -> bool:
    return isinstance(x, bool) or (isinstance(x, Number) and x.dtype == ms.bool_)


def _method(name: str) -> Any:
    is_logical = name in ("and", "or", "rand", "ror")

    def combine(*operands: Any) -> Any:
        recorder = current.get()
        assert recorder is not None
        are_numbers = all(isinstance(x, int | float | Number) for x in operands)
        flags_become = ms.bool_ if is_logical else ms.int64
        given = [recorder.converted(x, flags_become) if are_numbers and _is_flag(x) else x for x in operands]
        given = list(operators.weakened(recorder, given))
        exponent = given[0 if name == "rpow" else -1]
        if "pow" in name and are_numbers and not (isinstance(exponent, int) and exponent >= 0):
            given[0] = recorder.converted(given[0], ms.float32)  # a negative exponent gives a fraction
        if is_logical and all(getattr(x, "dtype", None) == ms.bool_ for x in given):
            result = recorder.apply("LogicalAnd" if "and" in name else "LogicalOr", *given)
        else:
            result = getattr(Tensor, f"__{name.removeprefix('r') if is_logical else name}__")(*given)
        return flow.as_number(recorder, result) if are_numbers and isinstance(result, Tensor) else result

    return combine


_BINARY = [f"{side}{name}" for name in (*ARITHMETIC, "pow", "and", "or") for side in ("", "r")]
_METHODS = {
    name: _method(name) for name in (*_BINARY, "xor", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
}
for _name, _function in (_METHODS | {"invert": lambda x: -x - 1, "hash": lambda x: hash(float(x))}).items():
    setattr(Number, f"__{_name}__", _function)
