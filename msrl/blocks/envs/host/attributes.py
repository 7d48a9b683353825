"""Getting, setting and calling attributes under an environment's wrappers."""

import copy
import inspect
import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from msrl.blocks.envs.host.async_vector import require_workers
from msrl.blocks.envs.host.copying import contents
from msrl.blocks.envs.host.layers import Converter, Transparent, innermost, layers, owner_of
from msrl.errors import UsageError, suggestion

_LAZY = ("_cached_spec", "_np_random", "_np_random_seed")  # Gymnasium fills these in when they are first read
# A draw changes these, but not the task.
_NO_SETTINGS = (property, gymnasium.Space, np.random.Generator, np.random.RandomState, random.Random)


class NoSuchAttribute(UsageError, AttributeError):
    """No layer of an environment has the name that was asked for."""


def _missing(env: Any, name: str) -> NoSuchAttribute:
    names = sorted({key for layer in layers(env) for key in dir(layer) if not key.startswith("_")})
    near = suggestion(name, names)
    return NoSuchAttribute(
        f"Neither {type(innermost(env)).__name__} nor its wrappers have {name!r}. "
        + (near if near.startswith("Did") else "Give it a first value in __init__.")
    )


def members_have(env: Any, name: str) -> bool:
    """Whether `env` is one of Gymnasium's vectors of lone environments, and those have the attribute."""
    require_workers(env)
    base = innermost(env)
    return isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(base.call("has_wrapper_attr", name))


def _survey(env: Any) -> dict[str, int]:
    """A number for each attribute, which changes when it does."""
    found, known = dict[str, int](), list(layers(env))
    for layer in reversed([each for each in known if not isinstance(each, Transparent | Converter)]):
        own = {name: getattr(type(layer), name) for name in dir(type(layer)) if not name.startswith("__")}
        own |= getattr(layer, "__dict__", {})
        found |= {name: _mark(value, known) for name, value in own.items() if name not in _LAZY}
    return found


def _mark(value: Any, known: list[Any]) -> int:
    if inspect.ismethod(value):
        return 0
    if inspect.isroutine(value) or isinstance(value, _NO_SETTINGS):
        return id(value)
    digest = contents.digest(value, known)
    return hash(digest or (id(value), contents.digest(contents.read({"": value}, known), known)))


def apply(env: Any, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
    """Do "get", "set" or "call". Or "survey" all attributes.

    To set, `arguments` holds the value. With the keyword `copy`, the environment gets a copy of its own.
    There is one result, unless `env` is a vector of lone environments that have the attribute.
    """
    if operation == "survey":
        return [_survey(env)]
    if operation == "set" and keywords.get("copy"):
        arguments, keywords = copy.deepcopy(arguments), {}
    owner = owner_of(env, name)
    in_wrapper = owner is not None and not isinstance(owner, SyncVectorEnv | AsyncVectorEnv)
    if not in_wrapper and members_have(env, name):  # asking a subprocess for what it lacks would end it
        method = (name,) if operation == "call" else (f"{operation}_wrapper_attr", name)
        return list(innermost(env).call(*method, *arguments, **keywords))
    if owner is None:
        raise _missing(env, name)
    if operation == "set":
        setattr(owner, name, *arguments)
        return []
    found = getattr(owner, name)
    if operation == "get":
        return [found]
    if not callable(found):
        raise UsageError(f"{type(owner).__name__}.{name} is no method. Read it with get_attr.")
    return [found(*arguments, **keywords)]
