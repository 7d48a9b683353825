"""Each operator and dtype of msrl's graphs, on large and edge values, against NumPy. For `msrl doctor`.

tests/devices/test_audit.py fails if an algorithm uses one that is not here.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from scipy import signal, special

from msrl.blocks import integers
from msrl.doctor.numpy_comparison import PRODUCTS, ROUNDED, Trial


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _pairs(values: np.ndarray, others: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each value with each other one."""
    first, second = np.meshgrid(values, values if others is None else others)
    return first, second


# float32 holds every whole number only up to 2^24, so an operator that passes through it goes wrong there.
_COUNTS = np.array([0, 1, 255, 2**16, 2**24 - 1, 2**24, 2**24 + 1, 10**9 + 7, 2**31 - 2, 2**31 - 1], np.int32)
_WORDS = np.concatenate([_COUNTS, ~_COUNTS])
_REALS = np.array([0, 1e-12, 1e-3, 0.5, 1, 2.5, 20, 80, 2**24, 1e12], np.float32)
_REALS = np.concatenate([_REALS, -_REALS])
_POSITIVE, _MODERATE = _REALS[_REALS > 0], _REALS[np.abs(_REALS) <= 80]
_TABLES = {
    "float32": _REALS.reshape(4, 5),
    "int32": _WORDS.reshape(4, 5),
    "uint8": np.linspace(0, 255, 20).astype(np.uint8).reshape(4, 5),
    "bool": _noise(4, 5) > 0,
}
_ROWS = np.array([3, 0, 2], np.int32)
_CELLS = np.array([[3, 4], [0, 0], [1, 2]], np.int32)


def _arithmetic() -> Iterator[Trial]:
    for values, number, tolerance in ((_WORDS, 2**24 + 1, 0.0), (_REALS, 2.5, ROUNDED)):
        for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"):
            function, name = getattr(operator, name), f"{name} {values.dtype}"
            yield Trial(name, function, function, _pairs(values), tolerance)
            yield Trial(f"{name} with a number", function, function, (values, number), tolerance)
        for name in ("minimum", "maximum"):
            yield Trial(f"{name} {values.dtype}", getattr(ops, name), getattr(np, name), _pairs(values))
    yield Trial("maximum uint8", ops.maximum, np.maximum, _pairs(_TABLES["uint8"][:, 0]))
    for name in ("logical_and", "logical_or"):
        yield Trial(name, getattr(ops, name), getattr(np, name), _pairs(np.array([False, True])))
    yield Trial("logical_not", ops.logical_not, np.logical_not, (_TABLES["bool"],))


def _whole_numbers() -> Iterator[Trial]:
    for name in ("bitwise_and", "bitwise_xor"):
        yield Trial(name, getattr(ops, name), getattr(np, name), _pairs(_WORDS))
    for shift in (1, 9, 16):
        yield Trial(
            f"shift by {shift}", ops.bitwise_right_shift, np.right_shift, (_WORDS, np.array(shift, np.int32))
        )
    # Plain division need only be right for small numbers: `integers` corrects it for large ones.
    small = np.array([-(2**23), -7, -1, 0, 6, 7, 2**23 - 1, 2**23], np.int32)
    for function in (operator.floordiv, operator.mod):
        yield Trial(f"{function.__name__} int32", function, function, _pairs(small, small[small > 0]))
        yield Trial(f"{function.__name__} int32 with a number", function, function, (small, 7))
    yield Trial("division of large numbers", integers.divide, np.divmod, _pairs(_COUNTS, _COUNTS[1:]))
    for divisor in (3, 2**24 + 1):
        yield Trial(f"division by {divisor}", integers.divide, np.divmod, (_COUNTS, divisor))
        yield Trial(f"remainder by {divisor}", integers.remainder, np.mod, (_COUNTS, divisor))


def _functions() -> Iterator[Trial]:
    for name in ("abs", "floor", "sign", "negative", "square"):
        yield Trial(name, getattr(ops, name), getattr(np, name), (_REALS,), ROUNDED)
    for name, values in dict(sqrt=_POSITIVE, log=_POSITIVE, reciprocal=_POSITIVE, exp=_MODERATE).items():
        yield Trial(name, getattr(ops, name), getattr(np, name), (values,), ROUNDED)
    for name in ("sin", "cos"):
        yield Trial(name, getattr(ops, name), getattr(np, name), (_MODERATE,), ROUNDED)
    yield Trial("pow", ops.pow, np.power, _pairs(_POSITIVE, np.array([0, 0.4, 1], np.float32)), ROUNDED)
    for name, function in {"div": operator.truediv, "real_div": ops.RealDiv()}.items():
        yield Trial(name, function, np.divide, _pairs(_REALS, _POSITIVE), ROUNDED)
    yield Trial("isfinite", ops.isfinite, np.isfinite, (np.array([*_REALS, np.nan, np.inf], np.float32),))
    yield Trial("div by a number", operator.truediv, np.divide, (_REALS, 3.0), ROUNDED)
    three = _noise(4), _noise(1, 4)[0], _noise(2, 4)[1]
    yield Trial("addcmul", ops.Addcmul(), lambda a, b, c, k: a + k * b * c, (*three, _noise(1)), ROUNDED)
    yield Trial("addn", _add_three, lambda a, b, c: a + b + c, three, ROUNDED)
    for source, target in [
        (_TABLES["bool"], "float32"),
        (_TABLES["bool"], "int32"),
        (_TABLES["uint8"], "float32"),
        (_TABLES["uint8"].astype(np.float32), "uint8"),
        (_WORDS, "float32"),
        (_REALS[np.abs(_REALS) < 2**31], "int32"),
        (_REALS, "bool"),
    ]:
        cast = getattr(ms, target.replace("bool", "bool_"))
        yield Trial(f"cast {source.dtype} to {target}", ops.cast, _cast, (source, cast))


def _reductions() -> Iterator[Trial]:
    wide = _noise(3, 5000)
    yield Trial("sum", _sum, np.sum, (np.abs(wide), 1), ROUNDED)
    yield Trial("mean", ops.mean, np.mean, (np.abs(wide), 1), ROUNDED)
    yield Trial("cumsum", ops.cumsum, np.cumsum, (np.abs(wide), 1), ROUNDED)
    yield Trial("l2_loss", ops.L2Loss(), lambda x: np.square(x).sum() / 2, (wide,), ROUNDED)
    yield Trial("max", ops.amax, np.max, (wide, 1))
    yield Trial("min", ops.amin, np.min, (wide, 1))
    yield Trial("any", ops.any, np.any, (wide > 3.6, 1))
    yield Trial("argmax", ops.Argmax(1, ms.int32), lambda x: x.argmax(1), (wide,))
    distinct = np.random.default_rng(0).permutation(5000).astype(np.float32)
    yield Trial("sort", ops.sort, lambda x: (np.sort(x), np.argsort(x)), (distinct,))


def _copies() -> Iterator[Trial]:
    for dtype, x in _TABLES.items():
        other = x[::-1].copy()
        yield Trial(f"reshape {dtype}", ops.reshape, np.reshape, (x, (2, 10)))
        yield Trial(f"slice {dtype}", _inner, _inner, (x,))
        yield Trial(f"assign {dtype}", _exchange, lambda a, b: (b, a), (x, other))
        yield Trial(f"broadcast {dtype}", ops.broadcast_to, np.broadcast_to, (x, (2, 4, 5)))
        if dtype == "bool":
            continue
        yield Trial(f"select {dtype}", ops.select, np.where, (_TABLES["bool"], x, other))
        yield Trial(f"expand_dims {dtype}", ops.expand_dims, np.expand_dims, (x, 1))
        yield Trial(f"concat {dtype}", _concat, _side_by_side, (x, other))
        yield Trial(f"gather {dtype}", ops.gather, np.take, (x, _ROWS, 0))
        yield Trial(f"scatter_update {dtype}", _put_rows, _put, (x, _ROWS, other[:3]))
        if dtype != "uint8":
            yield Trial(f"stack {dtype}", _stack, lambda *both: np.stack(both, 1), (x, other))
            yield Trial(f"read before a write {dtype}", _old_minus_new, np.subtract, (x, other))
            yield Trial(f"assign_add {dtype}", _increase, np.add, (x, other))
            yield Trial(
                f"tensor_scatter_update {dtype}",
                ops.tensor_scatter_update,
                _put_copy,
                (x, _ROWS[:, None], other[:3]),
            )
    # The compiler puts this before a write, where the old value is still needed.
    yield Trial("move bool", ops.Primitive("TensorMove"), np.copy, (_TABLES["bool"],))
    x = _TABLES["float32"]
    yield Trial("transpose", ops.transpose, np.transpose, (x, (1, 0)))
    yield Trial("tile", ops.tile, np.tile, (x, (2, 3)))
    yield Trial("squeeze", ops.squeeze, np.squeeze, (x[:, None], 1))
    yield Trial("flatten", ops.Flatten(), lambda y: y.reshape(2, -1), (x.reshape(2, 2, 5),))
    yield Trial("unstack", ops.unstack, tuple, (x,))
    yield Trial("split", ops.Split(0, 2), lambda y: np.split(y, 2), (x,))
    yield Trial("fill", _fill, lambda y: np.full((2, 3), y), (np.array(1e12, np.float32),))
    yield Trial("masked_fill", ops.masked_fill, lambda y, m, v: np.where(m, v, y), (x, _TABLES["bool"], -1e8))
    yield Trial("one_hot", ops.one_hot, lambda k, n, *_: np.eye(n)[k], (_ROWS, 4, 1.0, 0.0))
    yield Trial("scatter_add", _add_rows, lambda y, k, v: _put(y, k, y[k] + v), (x[0], _ROWS, x[1, :3]))
    yield Trial("gather_nd", ops.gather_nd, lambda y, k: y[tuple(k.T)], (x, _CELLS))
    yield Trial(
        "scatter_nd_update", _put_cells, lambda y, k, v: _put(y, tuple(k.T), v), (x, _CELLS, x[1, :3])
    )


def _layers() -> Iterator[Trial]:
    x = _noise(4, 5)
    activations: dict[str, Callable[..., Any]] = {
        "relu": lambda y: np.maximum(y, 0),
        "tanh": np.tanh,
        "elu": lambda y: np.where(y > 0, y, np.expm1(np.minimum(y, 0))),
        "sigmoid": special.expit,
        "silu": lambda y: y * special.expit(y),
        "softmax": lambda y: special.softmax(y, -1),
        "log_softmax": lambda y: special.log_softmax(y, -1),
    }
    for name, in_numpy in activations.items():
        yield Trial(name, getattr(ops, name), in_numpy, (_MODERATE.reshape(4, 4),), ROUNDED)
        yield Trial(f"{name}'s gradient", getattr(ops, name), in_numpy, (x,), ROUNDED, 1)
    for trial in [
        Trial("dense", _dense, lambda y, w, b: y @ w + b, (x, _noise(5, 3), _noise(3)), PRODUCTS, 3),
        Trial("layer norm", _layer_norm, _layer_norm_in_numpy, (x, _noise(5), _noise(5) + 1), PRODUCTS, 3),
        Trial("softplus", _softplus, lambda y: np.logaddexp(0, y), (4 * x,), ROUNDED, 1),
        Trial("conv2d", ops.Conv2D(2, 3), _correlate, (_noise(2, 2, 5, 5), _noise(2, 2, 3, 3)), PRODUCTS, 2),
        Trial(
            "huber", ops.smooth_l1_loss, lambda y, z: special.huber(1, y - z), (x, x[::-1] / 2), ROUNDED, 1
        ),
    ]:
        yield trial._replace(differentiated=0)
        yield trial._replace(name=f"{trial.name}'s gradient")
    yield Trial("sqrt's gradient", ops.sqrt, np.sqrt, (x * x + 0.1,), ROUNDED, 1)
    yield Trial("mean's gradient", ops.mean, np.mean, (x,), ROUNDED, 1)
    yield Trial("slice's gradient", _inner, _inner, (x,), ROUNDED, 1)
    yield Trial("select's gradient", _larger, np.maximum, (x, x[::-1].copy()), ROUNDED, 2)
    yield Trial("minimum's gradient", ops.minimum, np.minimum, (x, _noise(*x.shape) + 0.1), ROUNDED, 2)
    yield Trial("concat's gradient", _concat, _side_by_side, (x, _noise(4, 2)), ROUNDED, 2)
    yield Trial("gather's gradient", ops.gather, np.take, (x, _ROWS // 2, 0), ROUNDED, 1)
    gradient = _REALS.reshape(4, 5)
    yield Trial("adam", _adam, _adam_in_numpy, (x, x / 2, x * x, gradient), ROUNDED)


def _layer_norm_in_numpy(x: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift


# What follows is compiled.


def _layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return ops.LayerNorm(1, 1, 1e-5)(x, scale, shift)[0]


def _softplus(x: Tensor) -> Tensor:
    return ops.Softplus()(x)


def _add_three(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return ops.addn((a, b, c))


def _sum(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis)


def _inner(x: Any) -> Any:
    return x[1:3, 1:]


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return ops.select(a > b, a, b)


def _concat(a: Tensor, b: Tensor) -> Tensor:
    return ops.concat((a, b), 1)


def _stack(a: Tensor, b: Tensor) -> Tensor:
    return ops.stack((a, b), 1)


def _fill(value: Tensor) -> Tensor:
    return ops.FillV2()((2, 3), value)


def _exchange(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    before = a.copy()
    ops.assign(a, b)
    return a, before


def _old_minus_new(x: Tensor, new: Tensor) -> Tensor:
    old = x.value()
    ops.assign(x, new)
    return old - x


def _increase(x: Tensor, amount: Tensor) -> Tensor:
    ops.assign_add(x, amount)
    return x


def _put_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    ops.scatter_update(x, rows, values)
    return x


def _add_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    ops.scatter_add(x, rows, values)
    return x


def _put_cells(x: Tensor, cells: Tensor, values: Tensor) -> Tensor:
    ops.scatter_nd_update(x, cells.copy(), values)
    return x


def _dense(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ops.bias_add(ops.MatMul()(x, weight), bias)


def _adam(weight: Tensor, first: Tensor, second: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    ops.Adam()(weight, first, second, 0.9, 0.999, 0.1, 0.9, 0.999, 1e-8, gradient)
    return weight, first, second


# And this is NumPy's side.


def _adam_in_numpy(weight: Any, first: Any, second: Any, gradient: Any) -> tuple[Any, ...]:
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    return weight - 0.001**0.5 * first / (np.sqrt(second) + 1e-8), first, second


def _side_by_side(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays, 1)


def _cast(x: np.ndarray, dtype: Any) -> np.ndarray:
    return x.astype(str(dtype).lower())


def _put(x: np.ndarray, index: Any, values: np.ndarray) -> np.ndarray:
    changed = x.copy()
    changed[index] = values
    return changed


def _put_copy(x: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    return _put(x, rows[:, 0], values)


def _correlate(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    return np.array([[signal.correlate(x, w, "valid", "direct")[0] for w in filters] for x in images])


TRIALS = (*_arithmetic(), *_whole_numbers(), *_functions(), *_reductions(), *_copies(), *_layers())
