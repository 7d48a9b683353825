"""How the values of each type lie in memory, once a translation has settled.

Python's objects are read and written at every call of a program, so each type gets functions of its own:
a Reader takes an Image and a value, and gives its words; a Maker takes a Store and words, and gives a value.
"""

import itertools
import struct
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from msrl.blocks.envs.translator import objects
from msrl.blocks.envs.translator.machine.layout import SEQUENCE_WORDS, WORD
from msrl.blocks.envs.translator.objects import DICTS, GENERATORS, SEQUENCES, SETS, atom_of
from msrl.blocks.envs.translator.types import (
    ITEM,
    Array,
    Atom,
    Bundle,
    Constant,
    Handle,
    Node,
    Number,
    Slot,
    Type,
)

Reader = Callable[[Any, Any], Sequence[Any]]
Maker = Callable[[Any, Sequence[Any]], Any]
_FIRST_SHOWN = 32


class Mismatch(Exception):
    """An object holds something that the program was not translated for."""


def format_of(kinds: str) -> str:
    """For `struct`."""
    return kinds.replace("i", "q").replace("f", "d")


class Field(NamedTuple):
    """A slot of a record. Its stamp is the word at `start`, and its value those after that until `end`."""

    name: Any
    slot: Slot
    read: Reader
    make: Maker
    start: int
    end: int


class Layout:
    """Of a node. It `is_fixed` if nothing in it is ever changed or made."""

    def __init__(self, node: Node) -> None:
        self.node, self.written, self.is_sequence = node, node.written, node.pytype in SEQUENCES
        self.is_fixed = False
        self.shown = _FIRST_SHOWN  # how many of a list's last items are loaded

    def complete(self, layouts: "Layouts") -> None:
        node, end = self.node, 1
        self.item = node.slots[ITEM].type if self.is_sequence and node.slots else Type()
        self.read_item, self.make_item = layouts.reader(self.item), layouts.maker(self.item)
        self.fields, self.unused = list[Field](), [name for name, x in node.slots.items() if not x.type.atoms]
        for name, slot in node.slots.items():
            if (held := slot.type).atoms and not self.is_sequence:
                start, end = end, end + 1 + len(held.kinds)
                self.fields.append(Field(name, slot, layouts.reader(held), layouts.maker(held), start, end))
        is_object = node.pytype not in (*SEQUENCES, *DICTS, *SETS, objects.Outside)
        has_closure = any(map(_is_closure, (atom for x in self.fields for atom in x.slot.type.within())))
        #: Whether its `__dict__` shows any change to it.
        self.is_plain_object = is_object and not (objects.has_slots(node.pytype) or has_closure)
        self.written_addresses = [
            (x.name, x.read, struct.Struct(format_of(x.slot.type.kinds)), (x.start + 1) * WORD)
            for x in self.fields
            if x.slot.written
            and not all(isinstance(y, Number | Constant) or _is_tuple(y) for y in x.slot.type.within())
        ]
        self.written_fields = [field for field in self.fields if field.slot.written]
        # Most fields hold the very number that they held last time, or in the last environment.
        self.names, self.last_words = [field.name for field in self.fields], [0] * end
        self.with_handles = {x.name for x in self.fields if Handle in map(type, x.slot.type.atoms)}
        self.last_values: list[Any] = [self] * len(self.fields)
        kinds = "i" + "".join("i" + field.slot.type.kinds for field in self.fields)
        self.packing = struct.Struct(format_of("i" * SEQUENCE_WORDS if self.is_sequence else kinds))


class Layouts:
    def __init__(self, tags: dict[Hashable, int]) -> None:
        self._tags, self._all = tags, dict[int, Layout]()

    def of(self, node: Node) -> Layout:
        if (layout := self._all.get(id(node := node.root))) is None:
            layout = self._all[id(node)] = Layout(node)
            layout.complete(self)
            is_container = node.pytype in (*SEQUENCES, *DICTS, *SETS)
            is_watchable = is_container or not (
                node.pytype is objects.Outside or objects.has_slots(node.pytype)
            )
            parts = (atom for slot in node.slots.values() for atom in slot.type.within())
            layout.is_fixed = (
                is_watchable and not (layout.written or node.is_made) and all(map(self.is_fixed, parts))
            )
        return layout

    def is_fixed(self, atom: Atom) -> bool:
        if isinstance(atom, Node):
            return self.of(atom).is_fixed
        return not (_is_closure(atom) or atom.pytype in GENERATORS or getattr(atom, "written", None))

    def _tag(self, atom: Atom) -> int:
        return self._tags.setdefault(atom.key, len(self._tags))

    def reader(self, held: Type) -> Reader:
        readers = {id(atom): self._atom_reader(atom) for atom in held.atoms}
        places = {id(atom): [0, *held.places(atom)] for atom in held.atoms}
        by_class = {atom.pytype: atom for atom in held.atoms if _goes_by_class(atom)}

        def read(image: Any, value: Any) -> Sequence[Any]:
            if (atom := by_class.get(type(value)) or atom_of(held, value)) is None:
                raise Mismatch
            words = readers[id(atom)](image, value)
            if not held.is_union:
                return words
            row = [0] * len(held.kinds)
            for place, word in zip(places[id(atom)], (self._tag(atom), *words), strict=True):
                row[place] = word
            return row

        return read

    def _atom_reader(self, atom: Any) -> Reader:
        if isinstance(atom, Number):
            convert = float if atom.kinds == "f" else int
            return lambda _, value: (convert(value),)
        if isinstance(atom, Constant):
            return lambda _, __: ()
        if isinstance(atom, Node):
            layout = self.of(atom)
            return lambda image, value: (image.node(layout, value),)
        if isinstance(atom, Array):
            written = atom.written
            return lambda image, value: (image.array(atom, written, value),)
        if not isinstance(atom, Bundle):
            return lambda image, value: (image.handle(value),)
        items = list(map(self.reader, atom.items))
        return lambda image, x: [
            w for read, part in zip(items, objects.parts_of(x), strict=True) for w in read(image, part)
        ]

    def maker(self, held: Type) -> Maker:
        if len(held.atoms) == 1:
            return self._atom_maker(held.atoms[0])
        members = {self._tag(atom): (self._atom_maker(atom), held.places(atom)) for atom in held.atoms}

        def make(store: Any, words: Sequence[Any]) -> Any:
            maker, places = members[words[0]]
            return maker(store, [words[place] for place in places])

        return make

    def _atom_maker(self, atom: Any) -> Maker:
        if isinstance(atom, Number):
            return lambda _, words: atom.pytype(words[0])
        if isinstance(atom, Constant):
            return lambda _, __: atom.value
        if not isinstance(atom, Bundle):
            return lambda store, words: store.object_at(words[0], atom)
        ends = list(itertools.accumulate((len(item.kinds) for item in atom.items), initial=0))
        items = list(zip(map(self.maker, atom.items), map(slice, ends, ends[1:]), strict=True))
        return lambda store, words: _unbundled(atom, [make(store, words[part]) for make, part in items])


def _unbundled(atom: Bundle, items: list[Any]) -> Any:
    if issubclass(atom.pytype, tuple):
        return tuple.__new__(atom.pytype, items)
    if atom.pytype is str:
        return atom.about.format(*items)
    return atom.about.function if atom.pytype is types.FunctionType else atom.pytype(*items)


def _goes_by_class(atom: Atom) -> bool:
    """Whether all values of its class are this atom."""
    if isinstance(atom, Node):
        return atom.pytype is not tuple and not atom.about
    return atom.pytype in (types.NoneType, *GENERATORS) or (
        isinstance(atom, Number) and atom.pytype not in (int, np.uint64)
    )


def _is_closure(atom: Atom) -> bool:
    return isinstance(atom, Bundle) and getattr(atom.about, "captured", ()) not in ((), ("__class__",))


def _is_tuple(atom: Atom) -> bool:
    return isinstance(atom, Bundle) and issubclass(atom.pytype, tuple)
