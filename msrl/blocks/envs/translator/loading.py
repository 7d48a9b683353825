"""Python's objects into a program's memory, as far as it uses them.

Arrays and random generators are not copied: the program works on their own memory. What it never changes or
makes is kept from one loading to the next, in `Tables`.
"""

import ctypes
import itertools
import operator
import struct
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.contents import memory_owner
from msrl.blocks.envs.translator import objects
from msrl.blocks.envs.translator.errors import Place, Refusal
from msrl.blocks.envs.translator.layouts import Layout, Layouts, Mismatch, format_of
from msrl.blocks.envs.translator.library.tables import index_of
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.objects import DICTS, GENERATORS, MISSING
from msrl.blocks.envs.translator.translation import Translation
from msrl.blocks.envs.translator.types import NUMBERS, Array, Type

Words = list[Any]
_MOST_UPDATES = 32  # between two loadings, since an update keeps the objects that have been dropped
_WITHOUT_PARTS = frozenset({*NUMBERS, str, type(None), type(np.dtype(int))})
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _are_same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))


class Chunks:
    """Memory that is handed out in order, and never moves."""

    def __init__(self) -> None:
        self.address = self.used = 0  # of the newest chunk, and the bytes of all
        self._all: list[Any] = []
        self._top = 0

    def clear(self) -> None:
        if len(self._all) > 1:
            self._all, self.address = [], 0
            self._add(self.used)
        self._top, self.used = at.CHUNK_WORDS, 0

    def _add(self, size: int) -> None:
        chunk = np.zeros(max(2 * size, 1024) // at.WORD + 8, np.int64)
        self.close()
        chunk[0], self.address, self._top = self.address, chunk.ctypes.data, at.CHUNK_WORDS
        self._all.append(chunk)

    def take(self, size: int) -> tuple[int, Any, int]:
        """The address of so many bytes, with the buffer and the offset to write them at."""
        if not self._all or self._top + size > self._all[-1].nbytes:
            self._add(max(size, self.used))
        top = self._top
        self._top, self.used = top + size, self.used + size
        return self.address + top, self._all[-1], top

    def close(self) -> None:
        if self._all:
            self._all[-1][at.CHUNK_END // at.WORD] = self.address + self._top


class Image:
    """Objects in memory. `originals` has each by its address."""

    def __init__(self, tables: "Tables | None") -> None:
        self.tables, self.chunks = tables, Chunks()
        self.clear()

    def clear(self) -> None:
        self.chunks.clear()
        self.originals: dict[int, Any] = {}
        self.written: list[tuple[Any, Layout, int]] = []  # with their addresses, parts before the whole
        self.changeable: dict[int, Place | None] = {}  # by id, all that the program may change, and where
        self._places: dict[int, tuple[Any, int]] = {}  # by id, a layout or an atom's key, and an address
        self._lent: dict[int, Any] = {}  # the arrays and bit generators that the program changes in place
        self._watched: list[Any] = []  # containers, or the attributes of objects
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._updates_left = _MOST_UPDATES

    def finish(self) -> None:
        """Once all is loaded."""
        self.chunks.close()
        self._before = [x.copy() if type(x) is np.ndarray else x.state for x in self._lent.values()]

    def undo(self) -> None:
        """Put arrays and generators back as they were when they were loaded."""
        for lent, before in zip(self._lent.values(), self._before, strict=True):
            np.copyto(lent, before) if type(lent) is np.ndarray else setattr(lent, "state", before)

    def note_stored(self) -> None:
        """Python's objects now hold what this does."""
        if self._updates_left:
            self._lengths, self._items = list(map(len, self._watched)), [*itertools.chain(*self._watched)]

    def _is_unchanged(self) -> bool:
        items = itertools.chain.from_iterable(self._watched)
        return list(map(len, self._watched)) == self._lengths and _are_same(items, self._items)

    def update(self) -> bool:
        """In place of a new loading, if Python has changed nothing since `note_stored`. Returns whether so.

        Only what the program has made needs loading, since its heap is about to be emptied.
        """
        if not (self._updates_left and self._items and self._is_unchanged()):
            return False
        self._updates_left, self._items = self._updates_left - 1, []
        for value, layout, address in self.written.copy():
            for name, read, packing, offset in layout.written_addresses:
                if name in value.__dict__:
                    words = packing.pack(*read(self, value.__dict__[name]))
                    ctypes.memmove(address + offset, words, len(words))
        return True

    def show_more(self, address: int) -> None:
        """Of the list there, and of all like it, from the next loading on."""
        self._places[id(self.originals[address])][0].shown *= 8

    def place(self, held: Type, words: Sequence[Any]) -> int:
        """The address of a copy of these words."""
        address, buffer, offset = self.chunks.take(len(words) * at.WORD)
        struct.pack_into(format_of(held.kinds), buffer, offset, *words)
        return address

    # Each of these loads an object, and gives its address.

    def handle(self, value: Any) -> int:
        address = id(value)
        if type(value) in GENERATORS:
            bits = value._bit_generator
            address = _capsule_pointer(bits.capsule, b"BitGenerator")
            self._lent[id(bits)], self.changeable[id(bits)] = bits, None
        self.originals[address] = value
        return address

    def array(self, atom: Array, written: Place | None, array: np.ndarray) -> int:
        if written and array.flags.writeable:
            self._lent[id(array)], self.changeable[id(memory_owner(array))] = array, written
        if atom.letters and not atom.letters.issuperset(np.unique(array)):
            raise Mismatch
        if known := self._places.get(id(array)) or (self.tables and self.tables._places.get(id(array))):
            return known[1]
        axes = [number for pair in zip(array.shape, array.strides, strict=True) for number in pair]
        address, buffer, offset = self.chunks.take(at.AXES + len(axes) * at.WORD)
        about = address, array.ctypes.data, array.flags.writeable, array.ndim, at.dtype_code(array.dtype)
        struct.pack_into(f"{len(about) + len(axes)}q", buffer, offset, *about, *axes)
        self.originals[address], self._places[id(array)] = array, (None, address)
        return address

    def node(self, layout: Layout, value: Any) -> int:
        if layout.is_fixed and self.tables:
            if id(value) in self._places:
                raise Mismatch
            return self.tables.node(layout, value)
        if known := self._places.get(id(value)) or (self.tables and self.tables._places.get(id(value))):
            if known[0] is not layout:  # the program takes it for two objects
                raise Mismatch
            return known[1]
        address, buffer, offset = self.chunks.take(layout.packing.size)
        self.originals[address], self._places[id(value)] = value, (layout, address)
        words = self._sequence(layout, value) if layout.is_sequence else self._record(layout, value)
        layout.packing.pack_into(buffer, offset, *words)
        self._note(layout, value, address)
        return address

    def _note(self, layout: Layout, value: Any, address: int) -> None:
        if layout.is_plain_object:
            self._watched.append(value.__dict__.values())
        else:
            self._updates_left = 0
        if layout.written and not isinstance(value, tuple):
            self.written.append((value, layout, address))
            self.changeable[id(value)] = layout.written

    def _sequence(self, layout: Layout, items: Any) -> Words:
        held, length, maxlen = layout.item, len(items), getattr(items, "maxlen", None)
        items = items[-layout.shown :] if layout.written and type(items) is list else items
        words = [word for item in items for word in layout.read_item(self, item)]
        address, buffer, offset = self.chunks.take(len(items) * len(held.kinds) * at.WORD)
        struct.pack_into(format_of(held.kinds) * len(items), buffer, offset, *words)
        first = address - (hidden := length - len(items)) * len(held.kinds) * at.WORD
        return [address, first, length, length, -1 if maxlen is None else maxlen, hidden]

    def _record(self, layout: Layout, value: Any) -> Words:
        node, stamps = layout.node, {}
        entries = objects.columns_of(value) if node.is_table else objects.entries_of(value)
        if node.is_table:
            entries["index"].extend(index_of(entries["keys"]))
        elif node.pytype in DICTS:
            stamps = {name: k for k, name in enumerate(value, 1)}
            if not stamps.keys() <= node.slots.keys():
                raise Mismatch
        get = entries.get
        for name in layout.unused:
            if get(name, MISSING) is not MISSING:
                raise Mismatch
        words, last = layout.last_words.copy(), layout.last_values.copy()
        for k, name in enumerate(layout.names):
            if (found := get(name, MISSING)) is not last[k]:
                _, slot, read, _, start, end = layout.fields[k]
                if found is MISSING and not (slot.may_lack or node.is_made):
                    raise Mismatch
                words[start:end] = [0] * (end - start) if found is MISSING else (1, *read(self, found))
                if type(found) in _WITHOUT_PARTS and name not in layout.with_handles:
                    layout.last_values[k], layout.last_words[start:end] = found, words[start:end]
        for field in layout.fields if stamps else ():
            words[0], words[field.start] = len(stamps), stamps.get(field.name, 0)
        return words


class Tables(Image):
    """The objects whose layout `is_fixed`, which all environments share."""

    def __init__(self) -> None:
        self.generation = 0
        super().__init__(None)

    def clear(self) -> None:
        super().clear()
        self.generation += 1
        self._usual = 0  # bytes, after a first loading

    def _note(self, layout: Layout, value: Any, address: int) -> None:
        entries = value if layout.is_sequence or layout.node.is_table else objects.entries_of(value)
        for part in (entries, entries.values()) if isinstance(entries, dict) else (entries,):
            self._watched.append(part)
            self._lengths.append(len(part))
            self._items += part

    def refresh(self) -> None:
        """Start over if Python has changed any, or if many are no longer in use."""
        self._usual = self._usual or self.chunks.used
        if not self._is_unchanged() or self.chunks.used > 2 * self._usual + 2**16:
            self.clear()


def require_apart(outside: Image, images: Iterable[Image]) -> None:
    """Each environment may change only what is its own."""
    seen: set[int] = set()
    for image in (outside, *images):
        for shared in image.changeable.keys() & (image.changeable if image is outside else seen):
            place = image.changeable[shared]
            what = (
                "a global, a class attribute or a default argument"
                if image is outside
                else "shared by several environments"
            )
            raise Refusal(
                f"{'it changes something' if place else 'it draws from a generator'} that is {what}",
                "Give each environment its own, in __init__." if place else "Draw from self.np_random.",
                place,
            )
        seen.update(image.changeable)


class OutsideImage(Image):
    """The globals and class attributes. Most are functions and numbers, which need no second reading."""

    def __init__(self, tables: Tables, layouts: Layouts, translation: Translation) -> None:
        super().__init__(tables)
        self._outside, self._layout = translation.outside, layouts.of(translation.outside_node)
        atoms = (atom for field in self._layout.fields for atom in field.slot.type.within())
        self._is_fixed = all(map(layouts.is_fixed, atoms))
        self._values: list[Any] = []
        self.address = self._generation = 0

    def refresh(self) -> None:
        assert self.tables is not None
        values = [read() for read in self._outside.readers.values()]
        values += [each.__code__ for each in values if type(each) is FunctionType]  # a notebook may reload it
        is_same = (
            self._is_fixed and self._generation == self.tables.generation and _are_same(values, self._values)
        )
        if not is_same:
            self.clear()
            self._generation = 0
            self.address = self.node(self._layout, self._outside)
            self._values, self._generation = values, self.tables.generation
