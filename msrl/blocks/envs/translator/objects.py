"""Python's own objects as atoms: which one a value is, and what a set of values needs."""

import collections
import enum
import functools
import inspect
import logging
import re
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.contents import memory_owner
from msrl.blocks.envs.translator.machine.layout import MOST_AXES
from msrl.blocks.envs.translator.rules import RULES
from msrl.blocks.envs.translator.types import (
    COLUMNS,
    FLOATS,
    ITEM,
    LARGEST,
    NOTHING,
    NUMBERS,
    Array,
    Atom,
    Bundle,
    Column,
    Constant,
    Handle,
    Node,
    Revision,
    Slot,
    Type,
    constant_key,
)

MISSING: Any = inspect.Parameter.empty  # an attribute or a variable without a value
SEQUENCES = (list, collections.deque, tuple, Column)
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
SETS = (set, frozenset)
GENERATORS = (np.random.Generator, np.random.RandomState)
NAMES = (str, bytes, enum.Enum)  # as keys of a dict, each of these has a slot
_DESCRIPTORS = (
    *(property, staticmethod, classmethod, functools.cached_property),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_CONSTANTS = (
    *(*NAMES, *_DESCRIPTORS, type, types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(types.ModuleType, types.BuiltinFunctionType, types.UnionType, types.GenericAlias, logging.Logger),
    *(np.dtype, np.ufunc, np.iinfo, np.finfo, type(np.sum)),
)
HEAP_TYPE = 1 << 9  # in the `__flags__` of a class that Python code can change
_LONGEST_BUNDLE, _MOST_NAMES, _LONGEST_LABEL = 16, 64, 40


@dataclass(frozen=True)
class Definition:
    """A function's code. Its bundle holds the variables that it has `captured`, and then its `defaults`.

    One that is defined within the program has its `syntax`, and finds variables in the call `home`.
    """

    identity: tuple[int, int]
    function: Any = field(compare=False)  # or the one around it
    captured: tuple[str, ...]
    defaults: tuple[str, ...]
    syntax: Any = field(default=None, compare=False)
    home: int | None = None


class Outside:
    """The globals and class attributes that a program reads, as the attributes of one object."""

    def __init__(self) -> None:
        self.readers: dict[Hashable, Callable[[], Any]] = {}

    def get(self, name: Hashable, _: Any) -> Any:
        return self.readers[name]()


def _defaults(function: Any) -> dict[str, Any]:
    names, given = function.__code__.co_varnames[: function.__code__.co_argcount], function.__defaults__ or ()
    return dict(zip(names[len(names) - len(given) :], given, strict=False)) | (function.__kwdefaults__ or {})


def _in_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def parts_of(value: Any) -> Iterable[Any]:
    """The items of a value that is a Bundle."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.FunctionType):
        return (*map(_in_cell, value.__closure__ or ()), *_defaults(value).values())
    return (value.__func__, value.__self__) if callable(value) else (value.start, value.stop, value.step)


def _function_key(function: Any) -> Hashable:
    if function in RULES:
        return constant_key(function)
    code, defaults = function.__code__, tuple(_defaults(function))
    about = Definition((id(code), id(function.__globals__)), function, code.co_freevars, defaults)
    return types.FunctionType, about, len(code.co_freevars) + len(defaults)


def _array_key(array: np.ndarray) -> Hashable:
    dtype, owner = array.dtype, memory_owner(array)
    is_plain = dtype.type in NUMBERS or dtype.str[1:] in ("S1", "U1")
    is_dense = owner.flags.forc or np.shares_memory(owner, owner.ravel("K"))
    if is_plain and is_dense and dtype.isnative and array.flags.aligned and array.ndim <= MOST_AXES:
        return Array, dtype, array.ndim
    return Handle, np.ndarray


def is_plain_class(kind: type) -> bool:
    """Whether all that its objects hold is in their attributes."""
    in_c = (
        base for base in kind.__mro__[:-1] if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
    is_table = kind.__module__.partition(".")[0] in ("pandas", "polars", "xarray")
    return kind is types.SimpleNamespace or bool(
        kind.__flags__ & HEAP_TYPE and not any(in_c) and not is_table
    )


@functools.lru_cache(1024)
def _key_function(kind: Any) -> Callable[[Any], Hashable]:
    if kind in (int, np.uint64):
        return lambda value: kind if -LARGEST <= int(value) <= LARGEST else (Handle, kind)
    if kind in NUMBERS:
        return lambda _: kind
    if issubclass(kind, _CONSTANTS):
        return constant_key
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return lambda x: (
            (Node, kind, None) if kind is tuple and len(x) > _LONGEST_BUNDLE else (kind, None, len(x))
        )
    if kind is collections.defaultdict:
        return lambda x: (
            (Node, kind, x.default_factory) if type(x.default_factory) is type else (Handle, kind)
        )
    special: dict[type, Any] = {np.ndarray: _array_key, types.FunctionType: _function_key}
    if kind in special:
        return special[kind]
    key: Any = Handle, kind
    if kind in (range, slice, types.MethodType):
        key = kind, None, 2 if kind is types.MethodType else 3
    elif kind in (*SEQUENCES, *DICTS, *SETS) or is_plain_class(kind):
        key = Node, kind, None
    return lambda _: key


def key_of(value: Any) -> Any:
    kind: Any = type(value)
    return _key_function(kind)(value)


def atom_of(known: Type, value: Any) -> Atom | None:
    """The atom of `known` that `value` is, going by its outermost layer."""
    atoms, kind = known.by_key, type(value)
    if (atom := atoms.get(key_of(value))) is not None:
        return atom
    if kind in NUMBERS:
        return atoms.get(constant_key(value))
    return atoms.get((Node, tuple, None) if kind is tuple else (Handle, kind))


class _Attributes:
    """Of an object with `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any) -> Any:
        if isinstance(getattr(type(self._owner), name, None), types.MemberDescriptorType):
            return getattr(self._owner, name, default)
        return self.own().get(name, default)

    def own(self) -> dict[str, Any]:
        try:
            return dict(object.__getattribute__(self._owner, "__dict__"))
        except AttributeError:
            return {}


@functools.lru_cache(1024)
def has_slots(kind: Any) -> bool:
    return not kind.__dictoffset__ or any(vars(base).get("__slots__") for base in kind.__mro__)


def entries_of(value: Any) -> Any:
    """What has the values of a record's slots, under `get(name, default)`."""
    kind: Any = type(value)
    if kind in DICTS or kind is Outside:
        return value
    return _Attributes(value) if has_slots(kind) else value.__dict__


def attribute_names(value: Any) -> list[str]:
    kind: Any = type(value)
    members = [name for base in kind.__mro__[:-1] for name in vars(base)] * has_slots(kind)
    entries = _Attributes(value)
    return [name for name in (*entries.own(), *members) if entries.get(name, MISSING) is not MISSING]


def columns_of(table: Any) -> dict[str, Column]:
    values = Column(table.values() if isinstance(table, dict) else ())
    return dict(zip(COLUMNS, (Column(table), values, Column()), strict=True))


class Survey:
    """Widens types until they cover the objects that it is shown, as far as the code uses those."""

    def __init__(self) -> None:
        self.revision = Revision()
        self._seen: dict[int, tuple[Any, Node]] = {}
        self.numbered: dict[
            tuple[str, str], set[int]
        ] = {}  # for labels such as agent_2: by what is around it

    def _note_label(self, label: str) -> None:
        for found in re.finditer(r"(?<!\d)(0|[1-9]\d{0,8})(?!\d)", label, re.ASCII):
            numbers = self.numbered.setdefault((label[: found.start()], label[found.end() :]), set())
            self.revision.count += int(found[0]) not in numbers
            numbers.add(int(found[0]))

    def forget(self) -> None:
        """Objects may have changed since they were last shown."""
        self._seen = {}

    def show(self, slot: Slot, value: Any) -> None:
        if value is MISSING:
            self.revision.set(slot, "may_lack", True)
        else:
            self.revision.widen(slot, self.type_of(value, slot.type), keeps_bools=True)

    def slot(self, node: Node, name: Any) -> Slot:
        if name not in (node := node.root).slots:
            slot = node.slots[name] = Slot()
            self.revision.count += 1
            for sample in list(node.samples.values()):
                self.show(slot, entries_of(sample).get(name, MISSING))
        return node.root.slots[name]

    def type_of(self, value: Any, known: Type = NOTHING) -> Type:
        """Of `value` alone. It takes up the nodes of `known`."""
        old = atom_of(known, value)
        key: Any = key_of(value) if old is None or type(value) in NUMBERS else old.key
        if type(value) is str and len(value) <= _LONGEST_LABEL:
            self._note_label(value)
        if key in NUMBERS or key[0] is Constant:
            return Type(Constant(value))
        if key[0] is Handle:
            return Type(Handle(type(value)))
        if key[0] is Array:
            letters = frozenset(np.unique(value) if value.dtype.kind in "SU" else ())
            return Type(Array(value.dtype, value.ndim, letters=letters))
        if key[0] is Node:
            return Type(self._node(value, old or Node(key[1], self.revision, key[2])))
        if id(value) in self._seen:  # a function that has captured itself
            return Type(Handle(type(value)))
        self._seen[id(value)] = value, None  # type: ignore[assignment]
        before = getattr(old, "items", [NOTHING] * key[2])
        items = tuple(map(self.type_of, parts_of(value), before))
        del self._seen[id(value)]
        return Type(Bundle(key[0], items, key[1]))

    def _node(self, value: Any, node: Any) -> Node:
        if id(value) in self._seen:
            return self._seen[id(value)][1].merged(node)
        node, kind = node.root, type(value)
        self._seen[id(value)] = value, node
        if kind in SEQUENCES:
            kinds = set(map(type, value))
            for item in [kind(0) for kind in sorted(kinds, key=str)] if kinds <= FLOATS else value:
                self.show(node.root.slots.setdefault(ITEM, Slot()), item)
            node.root.slots.setdefault(ITEM, Slot())
            return node.root
        are_names = kind in DICTS and len(value) <= _MOST_NAMES and all(isinstance(x, NAMES) for x in value)
        if kind in SETS or (kind in DICTS and not are_names):
            node.become_table()
        if not node.is_table:
            node.samples[id(value)] = value
            for name in value if kind in DICTS else ():
                self.slot(node, name)
        entries = columns_of(value) if node.root.is_table else entries_of(value)
        for name, slot in list(node.root.slots.items()):
            self.show(slot, entries.get(name, MISSING))
        return node.root
