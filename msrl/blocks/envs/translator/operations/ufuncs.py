"""NumPy's arithmetic, through its own inner loops. Samples of the operands show which one it picks."""

import operator
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Raises, Refusal
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.operations import arrays, scalars
from msrl.blocks.envs.translator.operations.arrays import is_array, numeric
from msrl.blocks.envs.translator.operations.attributes import is_object
from msrl.blocks.envs.translator.operations.sequences import is_sequence, is_tuple
from msrl.blocks.envs.translator.rules import AS_ARRAYS, primitive
from msrl.blocks.envs.translator.translation import Translation, describe, folded
from msrl.blocks.envs.translator.types import BOOLS, FLOATS, LARGEST, NUMBERS, Array
from msrl.blocks.envs.translator.values import NONE, Value, literal

CLIP = np.core.umath.clip  # type: ignore[attr-defined]
_COMPARISONS = {
    **{operator.eq: np.equal, operator.ne: np.not_equal, operator.lt: np.less},
    **{operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal},
}
_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_UNARY = {operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert, abs: np.absolute}
_DIVISIONS = (np.floor_divide, np.remainder, np.fmod, np.reciprocal)  # of integers, they warn and give 0
_SELECTIONS = (np.minimum, np.maximum, np.absolute, np.negative, CLIP)
_SHORT_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}  # what `array ** constant` really calls
_EDGES = sorted(sign * 2**bits - (sign > 0) for bits in (7, 8, 15, 16, 31, 32) for sign in (1, -1))


def _sample(value: Value) -> Any:
    if is_array(value.atom):
        return np.ones((1,) * value.atom.ndim, numeric(value).atom.dtype)
    return value.constant if value.is_constant else value.pytype(1)


def _loop(t: Translation, ufunc: Any, signature: str) -> str:
    name = f"loop_{ufunc.__name__}_{signature.replace('->', '_').replace('?', 'x')}"
    return f"{t.external(name, '', 'loop', ufunc, signature)}()"


def _signature(ufunc: Any, samples: Sequence[Any]) -> str:
    """Of the loop that NumPy takes, such as "dd->d"."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = np.asarray(ufunc(*samples)).dtype
    except (TypeError, ValueError):
        raise Raises from None
    if ufunc is np.where:
        return f"?{result.char * 2}->{result.char}"
    common = np.result_type(*samples)
    for signature in ufunc.types:
        operands, given = signature.split("->")
        if given == result.char and all(np.can_cast(common, letter) for letter in operands):
            if all(np.dtype(letter).type in NUMBERS for letter in operands + given):
                return str(signature)
            break
    raise Refusal(
        f"np.{ufunc.__name__} of {common} cannot be compiled", "Convert to float32 or float64 first."
    )


def _hold_dtype(t: Translation, ufunc: Any, samples: list[Any], k: int, value: Value) -> None:
    """Beside an array, NumPy 1 goes by an integer's value. The program is for those that act as 1 does."""

    def acts_alike(number: int) -> bool:
        others = samples[ufunc is np.where : k] + samples[k + 1 :]
        return np.result_type(number, *others) == np.result_type(1, *others)

    alike = [number for number in (-LARGEST, *_EDGES, 0, LARGEST) if acts_alike(number)]
    (low, high), word = scalars.bounds(value.pytype), value.word
    if min(alike) > low or max(alike) < high:
        reason = "NumPy picks the result's dtype by this integer's value"
        t.hand_over(
            reason,
            "Convert it with float(), or the array with astype.",
            f"{min(alike)} <= {word} <= {max(alike)}",
        )


def _of_numbers(t: Translation, ufunc: Any, signature: str, numbers: Sequence[Value]) -> Value:
    """The same loop, with no arrays. Where NumPy would warn, the result is not finite."""
    if ufunc is np.square and signature == "d->d":
        return t.apply(operator.mul, *[scalars.cast(np.float64, t, *numbers)] * 2)
    for k, number in enumerate(numbers):
        arrays.put(t, f"h + {at.OPERANDS_OF_ONE + k * at.WORD}", np.dtype(signature[k]), number)
    loop = t.let(_loop(t, ufunc, signature))
    t.line(f"call_loop(get_i8({loop}), h + {at.LOOP_OF_ONE}, get_i8({loop} + {at.FUNCTION_DATA}))")
    result = arrays.get(t, f"h + {at.OPERANDS_OF_ONE + len(numbers) * at.WORD}", Array(signature[-1], 0))
    if result.pytype in FLOATS and not t.is_quiet and ufunc not in _SELECTIONS:
        t.line(f"finite({result.word})")
    return result


def elementwise(ufunc: Any, t: Translation, *operands: Value) -> Value:
    def prepared(k: int, value: Value) -> Value:
        if is_tuple(value.atom) or is_sequence(value.atom):
            with t.at(k):
                return t.apply(np.asarray, value)
        if is_array(value.atom):
            return value if value.atom.ndim else arrays.first_element(t, value)
        if value != NONE and not scalars.is_number(value.atom):
            raise Refusal(f"np.{ufunc.__name__} of a {describe(value)} cannot be compiled")
        return scalars.plain(value)

    def one(*given: Value) -> Value:
        samples, ndim = list(map(_sample, given)), max(x.atom.ndim for x in given)
        for k, value in enumerate(given):
            if (
                ndim
                and value.words
                and value.pytype in NUMBERS - FLOATS - BOOLS
                and (k or ufunc is not np.where)
            ):
                if ufunc in _COMPARISONS.values() and np.result_type(*samples).kind != "f":
                    samples[k] = -(2**40)
                else:
                    _hold_dtype(t, ufunc, samples, k, value)
        signature = _signature(ufunc, samples)
        if ufunc is np.power and np.dtype(signature[0]).kind == "i":  # the loop would raise
            t.require(t.apply(np.all, t.apply(operator.ge, given[1], 0)))
        if not ndim and ufunc is not np.where and ufunc not in _DIVISIONS:
            return _of_numbers(t, ufunc, signature, given)
        pairs = zip(given, signature, strict=False)
        words = [
            (x if is_array(x.atom) else arrays.boxed(t, x, np.dtype(letter))).word for x, letter in pairs
        ]
        word = t.run("elementwise", _loop(t, ufunc, signature), int(t.is_quiet), *(*words, 0, 0)[:3])
        result = t.made(Array(signature[-1], ndim), word)
        return result if ndim or ufunc is np.where else arrays.first_element(t, result)

    return t.cases([prepared(k, value) for k, value in enumerate(operands)], one)


def _into(t: Translation, out: Value, result: Value) -> Value:
    def one(each: Value) -> None:
        dtype = each.atom.dtype if is_array(each.atom) else each.pytype
        if not np.can_cast(dtype, out.atom.dtype, "same_kind") or each.atom.ndim > out.atom.ndim:
            raise Raises
        arrays.assign(t, out, each)

    t.cases([result], one)
    return out


@primitive(np.ufunc.__call__, reads=AS_ARRAYS)
def _call(t: Translation, called: Value, *operands: Value, out: Value = NONE) -> Value:
    ufunc = called.constant
    if len(operands) == ufunc.nin + 1:
        *operands, out = operands  # type: ignore[assignment]
    if ufunc is np.matmul:
        return t.apply(operator.matmul, *operands)
    if (
        ufunc.nout != 1
        or ufunc.signature
        or ufunc.nin > 3
        or getattr(np, ufunc.__name__, 0) is not ufunc is not CLIP
    ):
        raise Refusal(f"{ufunc.__name__} cannot be compiled")
    result = folded(ufunc, operands, {}) or elementwise(ufunc, t, *operands)
    return result if out == NONE else _into(t, out, result)


def _has_array(*atoms: Any) -> bool:
    has_scalar = any(issubclass(x.pytype, np.number | np.bool_) for x in atoms)
    has_items = any(is_tuple(x) or is_sequence(x) for x in atoms)
    return not any(map(is_object, atoms)) and (any(map(is_array, atoms)) or (has_scalar and has_items))


def _power(t: Translation, base: Value, exponent: Value) -> Value:
    if base.atom.ndim and exponent.is_constant and not exponent.is_tuple:
        short = _SHORT_POWERS.get(exponent.constant)
        if short and (base.atom.dtype.kind == "f" or (short is np.square and exponent.pytype is int)):
            return elementwise(short, t, base)
    return elementwise(np.power, t, base, exponent)


def _multiply(t: Translation, a: Value, b: Value) -> Value:
    for items, count in ((a, b), (b, a)):
        if (
            not is_array(items.atom)
            and issubclass(count.pytype, np.integer)
            and not scalars.is_number(items.atom)
        ):
            return t.apply(operator.mul, items, t.apply(int, count))
    return elementwise(np.multiply, t, a, b)


def _compare(ufunc: Any, t: Translation, a: Value, b: Value) -> Value:
    if is_array(a.atom) and a.atom.letters and issubclass(b.pytype, a.atom.dtype.type.__mro__[1]):
        return elementwise(ufunc, t, arrays.as_code_points(t, a), literal(ord(b.constant)))
    return elementwise(ufunc, t, a, b)


def _in_place(function: Any, t: Translation, array: Value, other: Value) -> Value:
    return _into(t, array, t.apply(function, array, other))


@primitive()
def fold(t: Translation, ufunc: Value, out: Value, array: Value) -> None:
    """See the routine `reduce`."""
    letter = out.atom.dtype.char
    loop = _loop(t, ufunc.constant, f"{letter}{letter}->{letter}")
    t.run("reduce", loop, int(t.is_quiet), out.word, numeric(array).word)


@primitive()
def matrix_product(t: Translation, a: Value, b: Value) -> Value:
    signature = _signature(np.matmul, [_sample(a), _sample(b)])
    return t.made(Array(signature[-1], 2), t.run("matmul", _loop(t, np.matmul, signature), a.word, b.word))


def _register() -> None:
    for name, ufunc in _OPERATORS.items():
        function, special = getattr(operator, f"__{name}__"), {"pow": _power, "mul": _multiply}
        primitive(function, when=_has_array)(special.get(name, partial(elementwise, ufunc)))
        primitive(getattr(operator, f"i{name}"), when=is_array)(partial(_in_place, function))
    for function, ufunc in (_COMPARISONS | _UNARY).items():
        primitive(function, when=_has_array)(partial(elementwise if function in _UNARY else _compare, ufunc))
    primitive(np.where, when=lambda *atoms: len(atoms) == 3, reads=AS_ARRAYS)(partial(elementwise, np.where))


_register()
