"""All that an environment's steps can change, as JSON for a checkpoint. Reading it runs no code.

An object that the steps never replace has a path from the environment, and is changed in place. Any other
is saved whole. Only such places are restored, and only with classes that the program has.
"""

import base64
import collections
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying.contents import memory_owner
from msrl.blocks.envs.host.layers import Tap, Transparent
from msrl.blocks.envs.host.translated.play import tapped, taps_of
from msrl.blocks.envs.translator import objects
from msrl.blocks.envs.translator.errors import Refusal
from msrl.blocks.envs.translator.layouts import Layouts
from msrl.blocks.envs.translator.objects import DICTS, GENERATORS, MISSING, SETS, atom_of
from msrl.blocks.envs.translator.program import Program
from msrl.blocks.envs.translator.storing import replace_items, set_attribute, view_of
from msrl.blocks.envs.translator.types import NUMBERS, Array, Bundle, Node, Type

_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_ALWAYS = (*NUMBERS, *objects.SEQUENCES, *DICTS, *SETS, *GENERATORS, *_BITS, range, slice, np.str_, np.bytes_)


def _name(thing: Any) -> str:
    """Without its module, which is `__main__` in one run and has a name in the next."""
    return f"numpy.{thing.__name__}" if thing.__module__.startswith("numpy") else str(thing.__qualname__)


def _atoms(held: Type, seen: set[int]) -> Iterator[Any]:
    for atom in held.within():
        yield atom
        if isinstance(atom, Node) and id(atom.root) not in seen:
            seen.add(id(atom.root))
            for slot in atom.root.slots.values():
                yield from _atoms(slot.type, seen)


class State:
    """Of one environment."""

    def __init__(self, env: Any, program: Program, layouts: Layouts) -> None:
        self._layouts, t = layouts, program.translation
        self._paths: dict[int, str] = {}  # by id
        self._owners: dict[int, str] = {}  # by the id of an array's memory, the path of one that is in it
        self._lasting: dict[str, Any] = {}
        self._changing: dict[str, tuple[Any, str | None]] = {}  # an attribute, or with None all of an object
        tapped(taps_of(env), self._walk, env, program.argument.type, "")
        names = collections.Counter[str]()
        for key, slot in t.outside_node.slots.items():
            names[key[1]] += 1
            self._walk(t.outside.get(key, None), slot.type, f"{key[1]}#{names[key[1]]}")
        atoms = [*_atoms(program.argument.type, set())]
        named = [getattr(getattr(x, "about", None), "function", x.pytype) for x in atoms]
        self._named: dict[str, Any] = {_name(each): each for each in (*named, *_ALWAYS)}
        self._is_ambiguous = any(self._named[_name(x)] is not x for x in named if isinstance(x, type))

    def _walk(self, value: Any, held: Type, path: str) -> None:
        atom = None if value is MISSING or id(value) in self._paths else atom_of(held, value)
        if atom is None and isinstance(value, Transparent):  # a layer that only evaluation has
            self._walk(value.env, held, path)
        if isinstance(atom, Bundle):
            for k, pair in enumerate(zip(objects.parts_of(value), atom.items, strict=True)):
                self._walk(*pair, f"{path}[{k}]")
        if not (isinstance(atom, Node | Array) or (atom and type(value) in GENERATORS)):
            return
        self._paths[id(value)], self._lasting[path] = path, value
        if isinstance(atom, Array):
            self._owners.setdefault(id(memory_owner(value)), path)
        if isinstance(atom, Node):
            self._walk_node(value, self._layouts.of(atom), path)
        elif not isinstance(atom, Array) or (atom.written and value.flags.writeable):
            self._changing[path] = value, None

    def _walk_node(self, value: Any, layout: Any, path: str) -> None:
        is_container = layout.is_sequence or isinstance(value, (*DICTS, *SETS))
        if is_container and layout.written and not isinstance(value, tuple | frozenset):
            self._changing[path] = value, None
        elif layout.is_sequence or (layout.node.is_table and isinstance(value, dict)):
            column = (
                layout if layout.is_sequence else self._layouts.of(layout.node.slots["values"].type.atoms[0])
            )
            for k, item in enumerate(value if layout.is_sequence else value.values()):
                self._walk(item, column.item, f"{path}[{k}]")
        elif not layout.node.is_table and not isinstance(value, Tap):
            for name, slot, *_ in layout.fields:
                if slot.written:
                    self._changing[f"{path}.{name}"] = value, name
                else:
                    self._walk(objects.entries_of(value).get(name, MISSING), slot.type, f"{path}.{name}")

    # Saving.

    def saved(self) -> dict[str, Any]:
        if self._is_ambiguous:
            raise Refusal("two of its classes have one name")
        self._numbers: dict[int, tuple[int, Any]] = {}  # of the objects that were saved whole, by id
        return {
            path: self._content(owner)
            if name is None
            else self._value(objects.entries_of(owner).get(name, MISSING))
            for path, (owner, name) in sorted(self._changing.items())
        }

    def _content(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        if type(value) in GENERATORS:
            state = (
                value.get_state(legacy=False) if type(value) is GENERATORS[1] else value.bit_generator.state
            )
            return self._value(state)
        if isinstance(value, dict):
            return [[self._value(key), self._value(item)] for key, item in value.items()]
        if isinstance(value, (*objects.SEQUENCES, *SETS)):
            return list(map(self._value, sorted(value, key=repr) if isinstance(value, SETS) else value))
        entries = objects.entries_of(value)
        return {name: self._value(entries.get(name, None)) for name in sorted(objects.attribute_names(value))}

    def _known(self, thing: Any) -> str:
        if self._named.get(name := _name(thing)) is not thing:
            raise Refusal(f"it holds a {name}")
        return name

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if value is MISSING:
            return ["missing"]
        if id(value) in self._paths:
            return ["at", self._paths[id(value)]]
        if kind in (bytes, np.bytes_):
            return ["bytes", value.hex()]
        if isinstance(value, np.generic):
            return ["scalar", self._known(kind), value.item()]
        if isinstance(value, enum.Enum):
            return ["member", self._known(kind), value.name]
        if kind in (type, types.FunctionType):
            return ["named", self._known(value)]
        if isinstance(value, tuple | range | slice | frozenset | types.MethodType):
            parts: Any = value if kind is frozenset else objects.parts_of(value)
            return ["parts", self._known(kind), list(map(self._value, parts))]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)][0]]
        self._numbers[id(value)] = (number := len(self._numbers)), value
        if kind is np.ndarray and value.dtype.kind in "biufSU":
            return self._array(value, number)
        if not (kind in _ALWAYS or objects.is_plain_class(kind)):
            raise Refusal(f"it holds a {kind.__name__}")
        about = (
            getattr(value, "maxlen" if kind is collections.deque else "default_factory", None)
            if kind in _ALWAYS
            else None
        )
        about = type(value._bit_generator) if kind in GENERATORS else about
        return ["object", number, self._known(kind), self._value(about), self._content(value)]

    def _array(self, array: np.ndarray, number: int) -> list[Any]:
        """Its numbers in the order of memory, or its place in another array."""
        owner = memory_owner(array)
        whole = self._lasting[self._owners[id(owner)]] if id(owner) in self._owners else owner
        if whole is array:
            array = array.copy("K")
            return ["array", number, self._content(array.ravel("K")), array.shape, array.strides]
        if whole.dtype != array.dtype:
            raise Refusal("it holds a view of an array of another dtype")
        place = array.ctypes.data - whole.ctypes.data, array.shape, array.strides
        return ["view", number, self._value(whole), *place]

    # Restoring.

    def restoring(self, saved: dict[str, Any]) -> list[Callable[[], Any]]:
        """What puts the environment into this state. Nothing has changed yet, if it raises Refusal."""
        self._objects: dict[int, Any] = {}
        if strange := saved.keys() ^ self._changing.keys():
            raise Refusal(f"its steps now change other things, such as {min(strange).lstrip('.')}")
        try:
            return [self._setter(*self._changing[path], found) for path, found in saved.items()]
        except (LookupError, TypeError, ValueError) as error:
            raise Refusal(f"its state no longer fits its code ({error!r})") from error

    def _setter(self, owner: Any, name: str | None, saved: Any) -> Callable[[], Any]:
        if name is not None:
            value = self._restored(saved)
            return lambda: set_attribute(owner, name, value)
        if isinstance(owner, np.ndarray):
            if ((numbers := _numbers(*saved)).shape, numbers.dtype) != (owner.shape, owner.dtype):
                raise ValueError(f"an array had the shape {numbers.shape}, and has {owner.shape}")
            return lambda: np.copyto(owner, numbers)
        if type(owner) in GENERATORS:
            type(owner._bit_generator)(0).state = state = self._restored(saved)
            return lambda: (
                owner.set_state(state)
                if type(owner) is GENERATORS[1]
                else setattr(owner.bit_generator, "state", state)
            )
        if isinstance(owner, (*objects.SEQUENCES, *DICTS, *SETS)):
            items = [
                tuple(map(self._restored, x)) if isinstance(owner, dict) else self._restored(x) for x in saved
            ]
            return lambda: replace_items(owner, items)
        setters = [self._setter(owner, name, each) for name, each in saved.items()]
        return lambda: [action() for action in setters]

    def _restored(self, saved: Any) -> Any:
        match saved:
            case None | bool() | int() | float() | str():
                return saved
            case ["missing"]:
                return MISSING
            case ["at", path]:
                return self._lasting[path]
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["scalar", name, value] if self._named[name] in (*NUMBERS, np.str_):
                return self._named[name](value)
            case ["member", name, member] if issubclass(self._named[name], enum.Enum):
                return self._named[name][member]
            case ["named", name]:
                return self._named[name]
            case ["parts", name, parts] if issubclass(kind := self._named[name], tuple | frozenset):
                return (frozenset if kind is frozenset else tuple).__new__(kind, map(self._restored, parts))
            case ["parts", name, parts] if self._named[name] in (range, slice, types.MethodType):
                return self._named[name](*map(self._restored, parts))
            case ["again", number]:
                return self._objects[number]
            case ["array", number, numbers, shape, strides]:
                return self._objects.setdefault(
                    number, view_of(_numbers(*numbers), 0, shape, strides).copy("K")
                )
            case ["view", number, whole, *place] if isinstance(base := self._restored(whole), np.ndarray):
                return self._objects.setdefault(number, view_of(base, *place))
            case ["object", number, name, about, content]:
                made = self._objects[number] = _blank(self._named[name], self._restored(about))
                self._setter(made, None, content)()
                return made
        raise ValueError(f"{saved!r:.40}")


def _numbers(dtype: str, shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def _blank(kind: Any, about: Any) -> Any:
    if kind in GENERATORS and about in _BITS:
        return kind(about(0))
    if kind in (collections.deque, collections.defaultdict):
        return kind((), about) if kind is collections.deque else kind(about)
    if kind in (list, *DICTS, set, types.SimpleNamespace):
        return kind()
    return object.__new__(kind)
