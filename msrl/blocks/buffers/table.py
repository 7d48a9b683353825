"""Rows of named fields, packed so that one operator reads or writes them all."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import DTypeLike

from msrl.blocks.envs.spaces import ObservationSpec
from msrl.blocks.policy import Fields
from msrl.blocks.schema import StepField
from msrl.blocks.state import write, zeros


class _MakeDict(ops.Primitive):
    """`dict(zip(keys, values))`, which does not compile. The operator alone does not run eagerly."""

    def __call__(self, keys: tuple[str, ...], values: tuple[Tensor, ...]) -> Fields:
        return dict(zip(keys, values, strict=True))


_make_dict = _MakeDict("make_dict")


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


def _as_float(fields: Fields, shape: tuple[int, ...], name: str) -> Tensor:
    return ops.cast(ops.reshape(fields[name], fields[name].shape[:1] + shape), ms.float32)


def _side_by_side(fields: Fields, names: tuple[str, ...]) -> Tensor:
    """One field of any shape, or several scalar ones, as float32 [N, width]."""
    if len(names) == 1:
        return _as_float(fields, (-1,), names[0])
    return ops.stack(tuple(map(ops.partial(_as_float, fields, ()), names)), 1)


def _piece(rows: Tensor, start: int, width: int, shape: tuple[int, ...]) -> Tensor:
    """The columns of one field. A scalar's axis is dropped by the same operator."""
    end = (rows.shape[0], start + width)
    return ops.strided_slice(rows, (0, start), end, (1, 1), shrink_axis_mask=2 if shape == (-1,) else 0)


def _restored(flat: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return ops.cast(ops.reshape(flat, shape), dtype)


class Table(nn.Cell):
    """`rows` rows of `columns`. A row lies in one piece of memory, so a random read misses the cache once."""

    def __init__(self, rows: int, columns: dict[str, Column]) -> None:
        super().__init__()
        plain = {name: column for name, column in columns.items() if not (column.pixels or column.exact)}
        self.names = tuple(plain)
        # Scalars that are neighbours are written together, which saves an operator for each.
        runs = itertools.groupby(plain, lambda name: plain[name].shape and name)
        self.groups = tuple(tuple(names) for _, names in runs)
        self.widths = tuple(column.floats for column in plain.values())
        self.starts = tuple(itertools.accumulate(self.widths[:-1], initial=0))
        self.shapes = tuple((-1, *column.shape) for column in plain.values())
        self.dtypes = tuple(Tensor(np.zeros(1, column.dtype)).dtype for column in plain.values())
        self.floats = zeros((rows, sum(self.widths)))
        self.integer_names = tuple(name for name, column in columns.items() if column.exact)
        self.integers = nn.CellList([_IntegerColumn(rows, columns[name]) for name in self.integer_names])
        self.image_names = tuple(name for name, column in columns.items() if column.pixels)
        self.images = nn.CellList([_ImageColumn(rows, columns[name]) for name in self.image_names])

    def write(self, rows: Tensor, fields: Fields) -> None:
        """Put `fields` [N, ...] into the int32 `rows` [N]. Fields without a column are left out."""
        pieces = tuple(map(ops.partial(_side_by_side, fields), self.groups))
        ops.scatter_update(self.floats, rows, ops.concat(pieces, 1))
        for i in range(len(self.image_names)):
            self.images[i].write(rows, fields[self.image_names[i]])
        for i in range(len(self.integer_names)):
            self.integers[i].write(rows, fields[self.integer_names[i]])

    def read(self, rows: Tensor) -> Fields:
        """The fields [N, ...] of the int32 `rows` [N]."""
        whole = ops.gather(self.floats, rows, 0)
        pieces = tuple(map(ops.partial(_piece, whole), self.starts, self.widths, self.shapes))
        values = tuple(map(_restored, pieces, self.shapes, self.dtypes))
        fields = _make_dict(self.names, values)
        for i in range(len(self.image_names)):
            fields[self.image_names[i]] = self.images[i].read(rows)
        for i in range(len(self.integer_names)):
            fields[self.integer_names[i]] = ops.gather(self.integers[i].values, rows, 0)
        return fields

    def place(self, name: str) -> int:
        """Where a field begins in a row of `floats`."""
        return int(self.starts[self.names.index(name)])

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
        ops.scatter_update(self.values, rows, _restored(values, (-1,) + self.values.shape[1:], ms.int32))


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
        ops.scatter_update(self.pixels, rows, _restored(obs, (-1,) + self.pixels.shape[1:], ms.uint8))

    def read(self, rows: Tensor) -> Tensor:
        pixels = ops.gather(self.pixels, rows, 0)
        if self.rest is None:
            return pixels
        return ops.concat((pixels.astype(ms.float32), ops.gather(self.rest, rows, 0)), 1)
