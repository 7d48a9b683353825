"""Named arrays as raw bytes in one file, without their stretches of zeros.

A replay buffer can be gigabytes that the system has not backed with memory yet. Bytes stream straight from
and to the arrays, and zeros are neither written to the file nor written back over zeros.
"""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from msrl.blocks.storage.disk import DamagedError, sync

_BLOCK = 1 << 20

#: For each array, in the file's order: dtype, shape and the [start, stop) byte ranges that are stored.
Index = dict[str, dict[str, Any]]


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _blocks(data: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, data[start : start + _BLOCK]) for start in range(0, data.size, _BLOCK))


def _extents(data: np.ndarray) -> list[list[int]]:
    extents: list[list[int]] = []
    for start, block in _blocks(data):
        if not np.count_nonzero(block):
            continue
        if extents and extents[-1][1] == start:
            extents[-1][1] += block.size
        else:
            extents.append([start, start + block.size])
    for extent in extents:
        tail = max(extent[0], extent[1] - _BLOCK)
        extent[1] = tail + len(data[tail : extent[1]].tobytes().rstrip(b"\0"))
    return extents


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> tuple[Index, dict[str, int]]:
    """Write and sync `path`. Returns its index, and what `checksum` will give for it."""
    index: Index = {}
    size = crc = 0
    with path.open("wb") as file:
        for name, array in arrays.items():
            data = _bytes(array)
            extents = _extents(data)
            index[name] = {"dtype": array.dtype.str, "shape": list(array.shape), "extents": extents}
            for start, stop in extents:
                for _, block in _blocks(data[start:stop]):
                    size += file.write(block.data)
                    crc = zlib.crc32(block.data, crc)
    sync(path)
    return index, {"bytes": size, "crc32": crc}


def checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def read_array(file: BinaryIO, entry: dict[str, Any], array: np.ndarray) -> None:
    """Fill the contiguous `array` from the file's position. Arrays are read in the order of the index."""
    data, filled = _bytes(array), 0
    for start, stop in [*entry["extents"], (data.size, data.size)]:
        for _, block in _blocks(data[filled:start]):
            if np.count_nonzero(block):
                block[:] = 0
        if file.readinto(data[start:stop].data) != stop - start:  # type: ignore[attr-defined]
            raise DamagedError(f"{file.name} changed while it was being read. Load it again.")
        filled = stop
