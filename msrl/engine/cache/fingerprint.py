"""A digest of everything that a graph's code can reach, as source and as values.

From the function that is compiled, it follows the globals that the code names, and those attributes of each
object whose names the code has anywhere. The rest, such as a seed, cannot have shaped the graph. A Parameter
counts with its type alone. Whatever might have another meaning in another process is Unaccountable.
"""

import argparse
import builtins
import enum
import functools
import hashlib
import sys
import types
from collections import OrderedDict, deque, namedtuple
from collections.abc import Iterable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.engine import private
from msrl.engine.cache import libraries
from msrl.engine.cache.mentions import Chain, Mentions, among, digest, source_lines
from msrl.engine.errors import Unaccountable

Snapshot = dict[int, tuple[Any, Any]]  # by id: an object, and a copy of its contents

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, slice, type(Ellipsis)}
_DICTS, _SEQUENCES = (dict, OrderedDict), (tuple, list)
_LARGEST_ARRAY, _LONGEST_COPY, _MOST_OBJECTS = 1 << 26, 10_000, 200_000
_LOOKUPS = {"__getattr__", "__getattribute__"}
# What the compiler may use of a Cell or its class, though no code has the name.
_OF_ANY_CELL = _LOOKUPS | {"construct", "bprop", "__call__", "__len__", "__getitem__", "__iter__", "__bool__"}
# These have done their work by the time that an object is used.
_NOT_IN_USE = {"__init__", "__new__", "__init_subclass__", "__post_init__", "__setattr__", "__del__"}
_PROPERTIES = (property, functools.cached_property)
_WRAPPERS = (*_PROPERTIES, staticmethod, classmethod)
# These stand for a field of the instance. The last is a named tuple's.
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(namedtuple("T", "x").x))  # type: ignore[attr-defined]
_ABSENT = object()


def snapshot(root: nn.Cell) -> Snapshot:
    """The attributes of some Cells before compiling, which changes a few of them."""
    copies: Snapshot = {}
    waiting: list[Any] = [root]
    while waiting:
        thing = waiting.pop()
        if id(thing) in copies:
            continue
        contents: Any
        if isinstance(thing, nn.Cell | ops.Primitive):
            contents = dict(vars(thing))
        elif type(thing) in (*_DICTS, *_SEQUENCES, set) and len(thing) <= _LONGEST_COPY:
            contents = type(thing)(thing)
        else:
            continue
        copies[id(thing)] = thing, contents
        items = contents.values() if isinstance(contents, dict) else contents
        waiting += [item for item in items if type(item) not in _ATOMS]
    return copies


class Fingerprint:
    """`objects` are in the order of meeting them, so two equal fingerprints list counterparts."""

    def __init__(self, root: Any, mentions: Mentions, before: Snapshot | None = None) -> None:
        self.objects: list[Any] = []
        self.places: dict[int, int] = {}
        self.functions: list[types.FunctionType] = []
        self.run_as_python: list[types.FunctionType] = []  # what the compiler calls, where it parses the rest
        self._mentions, self._before = mentions, before or {}
        self._waiting: deque[tuple[Any, bool, str]] = deque()
        self._seen: set[tuple[int, bool]] = set()
        self._first_named: dict[str, int] = {}
        self._classes: dict[tuple[type, bool], int] = {}
        self._through = ""  # the name by which the present object was reached, for a message
        descriptions = [self._refer(root)]
        while self._waiting:
            thing, whole, name = self._waiting.popleft()
            self._through = name
            try:
                descriptions.append(self._describe(thing, whole))
            except Unaccountable as reason:
                raise Unaccountable(f"{reason}, through the name {name}") from None
        self.digest = hashlib.sha256(repr(descriptions).encode()).hexdigest()[:32]

    def _contents(self, thing: Any, present: Any) -> Any:
        return self._before[id(thing)][1] if id(thing) in self._before else present

    def _place(self, thing: Any) -> int:
        if id(thing) not in self.places:
            self.places[id(thing)] = len(self.objects)
            self.objects.append(thing)
            if len(self.objects) > _MOST_OBJECTS:
                raise Unaccountable("it can reach too many objects")
        return self.places[id(thing)]

    def _refer(self, thing: Any, whole: bool = True, name: str = "") -> Any:
        """A plain value itself, or else the place of an object, which is described in its turn."""
        kind = type(thing)
        if kind in _ATOMS:
            return thing
        if isinstance(thing, np.generic | np.dtype | ms.Type):
            return kind.__name__, repr(thing)
        if kind is tuple:
            return tuple([self._refer(item, True, name) for item in thing])
        whole |= isinstance(thing, nn.Cell | Tensor | ops.Primitive)
        if (id(thing), whole) not in self._seen:
            self._seen.add((id(thing), whole))
            self._waiting.append((thing, whole, name or self._through))
        return [self._place(thing)]

    def _describe(self, thing: Any, whole: bool) -> Any:
        kind = type(thing)
        if kind in _DICTS:
            items = self._contents(thing, thing).items()
            return kind.__name__, [(self._refer(key), self._refer(value)) for key, value in items]
        if kind is list:
            return "list", list(map(self._refer, self._contents(thing, thing)))
        if kind in (set, frozenset):
            return "set", sorted(repr(self._refer(item)) for item in self._contents(thing, thing))
        if isinstance(thing, nn.Cell):
            return self._cell(thing)
        if isinstance(thing, Tensor):
            return self._tensor(thing)
        if kind is np.ndarray:
            return _array(thing)
        if isinstance(thing, ops.Primitive):
            return self._primitive(thing)
        if kind is types.FunctionType:
            return self._function(thing)
        if kind is types.MethodType:
            return "method", self._refer(thing.__func__), self._refer(thing.__self__)
        if isinstance(thing, types.ModuleType):
            return "module", thing.__name__, self._named(vars(thing), {"__getattr__"})
        if isinstance(thing, type):  # it may be called
            return self._class(thing, whole=True), self._called(thing)
        return self._instance(thing, whole)

    def _named(self, members: Mapping[str, Any], always: Iterable[str] = ()) -> list[Any]:
        """The members whose names the code has."""
        whole = among(members, self._mentions.whole) | members.keys() & always
        names = sorted(among(members, self._mentions.names) | whole)
        return [(name, self._refer(members[name], name in whole, name)) for name in names]

    def _cell(self, cell: nn.Cell) -> Any:
        members = self._contents(cell, vars(cell))
        members = {name: value for name, value in members.items() if name not in private.CELL_BOOKKEEPING}
        # One of MindSpore's layers or optimisers may read any of its attributes in code that is never parsed.
        bases = type(cell).__mro__[: type(cell).__mro__.index(nn.Cell)]
        always = (
            members if any(map(libraries.is_library, bases)) else private.cell_attributes() | _OF_ANY_CELL
        )
        # MindSpore makes some of a Cell's dicts when they are first asked for.
        idle = {name for name in private.cell_attributes() if name in members and _is_idle(members[name])}
        members = {name: value for name, value in members.items() if name not in idle}
        precision = str(cell.get_mixed_precision_type())
        return "cell", self._class(type(cell), whole=False), precision, self._named(members, always)

    def _tensor(self, tensor: Tensor) -> Any:
        members = {
            name: value for name, value in vars(tensor).items() if name not in private.TENSOR_BOOKKEEPING
        }
        kind = self._class(type(tensor), whole=False), self._named(members, private.TENSOR_MARKS)
        if tensor.hooks():
            raise Unaccountable("a tensor has a hook")
        if not isinstance(tensor, Parameter):
            if tensor.has_init:
                raise Unaccountable("a constant tensor has an initializer")
            return "tensor", kind, _array(tensor.asnumpy())
        # A graph takes two Parameters of one name for the same.
        namesake = self._first_named.setdefault(tensor.name, self.places[id(tensor)])
        name = tensor.name if "name" in self._mentions.users_names else namesake
        return "parameter", kind, str(tensor.dtype), tensor.shape, tensor.requires_grad, name

    def _primitive(self, primitive: ops.Primitive) -> Any:
        members = dict(self._contents(primitive, vars(primitive)))
        attributes = dict(self._contents(primitive.attrs, primitive.attrs))
        for name in private.PRIMITIVE_BOOKKEEPING:
            members.pop(name, None)
            attributes.pop(name, None)
        if isinstance(primitive, ops.PyFunc):  # its function runs with the program, and does not shape it
            self._place(private.host_function(primitive.fn_id))
        elif "fn" in members:  # a constexpr
            self._runs(members["fn"])
        described = self._named(members, members), self._named(attributes, attributes)
        return "primitive", self._class(type(primitive), whole=False), described

    def _runs(self, thing: Any) -> None:
        function = getattr(thing, "__func__", thing)
        if isinstance(function, types.FunctionType):
            self.run_as_python.append(function)
        elif not libraries.is_library(function):
            raise Unaccountable(f"the compiler may run {function!r:.80}")

    def _function(self, function: types.FunctionType) -> Any:
        self.functions.append(function)
        code, is_library = function.__code__, libraries.is_library(function)
        if is_library and not libraries.is_pure(function):
            raise Unaccountable(f"it may call {_title(function)}")
        members = {name: x for name, x in vars(function).items() if name != "__signature__"}
        identity = _title(function), digest(code), self._named(members, members)
        chains = self._mentions.chains.get(digest(code))
        if chains is None:  # it is no part of this graph
            return "function", identity
        if function.__globals__ is not getattr(sys.modules.get(function.__module__), "__dict__", None):
            raise Unaccountable(f"{_title(function)} has other globals than its module")
        closure = tuple(_inside(cell) for cell in function.__closure__ or ())
        free = [value for name, value in zip(code.co_freevars, closure, strict=True) if name != "__class__"]
        values = self._refer((function.__defaults__, function.__kwdefaults__, *free))
        if is_library:  # its globals are the library's own, unless somebody has replaced one
            return "function", identity, values, [_outline(_follow(function, each)[0]) for each in chains]
        found = [self._global(function, chain) for chain in chains]
        return "function", identity, values, found, source_lines(code)

    def _global(self, function: types.FunctionType, chain: Chain) -> Any:
        value, rest = _follow(function, chain)
        if value is _ABSENT:
            return None
        if isinstance(value, type) and rest and not libraries.is_library(value):
            _refuse_computed_members(value)
            return self._class(value, whole=False)  # a class as a place for constants
        return [self._refer(value, not rest, ".".join(chain))]

    def _class(self, kind: type, whole: bool) -> Any:
        """With the members that the code names. `whole` adds the operators, such as ==, of a plain class."""
        if (kind, whole) in self._classes:
            return self._classes[kind, whole]
        self._classes[kind, whole] = len(self._classes)
        is_cell = issubclass(kind, nn.Cell)
        described: list[Any] = []
        choices = dict(kind.__members__) if issubclass(kind, enum.Enum) else {}
        for base in kind.__mro__:
            members = {name: x for name, x in vars(base).items() if name not in choices}
            if libraries.is_library(base):
                is_layer = is_cell and base is not nn.Cell
                names = sorted(members.keys() & self._mentions.names | members.keys() & _OF_ANY_CELL)
                kept = [x for name in names if is_layer for x in _functions_of(members[name])]
                described.append((_title(base), list(map(self._refer, kept))))
                continue
            special = {name for name in members if name.startswith("__")}
            implicit = _OF_ANY_CELL if is_cell else special if whole else _LOOKUPS
            names = sorted((among(members, self._mentions.names) | members.keys() & implicit) - _NOT_IN_USE)
            entries = [(name, self._member(base, name, is_cell)) for name in names]
            marks = [name for name in private.CLASS_MARKS if name in members]
            described.append((_title(base), entries, marks))
        return described, self._named(choices, choices)

    def _member(self, base: type, name: str, of_cell: bool) -> Any:
        member = vars(base)[name]
        if functions := _functions_of(member):
            if name.startswith("__") and _is_generated(functions[0]):
                return "generated"
            is_parsed = of_cell and isinstance(member, property)
            if name.startswith("__") or (isinstance(member, _PROPERTIES) and not is_parsed):
                self._runs(functions[0])
            return type(member).__name__, list(map(self._refer, functions))
        if name.startswith("__") or isinstance(member, _FIELD_DESCRIPTORS):
            return None
        if hasattr(type(member), "__get__"):
            raise Unaccountable(f"{_title(base)}.{name} is a descriptor")
        return [self._refer(member, bool(among([name], self._mentions.whole)), name)]

    def _called(self, kind: type) -> Any:
        if libraries.is_library(kind):
            if not libraries.is_pure(kind):
                raise Unaccountable(f"it may call {_title(kind)}")
            return None
        if issubclass(kind, BaseException):
            return None
        _refuse_computed_members(kind)
        makers = [
            function
            for base in kind.__mro__
            for name in ("__new__", "__init__", "__post_init__")
            for function in _functions_of(vars(base).get(name))
            if not libraries.is_library(base)
        ]
        for function in makers:
            self._runs(function)
        return list(map(self._refer, makers))

    def _instance(self, thing: Any, whole: bool) -> Any:
        kind = type(thing)
        if isinstance(thing, enum.Enum):
            return "enum", self._class(kind, whole=False), thing.name, self._named(vars(thing), {"_value_"})
        if kind is ms.ParameterTuple or (isinstance(thing, tuple) and hasattr(kind, "_fields")):
            return self._class(kind, whole=False), getattr(kind, "_fields", None), self._refer(tuple(thing))
        if isinstance(thing, types.BuiltinFunctionType | np.ufunc) or kind is type(np.sum):
            owner = getattr(thing, "__self__", None)
            is_free = owner is None or isinstance(owner, types.ModuleType)
            if not (is_free and libraries.is_library(thing) and libraries.is_pure(thing)):
                raise Unaccountable(f"it may call {_title(thing)}")
            return "built in", _title(thing)
        members = dict(getattr(thing, "__dict__", {}))
        if private.is_transform(thing) and libraries.is_library(kind):
            members.pop("weights_id", None)
            for _, function in members.pop("entries", ()):  # the compiler keeps what it has made of those
                self._runs(function)
            return "transform", _title(kind), self._named(members, members)
        if kind not in (types.SimpleNamespace, argparse.Namespace) and not _is_plain(kind):
            raise Unaccountable(f"it can reach a {_title(kind)}")
        members |= {name: getattr(thing, name, None) for base in kind.__mro__ for name in _slots(base)}
        for more in ("__pydantic_extra__", "__pydantic_private__"):  # its `__getattr__` looks there
            members |= members.get(more) or {}
        # Such an object shows all its fields to whoever compares or prints it.
        shows_all = whole and (kind.__eq__ is not object.__eq__ or kind.__repr__ is not object.__repr__)
        always = [name for name in members if shows_all and not name.startswith("__")]
        return "object", self._class(kind, whole), self._named(members, always)


def _title(thing: Any) -> str:
    return f"{libraries.module_of(thing)}.{getattr(thing, '__qualname__', None) or thing.__name__}"


def _array(array: np.ndarray) -> Any:
    if array.dtype.hasobject or array.nbytes > _LARGEST_ARRAY:
        raise Unaccountable(
            "it can reach an array of objects, or one that is too large to read at each start"
        )
    return "array", str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def _refuse_computed_members(kind: type) -> None:
    if not libraries.is_library(type(kind)):
        raise Unaccountable(f"the metaclass of {_title(kind)} may compute its attributes")


def _is_idle(value: Any) -> bool:
    return value is None or (isinstance(value, dict | set | list) and not value)


def _inside(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _follow(function: types.FunctionType, chain: Chain) -> tuple[Any, Chain]:
    """The object that a chain names, as far as it leads through modules, and the rest of it."""
    value = function.__globals__.get(chain[0], getattr(builtins, chain[0], _ABSENT))
    while len(chain) > 1 and isinstance(value, types.ModuleType):
        if chain[1] not in vars(value) and "__getattr__" in vars(value) and value.__name__ != "numpy":
            raise Unaccountable(f"the module {value.__name__} computes its attribute {chain[1]}")
        value, chain = vars(value).get(chain[1], _ABSENT), chain[1:]
    return value, chain[1:]


def _outline(value: Any) -> Any:
    return digest(value.__code__) if isinstance(value, types.FunctionType) else type(value).__name__


def _functions_of(member: Any) -> list[types.FunctionType]:
    """The function behind a method or a property of a class, if it is one."""
    inner = {property: "fget", functools.cached_property: "func"}.get(type(member), "__func__")
    function = getattr(member, inner) if isinstance(member, _WRAPPERS) else member
    return [function] if isinstance(function, types.FunctionType) else []


def _is_generated(function: types.FunctionType) -> bool:
    """A dataclass's or a pydantic model's operator, which reads the object's fields and nothing else."""
    original = getattr(function, "__wrapped__", function)
    return original.__code__.co_filename == "<string>" or libraries.package_of(function) == "pydantic"


def _slots(base: type) -> list[str]:
    return [name for name, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)]


def _is_plain(kind: type) -> bool:
    """Whether all of an instance's state is in its attributes: its class and its bases are a user's."""
    bases = [base for base in kind.__mro__ if base.__module__ not in ("abc", "typing") and base is not object]
    in_python = all(
        "__dict__" in vars(base) or "__slots__" in vars(base) or base.__base__ is not object for base in bases
    )
    return bool(bases) and in_python and not any(map(libraries.is_library, bases))
