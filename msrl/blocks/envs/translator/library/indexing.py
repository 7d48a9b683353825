"""Indexing with arrays, and NumPy's functions that give such indices."""

import math
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.library.arrays import along, axis_number, for_numpy
from msrl.blocks.envs.translator.library.shapes import moved
from msrl.blocks.envs.translator.operations import arrays
from msrl.blocks.envs.translator.operations.arrays import (
    diagonal_of,
    transposed,
    true_places,
)
from msrl.blocks.envs.translator.rules import stands_for


@for_numpy("flatnonzero")
def _flat_nonzero(x: Any) -> Any:
    return true_places(np.array(x, bool, copy=False, order="C"))


@for_numpy("unravel_index")
def _unravel(indices: Any, shape: Any) -> Any:
    indices = np.asarray(indices, int)[()]
    assert np.all(indices >= 0) and np.all(indices < math.prod(shape))
    return tuple(indices // math.prod(shape[k + 1 :]) % shape[k] for k in range(len(shape)))


@for_numpy("nonzero", "where")
def _nonzero(x: Any) -> Any:
    x = np.atleast_1d(x)
    places = np.flatnonzero(x)
    if x.ndim == 1:
        return (places,)
    return tuple(places // math.prod(x.shape[k + 1 :]) % x.shape[k] for k in range(x.ndim))


@for_numpy("argwhere")
def _argwhere(x: Any) -> Any:
    return np.stack(np.nonzero(x)).T


def _flat_indices(indices: Any) -> Any:
    """Broadcast against each other, with the shape that they then have."""
    for each in indices:
        assert np.issubdtype(each.dtype, np.integer)
    if len(indices) == 1:
        return (indices[0].ravel(),), indices[0].shape
    zero = np.zeros_like(indices[0], int)
    for each in indices[1:]:
        zero = zero + np.zeros_like(each, int)
    return tuple(np.full(zero.shape, each).ravel() for each in indices), zero.shape


@stands_for(arrays.gather)
def _gather(x: Any, indices: Any, place: int) -> Any:
    (flat, shape), rest = _flat_indices(indices), x.shape[len(indices) :]
    out = np.zeros((len(flat[0]), *rest), x.dtype)
    for k in range(len(out)):
        out[k] = x[tuple(each[k] for each in flat)]
    out = out if len(shape) == 1 else out.reshape((*shape, *rest))
    return transposed(out, moved(out.ndim, 0, len(shape), place)) if place else out


@stands_for(arrays.scatter)
def _scatter(x: Any, indices: Any, place: int, value: Any) -> None:
    (flat, shape), rest = _flat_indices(indices), x.shape[len(indices) :]
    values = np.zeros((*shape, *rest), x.dtype)
    (transposed(values, moved(values.ndim, 0, len(shape), place)) if place else values)[...] = value
    flat, values = tuple(each.copy() for each in flat), values.reshape((len(flat[0]), *rest))
    for k in range(len(values)):
        x[tuple(each[k] for each in flat)] = values[k]


@for_numpy("take")
def _take(x: Any, indices: Any, axis: Any = None) -> Any:
    x = np.ravel(x) if axis is None else np.asarray(x)
    return x[along(axis_number(axis or 0, x.ndim), indices)].copy()


@for_numpy("copyto")
def _copy_to(x: Any, source: Any) -> None:
    assert np.can_cast(np.asarray(source).dtype, x.dtype, "same_kind")
    x[...] = source


@for_numpy("fill_diagonal")
def _fill_diagonal(x: Any, value: Any) -> None:
    places = np.arange(min(x.shape))
    assert x.ndim == 2 and np.size(value) in (1, len(places))
    x[places, places] = value


@for_numpy("diagonal")
def _diagonal(x: Any) -> Any:
    assert x.ndim == 2
    return diagonal_of(x)


@for_numpy("diag")
def _diag(x: Any) -> Any:
    x = np.asarray(x)
    if x.ndim != 1:
        return np.diagonal(x)
    out = np.zeros((len(x), len(x)), x.dtype)
    np.fill_diagonal(out, x)
    return out


@for_numpy("trace")
def _trace(x: Any) -> Any:
    return np.diagonal(np.asarray(x)).sum()


@for_numpy("tril")
def _lower(x: Any, k: int = 0) -> Any:
    return np.where(np.arange(x.shape[-2])[:, None] >= np.arange(x.shape[-1]) - k, x, np.zeros(1, x.dtype))


@for_numpy("triu")
def _upper(x: Any, k: int = 0) -> Any:
    return np.where(np.arange(x.shape[-2])[:, None] <= np.arange(x.shape[-1]) - k, x, np.zeros(1, x.dtype))


@for_numpy("ravel_multi_index")
def _flat_index(indices: Any, dims: Any) -> Any:
    assert len(indices) == len(dims)
    flat = np.int64(0)
    for k, extent in enumerate(dims):
        assert (
            np.asarray(indices[k]).dtype.kind == "i"
            and np.all(indices[k] >= 0)
            and np.all(indices[k] < extent)
        )
        flat = flat * extent + np.asarray(indices[k], int)[()]
    return flat
