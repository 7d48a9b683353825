"""Calls out of a program: to NumPy's distributions, to Numba's own NumPy, and back to Python."""

import functools
import hashlib
import logging
import time
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.wrappers.utils import create_zero_array

from msrl.blocks.envs.translator.errors import Refusal, title
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.operations import arrays, scalars
from msrl.blocks.envs.translator.rules import AS_ARRAYS, from_, primitive
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import NUMBERS, Array, Handle, Type
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

_LEVELS = ("debug", "info", "warning", "error", "exception", "critical", "log")
#: What is done in Python each time that it is reached, and gives nothing back.
OUTPUT = (
    *(print, warnings.warn, gymnasium.logger.warn, gymnasium.logger.deprecation, gymnasium.logger.error),
    *(getattr(home, level) for home in (logging, logging.Logger) for level in _LEVELS),
)
_ON_FLOATS = (np.linalg.inv, np.linalg.solve, np.linalg.det, np.linalg.cholesky, np.interp, np.convolve)
_FROM_NUMBA = (np.searchsorted, np.digitize, np.unique, np.bincount, np.median, np.percentile, np.quantile)
_BRIDGE = """
@numba.njit(no_cpython_wrapper=True)
def bridge(h, {names}):
    result = np.asarray({function}({arguments})).astype(np.{dtype})
    for axis, extent in enumerate(result.shape + (0,)):
        put_i8(h + {at.SCRATCH} + axis * {at.AXIS}, extent)
    out, flat = arrays.zeros(h, {code}, {ndim}), result.flatten()
    numba.carray(pointer(get_i8(out + {at.DATA})), flat.shape, flat.dtype)[:] = flat
    return out
"""


@primitive()
def draw(t: Translation, generator: Value, name: Value, letters: Value, *parameters: Value) -> Value:
    """One of the functions of NumPy's distributions.h. `letters` are as for `intrinsics.external`."""
    kinds = {"i": int, "f": float, "s": np.float32}
    result, taken = letters.constant.split(":")
    words = [scalars.as_word(t, x, kinds[letter]) for x, letter in zip(parameters, taken, strict=True)]
    function = t.external(
        f"random_{name.constant}", f"{result}:i{taken}", "random", f"random_{name.constant}"
    )
    call = f"{function}({', '.join([generator.word, *words])})"
    return t.number(kinds[result], f"np.float64({call})" if result == "s" else call)


@primitive()
def data_address(t: Translation, array: Value) -> Value:
    return t.number(int, f"get_i8({array.word} + {at.DATA})")


def is_silent(t: Translation, target: Any, function: Value) -> bool:
    """Whether it is a logger's method for a level that is off."""
    if target.__module__ != "logging" or target.__name__ not in ("debug", "info"):
        return False
    logger = logging.root if function.is_constant else function.items[1].constant
    level = logging.DEBUG if target.__name__ == "debug" else logging.INFO
    return t.from_outside((id(logger), target.__name__), lambda: logger.isEnabledFor(level)) == literal(False)


@primitive(*OUTPUT, whole=from_(0))
def _output(t: Translation, *_: Value, **__: Value) -> None:
    t.hand_over("Python has to print or log here", "Do that less often, or under a flag that is off.")


@primitive()
def leave_to_python(t: Translation, reason: Value, way: Value) -> None:
    t.hand_over(reason.constant, way.constant)


@primitive(np.random.default_rng, whole=(0,))
def _new_generator(t: Translation, *_: Value, **__: Value) -> Value:
    t.hand_over("Python has to make a generator here", "Draw from self.np_random.")
    return Value.of(Handle(np.random.Generator), "0")


@primitive(seeding.np_random, whole=(0,))
def _seeded_generator(t: Translation, *_: Value) -> Value:
    return bundle([_new_generator(t), Value(Type(Handle(int)), ("0",))])


@primitive(time.perf_counter, time.monotonic, time.time)
def _clock(t: Translation) -> Value:
    """Only for a wrapper whose steps do not depend on it, since a step must be repeatable."""
    if t.frame.definition.function.__module__ != gymnasium.wrappers.RecordEpisodeStatistics.__module__:
        raise Refusal("it reads the clock", "Count steps instead.")
    t.line(
        f"{t.external('c_clock', 'i:ii', 'libm', 'clock_gettime')}({time.CLOCK_MONOTONIC}, h + {at.SCRATCH})"
    )
    return t.number(float, f"get_i8(h + {at.SCRATCH}) + get_i8(h + {at.SCRATCH + at.WORD}) / 1e9")


def _bridge(function: Any, given: Sequence[Array], options: Sequence[str], result: np.ndarray) -> str:
    """The source of a function that gives Numba's `function` views of such arrays, and copies its result."""
    views = []
    for k, atom in enumerate(given):
        shape = "".join(f"get_i8(a{k} + {at.AXES + n * at.AXIS}), " for n in range(atom.ndim)) or "1"
        view = f"numba.carray(pointer(get_i8(a{k} + {at.DATA})), ({shape}), np.{atom.dtype.type.__name__})"
        views.append(view if atom.ndim else f"{view}[0]")
    return _BRIDGE.format(
        names=", ".join(f"a{k}" for k in range(len(given))),
        function=f"np{'.linalg' * ('linalg' in function.__module__)}.{function.__name__}",
        arguments=", ".join([*views, *options]),
        dtype=result.dtype.type.__name__,
        ndim=result.ndim,
        code=at.dtype_code(result.dtype),
        at=at,
    )


def _by_numba(function: Any, t: Translation, *arguments: Value, **options: Value) -> Value:
    """Its arrays are neither empty nor NaN, which is where Numba's functions and NumPy's differ."""
    words = [each.constant for each in arguments if each.pytype is str]
    named = {name: value.constant for name, value in options.items()}
    texts = [*map(repr, words), *(f"{name}={value!r}" for name, value in named.items())]

    def one(*given: Value) -> Value:
        atoms = [arrays.numeric(value).atom for value in given]
        samples = [
            np.eye(3, dtype=x.dtype) if x.ndim == 2 else np.ones((3,) * x.ndim, x.dtype) for x in atoms
        ]
        result = function(*samples, *words, **named)
        if type(result) not in (np.ndarray, *NUMBERS) or not {*map(type, named.values())} <= {str, int, bool}:
            raise Refusal(f"{title(function)} cannot be compiled with these options", "Try it with fewer.")
        result, copies = np.asarray(result), []
        for value in given:
            t.require(t.apply(bool, t.apply(getattr, value, "size")))
            t.require(t.apply(np.all, t.apply(np.equal, value, value)))
            copies.append(t.apply(np.array, value, np.float64 if function in _ON_FLOATS else None, order="C"))
        text = _bridge(function, [each.atom for each in copies], texts, result)
        name = f"numba_{function.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        t.external(name, "i:i" + "i" * len(copies), "numba", text, "bridge", 1 + len(copies), t.place())
        call = f"ok({name}(h, {', '.join(each.word for each in copies)}))"
        out = t.made(Array(result.dtype, result.ndim), t.let(call))
        return out if result.ndim else arrays.first_element(t, out)

    converted = []
    for k, value in enumerate(each for each in arguments if each.pytype is not str):
        with t.at(k):
            converted.append(t.apply(np.asarray, value))
    return t.cases(converted, one)


for _function in (*_ON_FLOATS, *_FROM_NUMBA):
    primitive(_function, reads=AS_ARRAYS)(functools.partial(_by_numba, _function))


@primitive()
def refuse(_: Translation, reason: Value, way: Value) -> None:
    raise Refusal(reason.constant, way.constant)


def _dispatched(function: Any, t: Translation, first: Value, *others: Value, **keywords: Value) -> Value:
    """One of Gymnasium's `singledispatch` functions."""
    found = t.from_outside((id(function), first.pytype), lambda: function.dispatch(first.pytype))
    return t.call(found or NONE, [first, *others], keywords)


for _function in (gymnasium.spaces.flatten, gymnasium.vector.utils.concatenate, create_zero_array):
    primitive(_function, whole=(1, 2))(functools.partial(_dispatched, _function))
