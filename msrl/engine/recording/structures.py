"""Looks into Python's containers and plain objects in one way: as a dict of their parts."""

import argparse
import array
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import io
import pickle
import queue
import random
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from msrl.engine.recording.places import is_library_module

Parts = dict[Any, Any]
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
ATOMS = frozenset({int, float, bool, str, bytes, complex, range, type(None), type(...)})
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_SEQUENCES = (tuple, list, collections.deque)
_RANDOM = (np.random.Generator, np.random.RandomState, random.Random)
# These change, and have no parts that could be put back.
SEALED = (np.ndarray, array.array, bytearray, ContextVar, queue.SimpleQueue, Iterator, *_RANDOM)


@dataclasses.dataclass(frozen=True)
class Unset:
    """In the place of a value that must not be used. Nothing is wrong until it is."""

    problem: str


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """The key of a part that is an attribute of a dict, and no entry."""

    name: str


def is_made_up(x: Any) -> bool:
    """Whether it exists only while a method is recorded."""
    return isinstance(x, Unset) or (isinstance(x, Tensor) and x.is_meta)


def same(a: Any, b: Any) -> bool:
    if a is b or (kind := type(a)) is not type(b):
        return a is b
    return (
        (a.hex() == b.hex() if kind is float else bool(a == b))
        if kind in ATOMS or isinstance(a, np.generic)
        else False
    )


def same_parts(a: Parts, b: Parts) -> bool:
    return list(a) == list(b) and all(map(same, a.values(), b.values()))


def is_record(thing: Any) -> bool:
    is_dataclass = hasattr(type(thing), "__dataclass_fields__") and not isinstance(thing, nn.Cell)
    return is_dataclass or isinstance(thing, NAMESPACES)


def is_data(thing: Any) -> bool:
    """Whether it is a container or a record, whose parts are all there is to it."""
    return isinstance(thing, (dict, *_SEQUENCES)) or is_record(thing)


@functools.cache
def slots_of(kind: Any) -> tuple[str, ...]:
    members = [item for each in kind.__mro__ for item in vars(each).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def is_plain_object(thing: Any) -> bool:
    """Whether its attributes are what it holds. Those of a library's object are that library's business."""
    if isinstance(thing, type | types.ModuleType | nn.Cell | Tensor):
        return False
    is_container = isinstance(thing, (*NAMESPACES, Collection, queue.Queue))
    return (is_container and hasattr(thing, "__dict__")) or not is_library_module(type(thing).__module__)


def _state(thing: Any) -> Parts:
    if isinstance(thing, np.ndarray):
        return {"shape": repr(thing.shape), "entries": thing.tobytes()}
    if isinstance(thing, array.array | bytearray):
        return {"entries": bytes(thing)}
    if isinstance(thing, ContextVar):
        return {"value": thing.get(None)}
    if isinstance(thing, queue.SimpleQueue):
        return {"size": thing.qsize()}
    if isinstance(thing, types.GeneratorType):
        frame = thing.gi_frame
        return {**frame.f_locals, "position": frame.f_lasti} if frame and not thing.gi_running else {}
    with contextlib.suppress(Exception):  # not every file or iterator tells
        if isinstance(thing, _RANDOM):
            return {"state": pickle.dumps(thing)}
        if isinstance(thing, io.IOBase):
            return {"position": thing.tell()}
        _, arguments, *state = thing.__reduce__()
        return dict(enumerate((*arguments, *(x for x in state if type(x) in ATOMS))))
    return {}


def parts(thing: Any) -> Parts | None:
    """None for something that cannot be looked into."""
    if type(thing) in ATOMS:
        return None
    if isinstance(thing, dict):
        own = getattr(thing, "__dict__", thing)
        return dict(thing) | ({} if own is thing else {_Attribute(name): x for name, x in own.items()})
    if isinstance(thing, _SEQUENCES):
        return dict(enumerate(thing))
    if isinstance(thing, set):
        return dict.fromkeys(thing)
    if isinstance(thing, types.CellType):
        return {"contents": thing.cell_contents} if thing != types.CellType() else {}
    if is_plain_object(thing):
        kind: Any = type(thing)
        slots = [name for name in slots_of(kind) if hasattr(thing, name) and not name.startswith("__")]
        return dict(getattr(thing, "__dict__", {})) | {name: getattr(thing, name) for name in slots}
    return _state(thing) if isinstance(thing, SEALED) else None


def is_sealed(thing: Any) -> bool:
    return isinstance(thing, SEALED) and not is_plain_object(thing)


def refill(thing: Any, new: Parts) -> None:
    """Gives it these parts, in place. It must be neither a tuple nor sealed."""
    if isinstance(thing, dict | set):
        thing.clear()
        thing.update({key: x for key, x in new.items() if not isinstance(key, _Attribute)})
        for key, x in new.items():
            if isinstance(key, _Attribute):
                vars(thing)[key.name] = x
    elif isinstance(thing, list | collections.deque):
        thing.clear()
        thing.extend(new.values())
    elif isinstance(thing, types.CellType):
        thing.cell_contents = new.get("contents")
        if not new:
            del thing.cell_contents
    else:
        for name in (parts(thing) or {}).keys() - new.keys():
            object.__delattr__(thing, name)
        for name, value in new.items():
            object.__setattr__(thing, name, value)


def rebuilt(like: Any, new: Parts) -> Any:
    """Another of its kind, with these parts."""
    if isinstance(like, tuple):
        return tuple.__new__(type(like), new.values())
    if type(like) is dict:
        return new
    other = copy.copy(like)
    if getattr(like, "__dict__", None) is like:  # a dict whose entries are its attributes
        other.__dict__ = other
    refill(other, new)
    return other


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """With `change` applied to all that is no container or record. What that leaves alone is shared."""
    if not is_data(value):
        return change(value)
    old = parts(value) or {}
    new = {key: mapped(change, item) for key, item in old.items()}
    return value if same_parts(old, new) else rebuilt(value, new)


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, value)  # type: ignore[func-returns-value]
    return [x for x in found if isinstance(x, kind)]


def behind(thing: Any) -> tuple[Any, ...]:
    """What calling it, or looking through it, may reach."""
    if isinstance(thing, weakref.ref):
        return (thing(),)
    if isinstance(thing, types.MappingProxyType):
        return tuple(gc.get_referents(thing))
    if isinstance(thing, types.FunctionType):
        return *(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__
    if isinstance(thing, types.MethodType):
        return thing.__func__, thing.__self__
    if isinstance(thing, types.BuiltinMethodType):
        return (thing.__self__,)
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, staticmethod | classmethod):
        return (thing.__func__,)
    return (thing.fget, thing.fset) if isinstance(thing, property) else ()
