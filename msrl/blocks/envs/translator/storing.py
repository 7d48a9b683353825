"""What a program has changed, back into Python's own objects. Those that it has made are made there too."""

import collections
import ctypes
import struct
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.contents import memory_owner
from msrl.blocks.envs.translator.loading import Image, Layout, format_of
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.objects import DICTS, MISSING, SETS, entries_of
from msrl.blocks.envs.translator.types import Array, Bundle, Constant, Node, Number, Type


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
    (container.update if isinstance(container, (*DICTS, *SETS)) else container.extend)(items)


class Store:
    """`others` are the images that this one's objects may have taken parts of."""

    def __init__(self, image: Image, *others: Image) -> None:
        self._image, self._layouts = image, image.layouts
        self._objects = collections.ChainMap({}, image.originals, *(other.originals for other in others))

    def run(self) -> None:
        for value, layout, address in self._image.written:
            self._fill(value, layout, address, is_new=False)

    def _value(self, held: Type, words: Sequence[Any]) -> Any:
        atom: Any = held.atoms[0]
        if held.is_union:
            atom = next(each for each in held.atoms if self._layouts.tags.get(each.key) == words[0])
            words = [words[place] for place in held.places(atom)]
        kind = type(atom)
        if kind is Number:
            return atom.pytype(words[0])
        if kind is Constant:
            return atom.value
        if kind is Bundle:
            return _unbundled(atom, list(self._values(atom.items, words)))
        if (found := self._objects.get(words[0])) is not None:
            return found
        return self._array(atom, words[0]) if kind is Array else self._made(atom, words[0])

    def _values(self, types: Sequence[Type], words: Sequence[Any]) -> Iterator[Any]:
        start = 0
        for held in types:
            yield self._value(held, words[start : (start := start + len(held.kinds))])

    def _array(self, atom: Array, address: int) -> np.ndarray:
        base, data, is_writeable, _, _, *axes = _read(f"{at.AXES // at.WORD + 2 * atom.ndim}q", address)
        shape, strides = axes[::2], axes[1::2]
        if base == address:
            content = ctypes.string_at(data, atom.dtype.itemsize * int(np.prod(shape)))
            array = np.ndarray(shape, atom.dtype, content, 0, strides if content else None).copy("K")
        else:
            _, its_data, _, ndim = _read("4q", base)
            whole = self._objects[base] if base in self._objects else self._array(atom.viewed(ndim), base)
            array = view_of(whole, data - its_data, shape, strides)
            array.flags.writeable &= bool(is_writeable)
        self._objects[address] = array
        return array

    def _made(self, node: Node, address: int) -> Any:
        layout, kind = self._layouts.of(node), node.pytype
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
        length -= hidden
        words = _read(format_of(held.kinds) * length, first + hidden * len(held.kinds) * at.WORD)
        if len(held.atoms) == 1 and isinstance(held.atoms[0], Number):
            return list(map(held.atoms[0].pytype, words))
        return list(self._values([held] * length, words))

    def _fill(self, value: Any, layout: Layout, address: int, is_new: bool) -> None:
        if isinstance(value, list):
            value[_read("q", address + at.HIDDEN)[0] :] = self._items(layout, address)
            return None
        if layout.is_sequence:
            return replace_items(value, self._items(layout, address))
        words, node = layout.packing.unpack(ctypes.string_at(address, layout.packing.size)), layout.node
        start, is_whole, entries = 1, is_new or node.pytype in (*DICTS, *SETS), []
        for name, slot in layout.fields:
            stamp, end = words[start], start + 1 + len(slot.type.kinds)
            if is_whole or slot.written:
                entries.append((stamp, name, self._value(slot.type, words[start + 1 : end]) if stamp else MISSING))
            start = end
        if node.is_table:
            keys, values, _ = (column for _, _, column in entries)
            replace_items(value, keys if node.pytype in SETS else zip(keys, values, strict=True))
        elif node.pytype in DICTS:
            replace_items(value, [(name, x) for stamp, name, x in sorted(entries, key=lambda x: x[0]) if stamp])
        else:
            for _, name, found in entries:
                set_attribute(value, name, found)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """With none of its class's hooks. MISSING removes it."""
    if isinstance(entries := entries_of(owner), dict):
        entries.pop(name, None) if value is MISSING else entries.__setitem__(name, value)
    elif value is not MISSING:
        object.__setattr__(owner, name, value)
    elif entries.get(name, MISSING) is not MISSING:
        object.__delattr__(owner, name)


def _unbundled(atom: Bundle, items: list[Any]) -> Any:
    if issubclass(atom.pytype, tuple):
        return tuple.__new__(atom.pytype, items)
    if atom.pytype is str:
        return atom.about.format(*items)
    return atom.about.function if atom.pytype is types.FunctionType else atom.pytype(*items)
