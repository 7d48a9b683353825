"""What a program has changed, back into Python's own objects. Those that it has made are made there too."""

import collections
import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.contents import memory_owner
from msrl.blocks.envs.translator.layouts import Layout, Layouts, format_of
from msrl.blocks.envs.translator.loading import Image
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.objects import DICTS, MISSING, SETS, entries_of
from msrl.blocks.envs.translator.types import Array, Node, Number


def _read(packing: str, address: int) -> tuple[Any, ...]:
    return struct.unpack(packing, ctypes.string_at(address, struct.calcsize(packing)))


def view_of(array: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Of the memory around `array`, from `offset` bytes after its first element."""
    owner = memory_owner(array)
    if 0 in shape:
        return np.zeros(shape, array.dtype)
    start = array.ctypes.data - owner.ctypes.data + offset
    return np.ndarray(shape, array.dtype, owner.ravel("K"), start, strides)


def replace_items(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


class Store:
    """`others` are the images that this one's objects may have taken parts of."""

    def __init__(self, layouts: Layouts, image: Image, *others: Image) -> None:
        self._layouts, self._image, self._others = layouts, image, others
        self._objects = dict(image.originals)

    def run(self) -> None:
        for value, layout, address in self._image.written:
            self._fill(value, layout, address, is_new=False)
        self._image.note_stored()

    def object_at(self, address: int, atom: Any) -> Any:
        if (found := self._objects.get(address)) is not None:
            return found
        for other in self._others:
            if address in other.originals:
                return other.originals[address]
        return self._array(atom, address) if isinstance(atom, Array) else self._made(atom, address)

    def _array(self, atom: Array, address: int) -> np.ndarray:
        base, data, is_writeable, _, _, *axes = _read(f"{at.AXES // at.WORD + 2 * atom.ndim}q", address)
        shape, strides = axes[::2], axes[1::2]
        array: np.ndarray
        if base == address:
            content = ctypes.string_at(data, atom.dtype.itemsize * math.prod(shape))
            array = np.ndarray(shape, atom.dtype, content, 0, strides if content else None).copy("K")
        else:
            _, its_data, _, ndim = _read("4q", base)
            whole = self.object_at(base, atom.viewed(ndim))
            array = view_of(whole, data - its_data, shape, strides)
            array.flags.writeable &= bool(is_writeable)
        self._objects[address] = array
        return array

    def _made(self, node: Node, address: int) -> Any:
        layout, kind = self._layouts.of(node), node.pytype
        value: Any
        if kind is tuple:
            return self._objects.setdefault(address, tuple(self._items(layout, address)))
        if kind is collections.deque:
            (maxlen,) = _read("q", address + at.MAXLEN)
            value = kind((), None if maxlen < 0 else maxlen)
        else:
            value = kind(node.about) if node.about else kind.__new__(kind)
        self._objects[address] = value
        self._fill(value, layout, address, is_new=True)
        return value

    def _items(self, layout: Layout, address: int) -> Sequence[Any]:
        """But for the hidden ones."""
        (_, first, length, _, _, hidden), held = _read("6q", address), layout.item
        length, width = length - hidden, len(held.kinds)
        words = _read(format_of(held.kinds) * length, first + hidden * width * at.WORD)
        if len(held.atoms) == 1 and isinstance(held.atoms[0], Number):
            return list(map(held.atoms[0].pytype, words))
        return [layout.make_item(self, words[k * width : (k + 1) * width]) for k in range(length)]

    def _fill(self, value: Any, layout: Layout, address: int, is_new: bool) -> None:
        if isinstance(value, list):
            value[_read("q", address + at.HIDDEN)[0] :] = self._items(layout, address)
            return None
        if layout.is_sequence:
            return replace_items(value, self._items(layout, address))
        words, node = layout.packing.unpack(ctypes.string_at(address, layout.packing.size)), layout.node
        if not (node.is_table or node.pytype in DICTS):
            for name, _, _, make, start, end in layout.fields if is_new else layout.written_fields:
                set_attribute(value, name, make(self, words[start + 1 : end]) if words[start] else MISSING)
            return None
        present = sorted(
            (field for field in layout.fields if words[field.start]), key=lambda x: words[x.start]
        )
        entries = {name: make(self, words[start + 1 : end]) for name, _, _, make, start, end in present}
        if not node.is_table:
            return replace_items(value, entries)
        keys, values = entries["keys"], entries["values"]
        return replace_items(value, keys if node.pytype in SETS else zip(keys, values, strict=True))


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` of its class. MISSING removes it."""
    if value is not MISSING:
        object.__setattr__(owner, name, value)
    elif entries_of(owner).get(name, MISSING) is not MISSING:
        object.__delattr__(owner, name)
