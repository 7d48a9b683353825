"""Rows of named fields, packed so that one operator reads or writes them all."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import DTypeLike

from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.blocks.policy import Fields
from msrl.blocks.schema import StepField
from msrl.blocks.state import write, zeros


@dataclass(frozen=True)
class Column:
    """One field of a row. Its first `pixels` elements are kept as uint8 and the others as float32.

    An `exact` one is kept as int32, since a float32 counts only to 2^24.
    """

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    pixels: int = 0
    exact: bool = False

    @classmethod
    def of(cls, field: StepField) -> "Column":
        pixels = math.prod(field.shape) if field.dtype == np.uint8 else 0
        return cls(field.shape, field.dtype, pixels, exact=field.dtype == np.int32)

    @classmethod
    def for_observations(cls, spec: ObservationSpec) -> "Column":
        return cls(spec.shape, spec.dtype, spec.pixels)

    @property
    def floats(self) -> int:
        return math.prod(self.shape) - self.pixels


def row_bytes(columns: dict[str, Column]) -> int:
    return sum(column.pixels + 4 * column.floats for column in columns.values())


class _Place(NamedTuple):
    """Where a field lies in a row of floats."""

    name: str
    start: int
    shape: tuple[int, ...]
    dtype: Any  # MindSpore's

    @classmethod
    def of(cls, name: str, start: int, column: Column) -> "_Place":
        return cls(name, start, column.shape, Tensor(np.zeros(1, column.dtype)).dtype)

    @property
    def columns(self) -> slice | int:
        return slice(self.start, self.start + math.prod(self.shape)) if self.shape else self.start


def _reshaped(values: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return ops.cast(ops.reshape(values, (values.shape[0], *shape)), dtype)


class Table(nn.Cell):
    """`rows` rows of `columns`. A row lies in one piece of memory, so a random read misses the cache once."""

    def __init__(self, rows: int, columns: dict[str, Column]) -> None:
        super().__init__()
        plain = {name: column for name, column in columns.items() if not (column.pixels or column.exact)}
        starts = list(itertools.accumulate((column.floats for column in plain.values()), initial=0))
        self.places = tuple(map(_Place.of, plain, starts, plain.values()))
        self.floats = zeros((rows, starts[-1]))
        integers = {name: _IntegerColumn(rows, column) for name, column in columns.items() if column.exact}
        images = {name: _ImageColumn(rows, column) for name, column in columns.items() if column.pixels}
        self.integers, self.images = (nn.CellList(list(each.values())) for each in (integers, images))
        self.other_names = (*images, *integers)

    def _others(self) -> Iterator[tuple[str, Any]]:
        return zip(self.other_names, (*self.images, *self.integers), strict=True)

    def write(self, rows: Tensor, fields: Fields) -> None:
        """Put `fields` [N, ...] into the int32 `rows` [N]. Fields without a column are left out."""
        pieces = []
        for are_scalars, places in itertools.groupby(self.places, lambda place: not place.shape):
            values = [_reshaped(fields[x.name], () if are_scalars else (-1,), ms.float32) for x in places]
            pieces += [ops.stack(values, 1)] if are_scalars else values  # one operator for all of them
        ops.scatter_update(self.floats, rows, ops.concat(pieces, 1))
        for name, column in self._others():
            column.write(rows, fields[name])

    def read(self, rows: Tensor) -> Fields:
        """The fields [N, ...] of the int32 `rows` [N]."""
        whole = ops.gather(self.floats, rows, 0)
        fields = {x.name: _reshaped(whole[:, x.columns], x.shape, x.dtype) for x in self.places}
        return fields | {name: column.read(rows) for name, column in self._others()}

    def place(self, name: str) -> int:
        """Where a field begins in a row of `floats`."""
        return next(place.start for place in self.places if place.name == name)

    def change(self, name: str, function: Callable[[np.ndarray], np.ndarray]) -> None:
        """From Python: apply `function`, which keeps 0 as it is, to a scalar field of every row."""
        rows, place = np.require(self.floats.asnumpy(), requirements="W"), self.place(name)
        used = np.flatnonzero(rows[:, place])  # a row that was never written takes no memory
        rows[used, place] = function(rows[used, place])
        if ms.get_context("device_target") != "CPU":  # `rows` is a copy there
            write(self.floats, rows)


class _IntegerColumn(nn.Cell):
    def __init__(self, rows: int, column: Column) -> None:
        super().__init__()
        self.values = zeros((rows, *column.shape), np.int32)

    def write(self, rows: Tensor, values: Tensor) -> None:
        ops.scatter_update(self.values, rows, _reshaped(values, self.values.shape[1:], ms.int32))

    def read(self, rows: Tensor) -> Tensor:
        return ops.gather(self.values, rows, 0)


class _ImageColumn(nn.Cell):
    """Observations with pixels, which are kept as uint8, and perhaps other numbers after them."""

    def __init__(self, rows: int, column: Column) -> None:
        super().__init__()
        self.split = column.pixels
        self.pixels = zeros((rows, column.pixels) if column.floats else (rows, *column.shape), np.uint8)
        self.rest = zeros((rows, column.floats)) if column.floats else None

    def write(self, rows: Tensor, obs: Tensor) -> None:
        if self.rest is not None:
            ops.scatter_update(self.rest, rows, obs[:, self.split :])
            obs = obs[:, : self.split]
        ops.scatter_update(self.pixels, rows, _reshaped(obs, self.pixels.shape[1:], ms.uint8))

    def read(self, rows: Tensor) -> Tensor:
        pixels = ops.gather(self.pixels, rows, 0)
        if self.rest is None:
            return pixels
        return ops.concat((pixels.astype(ms.float32), ops.gather(self.rest, rows, 0)), 1)
