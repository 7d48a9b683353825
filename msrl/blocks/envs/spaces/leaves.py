"""The ends of a nested Gymnasium space."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Text, Tuple

from msrl.errors import UsageError

Keys = tuple[Any, ...]
Leaf = Box | Discrete | MultiDiscrete | MultiBinary | Text


def leaves(space: Space, role: str, keys: Keys = ()) -> Iterator[tuple[Keys, Leaf]]:
    """The spaces at the ends of nested Dicts and Tuples, each with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from leaves(child, role, (*keys, key))
    elif isinstance(space, Leaf) and (not isinstance(space, Text) or (role == "observation" and keys)):
        yield keys, space
    else:
        raise UsageError(
            f"The space of {leaf_name(role, keys)} is {space!r}, which is not supported. "
            "Use gymnasium.spaces' Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
            + " Text may be a part of an observation." * isinstance(space, Text)
            + " gymnasium.wrappers.FilterObservation leaves a part out."
            * (role == "observation" and bool(keys))
        )


def leaf_name(role: str, keys: Keys) -> str:
    return f"the {role}" + "".join(f"[{key!r}]" for key in keys)


def leaf_choices(leaf: Leaf) -> list[int]:
    """How many values each element of a discrete space has."""
    if isinstance(leaf, Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.ravel().tolist()
    return [2] * leaf_size(leaf)


def leaf_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape or ())


def dict_in_order(items: Sequence[tuple[Any, Space]]) -> Dict:
    space = Dict(items)
    space.spaces = dict(items)  # whether or not this version of Gymnasium sorts them
    return space
