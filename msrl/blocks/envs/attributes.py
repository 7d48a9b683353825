"""Getting, setting and calling attributes under an environment's wrappers. MindSpore is not imported here."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from msrl.blocks.envs.layers import innermost, layers, owner_of
from msrl.errors import UsageError, suggestion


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
    base = innermost(env)
    return isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(base.call("has_wrapper_attr", name))


def apply(env: Any, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
    """Do "get", "set" or "call". To set, `arguments` holds the value.

    There is one result, unless `env` is a vector of lone environments that have the attribute.
    """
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
