"""Throw-away copies of an environment, to call its methods on."""

import copy
import csv
import functools
import io
import random
import threading
from collections import OrderedDict
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from msrl.errors import UsageError

_NUMBERS_AND_TEXT = (int, float, complex, str, bytes, np.number, np.bool_, type(None))
_SHARED = (*_NUMBERS_AND_TEXT, type, ModuleType, type(threading.Lock()), type(threading.RLock()))
_LONG_TABLE = 1000  # entries, beyond which the first one stands for all
_MISSING = object()
_CSV_WRITER = type(csv.writer(io.StringIO()))


class Scratch:
    """Copies objects as deeply as they are used: an attribute is copied when it is first read.

    So a copy is cheap and up to date, and a simulator that cannot be copied is in the way only if it is used.
    Random generators begin anew, from `seeds`, and what is written to a log goes nowhere.
    """

    def __init__(self, seeds: np.random.Generator) -> None:
        self.seeds = seeds
        self.reads: list[tuple[Any, str, Any]] = []  # the original objects, attributes' names and values
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if isinstance(value, _SHARED):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for a container that holds itself
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if kind is FunctionType:
            cells = tuple(CellType(self.copy(cell.cell_contents)) for cell in value.__closure__ or ())
            function = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind in (dict, OrderedDict):
            return kind(value if _is_table(value.values()) else {k: self.copy(v) for k, v in value.items()})
        if kind in (list, tuple):
            return kind(value if _is_table(value) else map(self.copy, value))
        if kind is np.random.Generator:
            return self.seeds
        if kind in (np.random.RandomState, random.Random):
            return kind(int(self.seeds.integers(2**31)))
        if kind is _CSV_WRITER:
            return csv.writer(io.StringIO())
        if isinstance(value, io.IOBase) and not value.closed and not value.readable():
            return io.StringIO() if isinstance(value, io.TextIOBase) else io.BytesIO()
        if lazy_kind := _lazy_class(kind):
            lazy: Any = object.__new__(lazy_kind)
            object.__setattr__(lazy, "_scratch_source", (self, value))
            return lazy
        try:
            return copy.deepcopy(value)
        except Exception:
            return _Uncopied(kind.__name__)


def _is_table(values: Any) -> bool:
    return len(values) > _LONG_TABLE and isinstance(next(iter(values)), _NUMBERS_AND_TEXT)


class _Uncopied:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        raise UsageError(f"it uses {name} of the environment's {self._kind}, which cannot be copied")


@functools.cache
def _lazy_class(kind: Any) -> type | None:
    """A subclass that takes its attributes from an original. None unless `kind` has all state in a dict."""
    copies_itself = hasattr(kind, "__deepcopy__") or kind.__reduce__ is not object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if copies_itself or has_slots or not kind.__dictoffset__:
        return None

    def get(self: Any, name: str) -> Any:
        if name == "__class__":  # a dataclass equals only objects of its own class
            return kind
        own = object.__getattribute__(self, "__dict__")
        scratch, original = object.__getattribute__(self, "_scratch_source")
        for key in vars(original) if name == "__dict__" else (name,):
            if key not in own and (value := _stored(original, key)) is not _MISSING:
                scratch.reads.append((original, key, value))
                own[key] = scratch.copy(value)
        return kind.__getattribute__(self, name)

    try:  # the original's `__del__` might close a simulator
        members = {"__getattribute__": get, "__del__": lambda self: None, "__slots__": ("_scratch_source",)}
        lazy = type(kind)(kind.__name__, (kind,), members)
        object.__setattr__(object.__new__(lazy), "_scratch_source", None)
    except (TypeError, AttributeError):  # a class of an extension module
        return None
    return lazy


def _stored(original: Any, name: str) -> Any:
    """An attribute of the object or its class, unless it is a method or a property."""
    if name in vars(original):
        return vars(original)[name]
    value = _MISSING if name.startswith("__") else getattr(type(original), name, _MISSING)
    return _MISSING if hasattr(value, "__get__") or isinstance(value, MethodType) else value
