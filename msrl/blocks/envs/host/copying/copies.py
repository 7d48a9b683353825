"""Copies of an environment that are what its user made, here or in a worker.

`copy.deepcopy` and pickle do most of it. This adds what they lose: the attributes of an object that is copied
in a way of its own, as Gymnasium's EzPickle is by calling the constructor again, and the links between parts.
"""

import contextlib
import copy
import gc
import io
import logging
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from msrl.blocks.envs.host.copying import contents, natives
from msrl.blocks.envs.host.copying.closures import Closures, is_from_library
from msrl.blocks.envs.host.generators import GlobalGenerators, reseed_copies
from msrl.blocks.envs.host.layers import innermost, is_instance
from msrl.errors import UsageError

ONLY_ONE = "If there can be only one, set exclusive: true."

Parts = dict[int, Any]  # by id
Links = dict[int, tuple[Callable[..., Any], tuple[Any, ...]]]  # by id: how to get that part of a copy

_CONSTANTS = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, Enum)
_SHARED = (*_CONSTANTS, type, ModuleType, CodeType, FrameType, logging.Logger)
_WAYS_TO_COPY = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")


def _parts(roots: Iterable[Any]) -> Parts:
    """All that `roots` hold and that can change. It does not look into functions."""
    found: Parts = {}
    waiting = list(roots)
    while waiting:
        part = waiting.pop()
        if isinstance(part, _SHARED) or id(part) in found:
            continue
        found[id(part)] = part
        if not isinstance(part, FunctionType | BuiltinMethodType) and not natives.is_native(part):
            waiting += gc.get_referents(part)
    return found


def _is_remade(part: Any) -> bool:
    """Whether its class decides what a copy of it has."""
    if natives.is_native(part) or not hasattr(part, "__dict__") or _leaves_out_a_handle(part):
        return False
    ways = (getattr(type(part), name, None) for name in _WAYS_TO_COPY)
    return any(
        isinstance(way, FunctionType) and (not is_from_library(way) or way.__module__.endswith(".ezpickle"))
        for way in ways
    )


def _leaves_out_a_handle(part: Any) -> bool:
    """Whether its `__getstate__` passes on all attributes but a connection or the like, with its parts."""
    way = getattr(type(part), "__getstate__", None)
    if not isinstance(way, FunctionType) or {"__dict__", "vars", "__getstate__"}.isdisjoint(
        way.__code__.co_names
    ):
        return False
    state = part.__getstate__()
    left_out = (x for name, x in vars(part).items() if isinstance(state, dict) and state.get(name) is not x)
    return any(contents.digest(value, [part]) is None for value in left_out)


def _is_constructed(part: Any) -> bool:
    """Whether it is an EzPickle, of Gymnasium or of the old gym."""
    return _is_remade(part) and "_ezpickle_args" in vars(part)


def _view(owner: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, owner, offset, strides)


def _links(parts: Parts) -> Links:
    """The parts that must stay a part of another: a view of an array, or what a constructor has opened."""
    links: Links = {}
    for part in parts.values():
        if _is_constructed(part):
            arguments = _parts([part._ezpickle_args, part._ezpickle_kwargs])
            for name, value in vars(part).items():
                if id(value) not in arguments and contents.digest(value, [part]) is None:
                    links[id(value)] = getattr, (part, name, None)
    for key, part in parts.items():
        if type(part) is np.ndarray and (owner := contents.memory_owner(part)) is not part:
            if id(owner) in parts and owner.flags.c_contiguous and not owner.dtype.hasobject:
                offset = part.ctypes.data - owner.ctypes.data
                links.setdefault(key, (_view, (owner, part.shape, part.dtype, offset, part.strides)))
        elif (
            isinstance(part, BuiltinMethodType)
            and id(part.__self__) in parts
            and (id(part.__self__) in links or contents.digest(part.__self__) is not None)
        ):
            links[key] = getattr, (part.__self__, part.__name__)
    return links


@contextlib.contextmanager
def _spare(part: Any) -> Iterator[Any]:
    """What its class makes as a copy, always with the same numbers from the global generators."""
    with GlobalGenerators():
        spare = copy.deepcopy(part)
        try:
            yield spare
        finally:
            if is_instance(spare) and innermost(spare) is spare and hasattr(spare, "close"):
                spare.close()


def _check_identifiers(part: Any, made: Any) -> None:
    """A number or a name that is new with each construction may be a connection's id, or a random goal."""
    own = vars(made)
    names = [
        name
        for name, value in vars(part).items()
        if type(value) in (int, str) and type(own.get(name)) is type(value) and own[name] != value
    ]
    if names := [name for name in names if name != "_np_random_seed"]:
        with _spare(part) as first, _spare(part) as second:
            for name in (name for name in names if vars(first)[name] != vars(second)[name]):
                raise ValueError(f"{name} is new in each copy, and may be a setting or a handle")


def _check_attached(part: Any, made: Any, found: dict[str, Any]) -> None:
    """What cannot be copied must come from the constructor or from playing, unless it only draws."""
    missing = [
        name
        for name, value in found.items()
        if isinstance(value, contents.Opaque)
        and type(vars(made).get(name)) is not type(vars(part)[name])
        and not value.kind.startswith("pygame")
    ]
    if missing and _is_constructed(part):  # any other class has chosen to do without it
        with _spare(part) as spare:
            if is_instance(spare):
                with contextlib.suppress(Exception):  # a random action may be forbidden
                    spare.reset()
                    spare.step(spare.action_space.sample())
            for name in (
                name for name in missing if type(vars(spare).get(name)) is not type(vars(part)[name])
            ):
                raise ValueError(f"{name} was set after its construction, and has no copy")


def _deep_copy(env: Any, memo: dict[int, Any]) -> Any:
    parts = _parts([env])
    if any(isinstance(part, weakref.ref) and is_instance(part()) for part in parts.values()):
        raise ValueError("a weak reference would still lead to the original")
    with Closures(parts).copied(memo):
        for key, (get, arguments) in _links(parts).items():
            memo[key] = get(*copy.deepcopy(arguments, memo))
        result = copy.deepcopy(env, memo)
        for part in filter(_is_remade, parts.values()):
            if (made := memo.get(id(part), part)) is part:
                continue
            # What a class gives all its copies, such as a large table, stays shared.
            lost = {
                name: value for name, value in vars(part).items() if vars(made).get(name, made) is not value
            }
            found = contents.read(lost, [part])
            _check_identifiers(part, made)
            _check_attached(part, made, found)
            contents.write(made, copy.deepcopy(found, memo))
    if innermost(result) is innermost(env):
        raise ValueError("its __deepcopy__ gives the same object")
    return result


def duplicate(env: Any) -> Any:
    """A copy of `env` as it is now, whose generators have seeds of their own."""
    memo: dict[int, Any] = {}
    try:
        result = _deep_copy(env, memo)
    except Exception as error:
        raise UsageError(
            f"Evaluation and n_envs above 1 need copies of the environment, and {type(env).__name__} cannot "
            f"be copied ({error}). Pass a factory, a function that makes a new one: env=lambda: MyEnv(...). "
            f"{ONLY_ONE}"
        ) from error
    reseed_copies(memo.values())
    return result


class _Pickler(cloudpickle.Pickler):
    """Notes the objects that it `met`, and keeps the file names of code, which tracebacks need."""

    def __init__(self, file: io.BytesIO, links: Links) -> None:
        super().__init__(file)
        self.links, self.met = links, list[Any]()

    def reducer_override(self, obj: Any) -> Any:
        self.met.append(obj)
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return self.links.get(id(obj)) or super().reducer_override(obj)


def pack(factory: Callable[[], Any]) -> bytes:
    """`factory` for another process, with any environment in it as it is now."""
    parts = _parts([factory])
    trial = _Pickler(io.BytesIO(), _links(parts))
    trial.dump(factory)  # this finds what functions refer to, too
    parts |= _parts(each for each in trial.met if _is_remade(each) or is_instance(each))
    found = []
    for part in filter(_is_remade, parts.values()):
        found.append((part, contents.read(vars(part), [part])))
        with _spare(part) as made:
            _check_identifiers(part, made)
            _check_attached(part, made, found[-1][1])
    packed = io.BytesIO()
    _Pickler(packed, _links(parts)).dump((factory, found))
    return packed.getvalue()


def unpack(packed: bytes) -> Callable[[], Any]:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    factory, found = unpickler.load()
    for part, attributes in found:
        contents.write(part, attributes)
    reseed_copies(unpickler.memo.copy().values())
    return factory
