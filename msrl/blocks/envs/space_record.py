"""A run's spaces as JSON, and whether other spaces mean the same. MindSpore is not imported here."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Text, Tuple

from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.spaces.leaves import dict_in_order
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.errors import UsageError

Spaces = tuple[Space, Space]  # of observations, and of actions


def _bounds_to_json(bounds: np.ndarray) -> Any:
    """One number where all are equal. JSON has no infinity, so that is text."""
    values = bounds.ravel()[: 1 if (bounds == bounds.flat[0]).all() else None] if bounds.size else np.zeros(1)
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def to_json(space: Space, key_as: Callable[[Any], Any] = str) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"Dict": [[key_as(key), to_json(child, key_as)] for key, child in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"Tuple": [to_json(child, key_as) for child in space.spaces]}
    if isinstance(space, Text):
        return {"Text": {}}  # neither its length nor its letters change how it is read
    if isinstance(space, Box):
        low, high = _bounds_to_json(space.low), _bounds_to_json(space.high)
        return {"Box": {"shape": list(space.shape), "dtype": space.dtype.name, "low": low, "high": high}}
    if isinstance(space, Discrete):
        return {"Discrete": {"n": int(space.n), "start": int(space.start)}}
    if isinstance(space, MultiDiscrete):
        return {"MultiDiscrete": {"nvec": space.nvec.tolist(), "start": space.start.tolist()}}
    return {"MultiBinary": list(space.shape or ())}


def from_json(record: dict[str, Any]) -> Space:
    ((kind, content),) = record.items()
    if kind == "Dict":
        return dict_in_order([(key, from_json(child)) for key, child in content])
    if kind == "Tuple":
        return Tuple(map(from_json, content))
    if kind == "Box":
        shape, dtype = tuple(content["shape"]), np.dtype(content["dtype"])
        low, high = (np.resize(np.array(content[key], dtype), shape) for key in ("low", "high"))
        return Box(low, high, shape, dtype.type)
    if kind == "Text":
        return Text(256, min_length=0, charset=string.printable)
    if kind == "MultiBinary":
        return MultiBinary(content[0] if len(content) == 1 else content)
    return {"Discrete": Discrete, "MultiDiscrete": MultiDiscrete}[kind](**content)


def in_order_of(space: Space, model: Space) -> Space:
    """`space`, with the keys of each Dict in the order that they have in `model`."""
    if isinstance(space, Dict) and isinstance(model, Dict):
        own = {str(key): key for key in space.spaces}
        if own.keys() == set(map(str, model.spaces)):
            pairs = [(own[str(key)], child) for key, child in model.spaces.items()]
            return dict_in_order([(key, in_order_of(space[key], child)) for key, child in pairs])
    if isinstance(space, Tuple) and isinstance(model, Tuple) and len(space) == len(model):
        return Tuple(map(in_order_of, space.spaces, model.spaces))
    return space


def _difference(old: Any, new: Any, name: str, bounds_matter: bool) -> str | None:
    """How `new` differs from `old` in meaning. Its Dicts are in the order of `old`."""
    if isinstance(old, Dict | Tuple):
        keys: Any = (lambda space: list(space.spaces)) if isinstance(old, Dict) else (lambda s: range(len(s)))
        alike = isinstance(new, Dict if isinstance(old, Dict) else Tuple)
        if not alike or list(map(str, keys(old))) != list(map(str, keys(new))):
            return f"{name} has other parts"
        pairs = zip(keys(old), keys(new), strict=True)
        found = (_difference(old[a], new[b], f"{name}[{a!r}]", bounds_matter) for a, b in pairs)
        return next(filter(None, found), None)
    if not (isinstance(old, Box) and isinstance(new, Box)):
        return None if to_json(old) == to_json(new) else f"{name} has other values"
    if old.shape != new.shape:
        return f"{name} has another shape"
    if not bounds_matter:
        return None
    if not all(np.allclose(*pair, rtol=1e-6, atol=0) for pair in ((old.low, new.low), (old.high, new.high))):
        return f"{name} has other bounds"
    return None if (old.dtype.kind == "f") == (new.dtype.kind == "f") else f"{name} has another dtype"


def difference(trained: Spaces, found: Spaces, settings: Any, masked: bool = False) -> str | None:
    """What a policy that was `trained` in these spaces would take wrongly in those that were `found`.

    An observation's bounds often follow from a data set, so they count only where a network scales by them.
    """
    observations, actions = (in_order_of(new, old) for old, new in zip(trained, found, strict=True))
    if fault := _difference(trained[0], observations, "the observation", settings.scale_observations):
        return fault
    if fault := _difference(trained[1], actions, "the action", True):
        return fault
    old, new = (
        ObservationSpec.of(space, float_images=bool(settings.float_images))
        for space in (trained[0], observations)
    )
    if (
        old.images != new.images
        or old.pixels != new.pixels
        or not np.allclose(old.image_scale, new.image_scale)
    ):
        return "the observation's images have another range"
    if masked and to_json(actions) != to_json(found[1]):
        return "the action's parts, and so the flags of a mask, come in another order"
    return None


def require_same(trained: Spaces, found: Spaces, settings: Any, masked: bool = False) -> None:
    if fault := difference(trained, found, settings, masked):
        old, new = (
            Agents.of(ObservationSpec.of(each[0]), ActionSpec.of(each[1])) for each in (trained, found)
        )
        if old or new:
            raise UsageError(
                f"The policy is for {old or 'one agent'}, but this environment has {new or 'one'}."
            )
        raise UsageError(
            f"The policy sees {trained[0]} and acts in {trained[1]}, but this environment has {found[0]} and "
            f"{found[1]}: {fault}. Wrap the environment so that it has the policy's spaces."
        )
