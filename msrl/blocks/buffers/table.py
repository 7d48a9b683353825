"""Rows of named fields, packed so that one operator reads or writes them all."""

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import DTypeLike

from msrl.blocks.envs.spaces import ObservationSpec
from msrl.blocks.memory import require_memory
from msrl.blocks.policy import Fields
from msrl.blocks.state import zeros


@dataclass(frozen=True)
class Column:
    """One field of a row. Its first `pixels` elements are kept as uint8 and the others as float32."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    pixels: int = 0

    @classmethod
    def for_observations(cls, spec: ObservationSpec) -> "Column":
        return cls(spec.shape, spec.dtype, sum(map(math.prod, spec.images)))

    @property
    def floats(self) -> int:
        return math.prod(self.shape) - self.pixels


def row_bytes(columns: dict[str, Column]) -> int:
    return sum(column.pixels + 4 * column.floats for column in columns.values())


class Table(nn.Cell):
    """`rows` rows of `columns`. A row lies in one piece of memory, so a random read misses the cache once."""

    def __init__(self, rows: int, columns: dict[str, Column]) -> None:
        super().__init__()
        require_memory(rows * row_bytes(columns), f"A buffer of {rows:,} rows")
        layout, pixels, floats = [], 0, 0
        for name, column in columns.items():
            dtype = Tensor(np.zeros(1, column.dtype)).dtype
            spans = (pixels, pixels + column.pixels, floats, floats + column.floats)
            layout.append((name, (-1, *column.shape), dtype, *spans))
            pixels, floats = spans[1], spans[3]
        self.layout = tuple(layout)
        self.floats = zeros((rows, floats))
        self.pixels = zeros((rows, pixels), np.uint8) if pixels else None

    def write(self, rows: Tensor, fields: Fields) -> None:
        """Put `fields` [N, ...] into the int32 `rows` [N]. Fields without a column are left out."""
        pixels, floats = [], []
        for name, _, _, pixel_start, pixel_end, float_start, float_end in self.layout:
            flat = fields[name].reshape(rows.shape[0], -1)
            split = pixel_end - pixel_start
            if split:
                pixels.append(flat[:, :split].astype(ms.uint8))
            if float_end > float_start:
                floats.append((flat[:, split:] if split else flat).astype(ms.float32))
        ops.scatter_update(self.floats, rows, ops.concat(floats, 1))
        if pixels:
            ops.scatter_update(self.pixels, rows, ops.concat(pixels, 1))

    def read(self, rows: Tensor) -> Fields:
        """The fields [N, ...] of the int32 `rows` [N]."""
        floats = ops.gather(self.floats, rows, 0)
        pixels = None if self.pixels is None else ops.gather(self.pixels, rows, 0)
        fields = {}
        for name, shape, dtype, pixel_start, pixel_end, float_start, float_end in self.layout:
            parts = []
            if pixel_end > pixel_start:
                parts.append(pixels[:, pixel_start:pixel_end].astype(dtype))  # type: ignore[index]
            if float_end > float_start:
                parts.append(floats[:, float_start:float_end].astype(dtype))
            fields[name] = (parts[0] if len(parts) == 1 else ops.concat(parts, 1)).reshape(shape)
        return fields
