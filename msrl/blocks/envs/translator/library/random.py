"""The methods of NumPy's generators. Each takes from the stream what NumPy's own method takes."""

import math
from enum import Enum
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from msrl.blocks.envs.translator.operations.foreign import data_address, draw, refuse
from msrl.blocks.envs.translator.rules import AS_ARRAYS, pure, stands_for

_LARGEST_RATE = 9.2e18  # of a Poisson distribution


@stands_for()
def _sampled(one: Any, generator: Any, dtype: Any, size: Any, *parameters: Any) -> Any:
    """`one(generator, *parameters)`, for each element of `size` or of the parameters."""
    are_numbers = sum(np.ndim(each) for each in parameters) == 0
    if size is None and are_numbers:
        return one(generator, *parameters)
    if size is None:
        spread = np.zeros(())
        for each in parameters:
            spread = spread + np.zeros(np.shape(each))
        size = spread.shape
    out = np.zeros(size, dtype)
    flat = out.reshape(-1)
    if are_numbers:
        for k in range(len(flat)):
            flat[k] = one(generator, *parameters)
    else:
        assert all(np.ndim(each) <= out.ndim for each in parameters)
        columns = tuple(np.full(out.shape, each).reshape(-1) for each in parameters)
        for k in range(len(flat)):
            flat[k] = one(generator, *(column[k] for column in columns))
    return out


def _standard(method: Any, name: str) -> None:
    def one_double(generator: Any) -> Any:
        return draw(generator, name, "f:")

    def one_single(generator: Any) -> Any:
        return float(draw(generator, name + "_f", "s:"))

    @stands_for(method, reads=AS_ARRAYS)
    def sample(generator: Any, size: Any = None, dtype: Any = np.float64) -> Any:
        assert np.dtype(dtype).kind == "f"
        return _sampled(one_double if np.dtype(dtype) == np.float64 else one_single, generator, dtype, size)


_standard(Generator.random, "standard_uniform")
_standard(Generator.standard_normal, "standard_normal")
_standard(Generator.standard_exponential, "standard_exponential")


@stands_for(RandomState.random, RandomState.random_sample, reads=AS_ARRAYS)
def _old_random(generator: Any, size: Any = None) -> Any:
    return Generator.random(generator, size)


@stands_for(RandomState.rand)
def _rand(generator: Any, *shape: Any) -> Any:
    return Generator.random(generator, shape if len(shape) else None)


def _one_uniform(generator: Any, low: Any, high: Any) -> Any:
    width = float(high) - float(low)
    assert 0 <= width < math.inf
    return draw(generator, "uniform", "f:ff", float(low), width)


@stands_for(Generator.uniform, RandomState.uniform, reads=AS_ARRAYS)
def _uniform(generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _sampled(_one_uniform, generator, float, size, low, high)


def _located(name: str) -> Any:
    def one(generator: Any, centre: Any, scale: Any) -> Any:
        assert math.copysign(1.0, scale) > 0
        return draw(generator, name, "f:ff", float(centre), float(scale))

    @stands_for(*[getattr(Generator, name)] * (name != "lognormal"), reads=AS_ARRAYS)
    def sample(generator: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _sampled(one, generator, float, size, loc, scale)

    return sample


for _name in ("normal", "laplace", "logistic", "gumbel"):
    _located(_name)
_of_logarithm = _located("lognormal")


@stands_for(Generator.lognormal, reads=AS_ARRAYS)
def _lognormal(generator: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _of_logarithm(generator, mean, sigma, size)


def _one_exponential(generator: Any, scale: Any) -> Any:
    assert scale > 0
    return draw(generator, "exponential", "f:f", float(scale))


@stands_for(Generator.exponential, reads=AS_ARRAYS)
def _exponential(generator: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sampled(_one_exponential, generator, float, size, scale)


def _one_of_two(generator: Any, name: str, a: Any, b: Any) -> Any:
    assert a > 0 and b > 0
    return draw(generator, name, "f:ff", float(a), float(b))


@stands_for(Generator.gamma, reads=AS_ARRAYS)
def _gamma(generator: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sampled(lambda rng, a, b: _one_of_two(rng, "gamma", a, b), generator, float, size, shape, scale)


@stands_for(Generator.beta, reads=AS_ARRAYS)
def _beta(generator: Any, a: Any, b: Any, size: Any = None) -> Any:
    return _sampled(lambda rng, a, b: _one_of_two(rng, "beta", a, b), generator, float, size, a, b)


def _one_triangular(generator: Any, left: Any, mode: Any, right: Any) -> Any:
    assert left <= mode <= right and left < right
    return draw(generator, "triangular", "f:fff", float(left), float(mode), float(right))


@stands_for(Generator.triangular, reads=AS_ARRAYS)
def _triangular(generator: Any, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
    return _sampled(_one_triangular, generator, float, size, left, mode, right)


def _one_poisson(generator: Any, rate: Any) -> Any:
    assert 0 <= rate < _LARGEST_RATE
    return draw(generator, "poisson", "i:f", float(rate))


@stands_for(Generator.poisson, RandomState.poisson, reads=AS_ARRAYS)
def _poisson(generator: Any, lam: Any = 1.0, size: Any = None) -> Any:
    return _sampled(_one_poisson, generator, int, size, lam)


def _one_geometric(generator: Any, p: Any) -> Any:
    assert 0 < p <= 1
    return draw(generator, "geometric", "i:f", float(p))


@stands_for(Generator.geometric, reads=AS_ARRAYS)
def _geometric(generator: Any, p: Any, size: Any = None) -> Any:
    return _sampled(_one_geometric, generator, int, size, p)


def _one_binomial(generator: Any, n: Any, p: Any) -> Any:
    assert isinstance(n, int | np.integer) and n >= 0 and 0 <= p <= 1
    return draw(generator, "binomial", "i:fii", float(p), int(n), data_address(np.zeros(20)))  # its workspace


@stands_for(Generator.binomial, reads=AS_ARRAYS)
def _binomial(generator: Any, n: Any, p: Any, size: Any = None) -> Any:
    return _sampled(_one_binomial, generator, int, size, n, p)


# Integers. RandomState rejects by a mask, and Generator by Lemire's method.


@pure
def _filler(dtype: Any) -> str:
    return f"bounded_uint{np.iinfo(dtype).bits}_fill"


def _one_integer(generator: Any, low: Any, last: Any) -> Any:
    span = int(last) - int(low)
    assert span >= 0
    if isinstance(generator, Generator):
        return draw(generator, "bounded_uint64", "i:iiii", int(low), span, 0, 0)
    return int(low) + draw(generator, "interval", "i:i", span)


@stands_for(Generator.integers, reads=AS_ARRAYS)
def _integers(
    generator: Any,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: bool = False,
) -> Any:
    low, high = (0, low) if high is None else (low, high)
    if np.ndim(low) or np.ndim(high):
        assert np.iinfo(dtype).bits >= 32 and np.asarray(low).dtype.kind == np.asarray(high).dtype.kind == "i"
        return _sampled(_one_integer, generator, dtype, size, low, np.asarray(high, int) - int(not endpoint))
    low, last = int(low), int(high) - int(not endpoint)
    if size is None and np.iinfo(dtype).bits == 64:
        number = _one_integer(generator, low, last)
        return number if dtype is int else np.dtype(dtype).type(number)
    assert np.iinfo(dtype).min <= low <= last <= np.iinfo(dtype).max
    out = np.zeros(() if size is None else size, dtype)
    is_masked = isinstance(generator, RandomState)
    bits = -1 if np.iinfo(dtype).bits == 64 else (1 << np.iinfo(dtype).bits) - 1
    draw(generator, _filler(dtype), "i:iiiii", low & bits, last - low, out.size, is_masked, data_address(out))
    return out[()] if size is None else out


@stands_for(RandomState.randint, reads=AS_ARRAYS)
def _randint(generator: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(generator, low, high, size, dtype)


@stands_for(Generator.shuffle, RandomState.shuffle)
def _shuffle(generator: Any, x: Any) -> None:
    for i in range(len(x) - 1, 0, -1):
        j = draw(generator, "interval", "i:i", i)
        if isinstance(x, np.ndarray) and x.ndim > 1:
            x[i], x[j] = x[j].copy(), x[i].copy()
        else:
            x[i], x[j] = x[j], x[i]


@stands_for(Generator.permutation, RandomState.permutation, reads=AS_ARRAYS)
def _permutation(generator: Any, x: Any) -> Any:
    out = np.arange(x) if isinstance(x, int | np.integer) else np.array(x)
    generator.shuffle(out)
    return out


def _weighted(generator: Any, p: Any, count: int, size: Any) -> Any:
    weights = np.asarray(p, float)
    is_single = isinstance(p, np.ndarray) and p.dtype == np.float32
    assert (
        weights.shape == (count,)
        and weights.min() >= 0
        and abs(weights.sum() - 1) < (3e-4 if is_single else 1e-8)
    )
    edges = weights.cumsum()
    edges /= edges[-1]
    return _sampled(lambda rng: np.count_nonzero(edges <= rng.random()), generator, int, size)


def _distinct(generator: Any, count: int, wanted: int) -> Any:
    assert 0 <= wanted <= count
    if isinstance(generator, RandomState):
        return generator.permutation(count)[:wanted]
    assert count <= 10_000  # beyond that, NumPy may take another way
    places, is_taken = np.zeros(wanted, int), np.zeros(count, bool)
    for k in range(wanted):  # Floyd's sampling
        place = _one_integer(generator, 0, count - wanted + k)
        places[k] = count - wanted + k if is_taken[place] else place
        is_taken[places[k]] = True
    for i in range(wanted - 1, 0, -1):
        j = _one_integer(generator, 0, i)
        places[i], places[j] = places[j], places[i]
    return places


@pure
def _as_numpy_text(text: str) -> Any:
    return np.str_(text)


@stands_for(Generator.choice, RandomState.choice, reads=AS_ARRAYS)
def _choice(generator: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    count = int(a) if isinstance(a, int | np.integer) else len(a)
    assert count > 0
    if replace and p is None:
        places = _integers(generator, count, None, size, int)
    elif replace:
        places = _weighted(generator, p, count, size)
    elif p is None:
        places = _distinct(generator, count, 1 if size is None else int(np.prod(size)))
        places = int(places[0]) if size is None else places.reshape(size)
    else:
        refuse("a choice with weights and without replacement cannot be compiled", "Choose one at a time.")
    if isinstance(a, int | np.integer):
        return places
    if size is None and isinstance(a, list | tuple) and isinstance(a[0], Enum):
        return np.int64(a[places]) if isinstance(a[0], int) else a[places]
    if size is None and isinstance(a, list | tuple) and isinstance(a[0], str):
        return _as_numpy_text(a[places])
    assert isinstance(generator, Generator) or np.ndim(a) == 1
    return np.asarray(a)[places].copy()
