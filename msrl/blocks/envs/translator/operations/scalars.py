"""Arithmetic on single numbers. A result has the type that Python or NumPy gives for samples of its operands.

Where they would raise, warn, wrap around or need more than 64 bits, the step is left to Python.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.code import number_text
from msrl.blocks.envs.translator.errors import Raises, Refusal
from msrl.blocks.envs.translator.rules import primitive, pure
from msrl.blocks.envs.translator.translation import Translation, opaque
from msrl.blocks.envs.translator.types import BOOLS, FLOATS, LARGEST, NUMBERS, Constant, Handle, Number
from msrl.blocks.envs.translator.values import Value, literal

ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXACT = 2**53  # every integer up to this is a float
_OF_ONE = "sqrt exp expm1 log log1p log2 log10 erf erfc fabs"
_OF_ONE += " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_OF_TWO = "atan2 pow fmod copysign hypot"


def is_number(atom: Any) -> bool:
    if isinstance(atom, Constant):
        return atom.pytype in NUMBERS or isinstance(atom.value, int | float)
    return isinstance(atom, Number)


def are_numbers(*atoms: Any) -> bool:
    return bool(atoms) and all(map(is_number, atoms))


def plain(value: Value) -> Value:
    """A member of an IntEnum as its number."""
    if not is_number(value.atom):
        raise opaque(value.atom) if isinstance(value.atom, Handle) else Raises
    if value.pytype in NUMBERS:
        return value
    return literal(int(value.constant) if isinstance(value.constant, int) else float(value.constant))


def bounds(pytype: type) -> tuple[int, int]:
    if pytype in BOOLS:
        return 0, 1
    limits: Any = np.iinfo(pytype)
    return max(int(limits.min), -LARGEST), min(int(limits.max), LARGEST)


def _narrowed(word: str, pytype: type) -> str:
    low, high = bounds(pytype)
    return word if low == -LARGEST else f"within({word}, {low}, {high})"


def as_word(t: Translation, value: Value, pytype: type) -> str:
    """The word of `pytype(value)`."""
    value, kind = plain(value), Number(pytype).kinds
    source = value.pytype
    if value.is_constant:
        x = value.constant
        if kind == "i" and pytype not in BOOLS and not bounds(pytype)[0] <= x <= bounds(pytype)[1]:
            raise Refusal(f"{x} does not fit in {'64 bits' if pytype is int else pytype.__name__}")
        return number_text(pytype(x), kind)
    word = value.word
    if pytype in BOOLS:
        return word if source in BOOLS else t.let(f"{word} != 0")
    if pytype in FLOATS:
        word = word if source in FLOATS else t.let(f"real({word})", "f")
        return t.let(f"single({word})", "f") if pytype is np.float32 and source is not pytype else word
    if source in FLOATS:
        return t.let(_narrowed(f"whole({word})", pytype))
    if source in BOOLS:
        return t.let(f"{word} + 0")
    is_inside = bounds(pytype)[0] <= bounds(source)[0] and bounds(source)[1] <= bounds(pytype)[1]
    return word if is_inside else t.let(_narrowed(word, pytype))


def cast(pytype: type, t: Translation, value: Value) -> Value:
    return Value.of(Number(pytype), as_word(t, value, pytype))


def as_index(t: Translation, value: Value) -> str:
    def one(each: Value) -> Value:
        each = (
            t.apply(operator.getitem, each, ()) if each.pytype is np.ndarray and not each.atom.ndim else each
        )
        if each.pytype in FLOATS or each.pytype is np.bool_:
            raise Raises
        return cast(int, t, each)

    return t.cases([value], one).word


def _result_type(function: Any, *values: Value) -> Any:
    # A constant exponent decides between an integer and a float.
    signs = [
        -1 if k and function is operator.pow and x.is_constant and x.constant < 0 else 1
        for k, x in enumerate(values)
    ]
    try:
        result = type(function(*(x.pytype(sign) for x, sign in zip(values, signs, strict=True))))
    except (TypeError, ValueError):
        raise Raises from None
    if result not in NUMBERS:
        raise Refusal(f"the result here is a {result.__name__}", "Convert its operands with float().")
    return result


def libm(t: Translation, name: str, *words: str, letter: str = "f") -> str:
    """Under a name of our own, so that the compiler puts nothing that rounds otherwise in its place."""
    return f"{t.external(f'c_{name}', f'{letter}:' + letter * len(words), 'libm', name)}({', '.join(words)})"


def _arithmetic(name: str, t: Translation, a: Value, b: Value) -> Value:
    a, b, symbol = plain(a), plain(b), ARITHMETIC[name]
    result = _result_type(getattr(operator, name), a, b)
    if name == "pow" and result in (np.float32, np.float64) and result not in (a.pytype, b.pytype):
        return t.apply(np.power, a, b)  # as NumPy does for mixed types, and it may round otherwise
    x, y = (as_word(t, value, result) for value in (a, b))
    if result in FLOATS:
        is_single = result is np.float32
        text = f"{x} {symbol} {y}"
        if name == "pow":
            singles = f"np.float32({x})", f"np.float32({y})"
            text = f"finite({libm(t, 'powf', *singles, letter='s') if is_single else libm(t, 'pow', x, y)})"
        return t.number(result, f"single({text})" if is_single else text)
    if result in BOOLS:
        return t.number(result, f"{x} { {'+': '|', '*': '&'}.get(symbol, symbol) } {y}")
    if name == "pow":
        if not b.is_constant:
            t.hand_over("an integer has a negative power", "Write its base as a float.", unless=f"{y} >= 0")
        return t.number(result, _narrowed(f"power({x}, {y})", result))
    forms = {"lshift": f"mul({x}, 1 << within({y}, 0, 62))", "rshift": f"{x} >> within({y}, 0, 63)"}
    text = f"{name}({x}, {y})" if symbol in "+-*" else forms.get(name, f"{x} {symbol} {y}")
    return t.number(result, _narrowed(text, result))


def _comparison(name: str, t: Translation, a: Value, b: Value) -> Value:
    a, b = plain(a), plain(b)
    common = float if {a.pytype, b.pytype} & FLOATS else int
    result = _result_type(getattr(operator, name), a, b)
    if common is int and any(x.is_constant and abs(int(x.constant)) > LARGEST for x in (a, b)):
        return literal(result(getattr(operator, name)(*(x.constant if x.is_constant else 0 for x in (a, b)))))
    for value in (a, b):
        if common is float and value.pytype is int and not value.is_constant:
            t.line(f"within({value.word}, {-_EXACT}, {_EXACT})")  # Python compares them without rounding
    x, y = (as_word(t, value, common) for value in (a, b))
    return t.number(result, f"{x} {COMPARISONS[name]} {y}")


def _unary(function: Any, form: str, t: Translation, a: Value) -> Value:
    result = _result_type(function, a := plain(a))
    x = as_word(t, a, result)
    if result in BOOLS:
        return t.number(result, f"{x} == 0" if function is operator.invert else x)
    return t.number(result, form.format(x) if result in FLOATS else _narrowed(form.format(x), result))


def _mathematics(name: str, t: Translation, *values: Value) -> Value:
    values = tuple(t.apply(float, value) for value in values)
    return t.number(float, f"finite({libm(t, name, *(as_word(t, value, float) for value in values))})")


def _rounded(name: str, t: Translation, x: Value) -> Value:
    x = t.apply(float, x) if x.pytype is np.ndarray else plain(x)
    return (
        t.number(int, f"whole({libm(t, name, as_word(t, x, float))})")
        if x.pytype in FLOATS
        else cast(int, t, x)
    )


@primitive()
def fused(t: Translation, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once."""
    return t.number(float, libm(t, "fma", *(as_word(t, value, float) for value in (a, b, c))))


@primitive(operator.index)
def _index(t: Translation, value: Value) -> Value:
    return Value.of(Number(int), as_index(t, value))


def _register() -> None:
    for name in (*ARITHMETIC, *COMPARISONS):
        rule = _arithmetic if name in ARITHMETIC else _comparison
        primitive(pure(getattr(operator, name)), when=are_numbers)(partial(rule, name))
    for function, form in (
        (operator.neg, "-{}"),
        (operator.pos, "{}"),
        (operator.invert, "~{}"),
        (abs, "abs({})"),
    ):
        primitive(pure(function), when=are_numbers)(partial(_unary, function, form))
    for pytype in NUMBERS:
        primitive(pure(pytype), when=lambda *atoms: len(atoms) == 1 and is_number(*atoms))(
            partial(cast, pytype)
        )
    for names, count in ((_OF_ONE, 1), (_OF_TWO, 2)):
        for name in names.split():
            rule = partial(_mathematics, name)
            primitive(pure(getattr(math, name)), when=lambda *atoms, n=count: len(atoms) == n)(rule)
    roundings: dict[Any, str] = {math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc", round: "rint"}
    for function, name in roundings.items():
        primitive(pure(function), when=lambda *atoms: len(atoms) == 1)(partial(_rounded, name))


_register()
