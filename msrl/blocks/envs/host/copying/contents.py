"""An object's attributes as far as they can be copied, and writing them into another object of its class."""

import hashlib
import mmap
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from msrl.blocks.envs.host.copying import natives


@dataclass
class Opaque:
    """Stands for a value that cannot be copied as a whole, such as a simulator or a dict with a lock."""

    kind: str
    items: dict[Any, Any] = field(default_factory=dict)  # its attributes or entries, which may be Opaque too
    settings: dict[str, Any] = field(default_factory=dict)  # see `natives.read`
    numbers: np.ndarray | None = None  # of a view of a simulator's memory


def memory_owner(array: np.ndarray) -> np.ndarray:
    """The array that `array` is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_foreign_view(value: Any) -> bool:
    """Whether it is an array over a simulator's memory, which a copy would no longer follow."""
    if not isinstance(value, np.ndarray):
        return False
    memory = memory_owner(value).base
    memory = memory.obj if isinstance(memory, memoryview) else memory
    if isinstance(memory, bytes | bytearray | mmap.mmap | None):
        return False
    # pandas leaves a Parquet file's columns in Arrow's memory.
    return not (type(memory).__name__ == "PyCapsule" and "arrow::" in repr(memory))


class _Hasher(pickle.Pickler):
    def __init__(self, known: set[int]) -> None:
        self.hash, self.known = hashlib.sha256(), known
        super().__init__(SimpleNamespace(write=self.hash.update), protocol=5)

    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self.known or isinstance(value, type | FunctionType | BuiltinFunctionType):
            return id(value)
        if natives.is_native(value) or _is_foreign_view(value):
            raise pickle.PicklingError
        return None


def digest(value: Any, known: Iterable[Any] = ()) -> bytes | None:
    """A hash of all that `value` holds, short of the `known` objects. None if it cannot be copied."""
    hasher = _Hasher(set(map(id, known)))
    try:
        hasher.dump(value)
    except Exception:
        return None
    return hasher.hash.digest()


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if natives.is_native(value) or isinstance(value, ModuleType):
        return {}
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def read(attributes: dict[str, Any], known: list[Any]) -> dict[str, Any]:
    """`attributes`, with an Opaque for each value that cannot be copied."""
    opened: set[int] = set()

    def content(value: Any) -> Any:
        if digest(value, known) is not None:
            return value
        kind = natives.class_name(value)
        if id(value) in opened:
            return Opaque(kind)
        opened.add(id(value))
        if type(value) is np.ndarray and _is_foreign_view(value):
            return Opaque(kind, numbers=value.copy())
        items = {key: content(item) for key, item in _items(value).items()}
        return Opaque(kind, items, natives.read(value) if natives.is_native(value) else {})

    return {name: content(value) for name, value in attributes.items()}


def _filled(array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """An array with these `numbers`. If `array` is a view of a simulator's memory, it stays that."""
    if not _is_foreign_view(array) or array.shape != numbers.shape:
        return numbers
    if array.flags.writeable:
        array[...] = numbers
    return array


def write(target: Any, items: dict[Any, Any]) -> None:
    """Give `target` a copy of what `read` found. Where that is Opaque, it keeps an object of its own."""
    own = _items(target)
    if isinstance(target, list | tuple) and len(own) != len(items):
        return
    for key, value in items.items():
        old = own.get(key)
        if isinstance(value, Opaque) and value.numbers is not None and isinstance(old, np.ndarray):
            value = _filled(old, value.numbers)
        if isinstance(value, Opaque):
            if natives.class_name(old) == value.kind:
                natives.write(old, value.settings)
                write(old, value.items)
        elif value is None and digest(old, [target]) is None:
            continue  # the original was closed, and the copy is open
        elif not isinstance(target, tuple):
            (target if isinstance(target, list) else own)[key] = value
