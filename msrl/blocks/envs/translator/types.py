"""What a variable may hold. A Type is a union of atoms, each of which is one of Python's exact types.

A value is a row of words, and `kinds` has a letter for each: "i" for an int64 and "f" for a float64. A union
begins with a tag that names its atom, and then has room for the integers and for the floats of any.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Place, Refusal
from msrl.blocks.envs.translator.machine.layout import WORD

_INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
FLOATS = frozenset({float, np.float32, np.float64})
BOOLS = frozenset({bool, np.bool_})
NUMBERS = frozenset({int, *_INTEGERS, *FLOATS, *BOOLS})
LARGEST = 2**63 - 1
_MOST_ATOMS, _MOST_WORDS = 12, 200


class Atom:
    """Atoms with the same `key` are merged in a union."""

    key: Any
    pytype: Any
    kinds = "i"
    ndim = 0  # of an array

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def merged(self, other: Any) -> "Atom":
        return self


def constant_key(value: Any) -> Any:
    return Constant, type(value), repr(value) if type(value) in FLOATS else value


class Constant(Atom):
    """A value that never changes: None, a string, a member of an enum, a class, a literal number."""

    kinds = ""

    def __init__(self, value: Any) -> None:
        self.value, self.pytype, self.key = value, type(value), constant_key(value)


class Number(Atom):
    """All integers and booleans are held as int64, and float32 as float64."""

    def __init__(self, pytype: type) -> None:
        self.key = self.pytype = pytype
        self.kinds = "f" if pytype in FLOATS else "i"


class Handle(Atom):
    """An object that stays in Python. A random generator can be drawn from, and any other only passed on."""

    def __init__(self, pytype: type) -> None:
        self.pytype, self.key = pytype, (Handle, pytype)


class Bundle(Atom):
    """Immutable, with its `items` side by side: a tuple, a range, a slice, a function, a bound method."""

    def __init__(self, pytype: type, items: "tuple[Type, ...]", about: Any = None) -> None:
        self.pytype, self.items, self.about = pytype, items, about
        self.key, self.kinds = (pytype, about, len(items)), "".join(item.kinds for item in items)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key and self.items == other.items)

    __hash__ = Atom.__hash__

    def merged(self, other: "Bundle") -> "Bundle":
        return Bundle(self.pytype, tuple(map(Type.__or__, self.items, other.items)), self.about)


class Array(Atom):
    """`origins` are the slots whose arrays it may be a view of. An array of text has only these `letters`."""

    pytype = np.ndarray

    def __init__(
        self, dtype: Any, ndim: int, origins: "frozenset[Slot]" = frozenset(), letters: Any = frozenset()
    ) -> None:
        self.dtype, self.ndim, self.origins, self.letters = np.dtype(dtype), ndim, origins, letters
        self.key = Array, self.dtype, ndim

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key and (self.origins, self.letters) == (other.origins, other.letters))

    __hash__ = Atom.__hash__

    def merged(self, other: "Array") -> "Array":
        return Array(self.dtype, self.ndim, self.origins | other.origins, self.letters | other.letters)

    def viewed(self, ndim: int) -> "Array":
        return Array(self.dtype, ndim, self.origins, self.letters)

    @property
    def written(self) -> Place | None:
        places = (slot.arrays_written for slot in self.origins if slot.arrays_written)
        return min(places, key=str, default=None)


class Type:
    """With no atoms, it is that of what never gets a value, such as an item of a list that stays empty."""

    def __init__(self, *atoms: Atom) -> None:
        self.atoms, self.by_key = atoms, {atom.key: atom for atom in atoms}
        self.is_union = len(atoms) > 1
        self.integers = max((atom.kinds.count("i") for atom in atoms), default=0)
        floats = max((atom.kinds.count("f") for atom in atoms), default=0)
        self.kinds = (
            atoms[0].kinds if len(atoms) == 1 else "i" * (self.is_union + self.integers) + "f" * floats
        )
        if (
            sum(not isinstance(atom, Constant) for atom in atoms) > _MOST_ATOMS
            or len(self.kinds) > _MOST_WORDS
        ):
            raise Refusal("a value here keeps changing its type", "Use a list for what grows.")

    def __eq__(self, other: Any) -> bool:
        return self is other or self.by_key == other.by_key

    def __or__(self, other: "Type") -> "Type":
        """The union. Two lists, dicts or objects that meet in it get one layout from then on."""
        if self is other or not (self.atoms and other.atoms):
            return self if self.atoms else other
        atoms = (*self.atoms, *other.atoms)
        if len(self.by_key.keys() | other.by_key.keys()) > 1:
            atoms = tuple(Number(x.pytype) if _is_literal_number(x) else x for x in atoms)
        merged: dict[Hashable, Atom] = {}
        for atom in atoms:
            merged[atom.key] = merged[atom.key].merged(atom) if atom.key in merged else atom
        return self if merged == self.by_key else Type(*merged.values())

    def places(self, atom: Atom) -> list[int]:
        """Which of its words hold those of `atom`."""
        if not self.is_union:
            return list(range(len(atom.kinds)))
        free = {"i": iter(range(1, 1 + self.integers)), "f": iter(range(1 + self.integers, len(self.kinds)))}
        return [next(free[kind]) for kind in atom.kinds]

    def within(self) -> Iterator[Atom]:
        """Its atoms, and those in its bundles."""
        for atom in self.atoms:
            yield atom
            for item in getattr(atom, "items", ()):
                yield from item.within()


NOTHING = Type()


def _is_literal_number(atom: Atom) -> bool:
    if not isinstance(atom, Constant) or atom.pytype not in NUMBERS:
        return False
    if atom.pytype not in FLOATS and abs(int(atom.value)) > LARGEST:
        raise Refusal(f"{atom.value} does not fit in 64 bits")
    return True


@dataclass(eq=False)
class Slot:
    """An attribute, a dict's entry, or all the items of a list. The places are of code that changes it."""

    type: Type = field(default_factory=Type)
    may_lack: bool = False
    written: Place | None = None
    arrays_written: Place | None = None


@dataclass
class Revision:
    """Counts the changes to all that a translation has assumed. It is repeated until there are none."""

    count: int = 0

    def set(self, owner: Any, name: str, value: Any) -> None:
        """For a flag or a place, which keeps its first value."""
        if value and not getattr(owner, name):
            setattr(owner, name, value)
            self.count += 1

    def widen(self, slot: Slot, given: Type, keeps_bools: bool = False) -> None:
        """Let `slot` hold `given`. A number there is no constant, so that changing it compiles nothing."""
        wider = slot.type | _for_slot(given, slot, keeps_bools)
        wider = slot.type | wider  # joining nodes that hold each other may have widened it meanwhile
        if wider != slot.type:
            slot.type = wider
            self.count += 1


def _for_slot(given: Type, slot: Slot, keeps_bools: bool) -> Type:
    result = NOTHING
    for atom in given.atoms:
        if _is_literal_number(atom) and not (keeps_bools and atom.pytype is bool):
            atom = Number(atom.pytype)
        elif isinstance(atom, Array):
            atom = Array(atom.dtype, atom.ndim, atom.origins | {slot}, atom.letters)
        elif isinstance(atom, Bundle) and atom.pytype is str:  # formatted text is never read back
            result |= Type(Handle(str))
        elif isinstance(atom, Bundle) and (issubclass(atom.pytype, tuple) or atom.about is None):
            atom = Bundle(atom.pytype, tuple(_for_slot(item, slot, keeps_bools) for item in atom.items))
        elif isinstance(atom, Bundle):  # a function's defaults stay constants, and its arrays are followed
            items = (_for_slot(x, slot, True) if x.kinds else x for x in atom.items)
            atom = Bundle(atom.pytype, tuple(items), atom.about)
        result |= Type(atom)
    return result


class Column(list[Any]):
    """The keys, the values or the hash index of a table."""


ITEM = "item"
COLUMNS = ("keys", "values", "index")


class Node(Atom):
    """Mutable objects that have one layout, and are held by address. `root` stands for all that were merged.

    A sequence (a list, a deque, or a tuple of no fixed length) has the one slot ITEM. An object has one for
    each attribute that the code uses, and a dict one for each key. A set, or a dict whose keys are not all
    strings or enums, `is_table`, and has COLUMNS.
    """

    def __init__(self, pytype: type, revision: Revision, about: Any = None) -> None:
        self.pytype, self.about, self.key = pytype, about, (Node, pytype, about)
        self.slots: dict[Any, Slot] = {}
        self.samples: dict[int, Any] = {}  # the objects in Python that have it
        self.is_made = self.is_table = False  # `is_made`: whether the program makes any
        self._revision, self._merged_into = revision, self

    @property
    def root(self) -> "Node":
        node = self
        while node._merged_into is not node:
            node = node._merged_into
        self._merged_into = node
        return node

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Node) and self.root is other.root

    __hash__ = Atom.__hash__

    def merged(self, other: "Node") -> "Node":
        kept, gone, revision = self.root, other.root, self._revision
        if kept is gone:
            return kept
        if kept.is_table or gone.is_table:
            kept.become_table()
            gone.become_table()
        gone._merged_into = kept
        revision.count += 1
        kept.samples |= gone.samples
        kept.is_made |= gone.is_made
        for name, slot in list(gone.slots.items()):
            own = kept.root.slots.setdefault(name, slot)
            own.may_lack, own.written = own.may_lack or slot.may_lack, own.written or slot.written
            revision.widen(own, slot.type, keeps_bools=True)
        return kept.root

    def become_table(self) -> None:
        if self.is_table:
            return
        entries, self.is_table = self.slots, True
        self._revision.count += 1
        columns = {name: Node(Column, self._revision) for name in COLUMNS}
        self.slots = {name: Slot(Type(column)) for name, column in columns.items()}
        keys, values, index = (column.slots.setdefault(ITEM, Slot()) for column in columns.values())
        index.type = Type(Number(int))
        for key, slot in entries.items():
            self._revision.widen(keys, Type(Constant(key)))
            self._revision.widen(values, slot.type)

    @property
    def written(self) -> Place | None:
        """Code that changes one of these objects, other than one that it has just made."""
        if self.is_table:
            return next(filter(None, (slot.type.atoms[0].root.written for slot in self.slots.values())), None)  # type: ignore[attr-defined]
        return next((slot.written for slot in self.slots.values() if slot.written), None)

    def offsets(self) -> dict[Any, int]:
        """Of a record's slots, in bytes, and under None its size.

        A slot begins with a stamp, which is 0 while it has no value. A dict stamps its entries in the order
        of their coming, and keeps the last stamp in its first word.
        """
        offsets, end = {}, WORD
        for name, slot in self.slots.items():
            if slot.type.atoms:
                offsets[name], end = end, end + (1 + len(slot.type.kinds)) * WORD
        return offsets | {None: end}
