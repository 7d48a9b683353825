"""An action mask, however it is nested, as one flag for each choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Space, Tuple

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.leaves import leaf_choices, leaves


def flat_mask(mask: Any, size: int, actions: Space | None) -> list[Any]:
    """An action mask as `size` flags. It may come in pieces, one for each element of the action."""
    flags = _numbers(mask, actions)
    if len(flags) != size or not {0, 1}.issuperset(flags):
        raise EnvError(f"The action mask must hold {size} zeros and ones, one a choice; got {mask!r:.120}.")
    return flags


def _numbers(nested: Any, space: Any) -> list[Any]:
    """The flags in the order of `space`, which is None where it is not known.

    As in Gymnasium's `sample`, a part may have None for its mask. A continuous part may also be left out.
    """
    if nested is None and space is not None:
        return [1] * _flag_count(space)
    if isinstance(nested, Mapping) and isinstance(space, Dict):
        discrete = {key for key, child in space.spaces.items() if _flag_count(child)}
        if not discrete <= set(nested) <= set(space.spaces):
            raise EnvError(
                f"The action mask has the keys {list(nested)}, and the action {list(space.spaces)}."
            )
        return [flag for key, child in space.spaces.items() for flag in _of_part(nested.get(key), child, key)]
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    if not isinstance(nested, tuple | list):
        return np.ravel(nested).tolist()
    if isinstance(space, Tuple) and len(space) == len(nested) and not all(map(np.isscalar, nested)):
        return [flag for key, child in enumerate(space) for flag in _of_part(nested[key], child, key)]
    pieces = [_numbers(piece, None) for piece in nested]
    sizes = list(map(len, pieces))
    if isinstance(space, MultiDiscrete) and len(sizes) == space.nvec.size and sizes != leaf_choices(space):
        raise EnvError(f"The action mask has pieces of {sizes} flags, for {leaf_choices(space)} choices.")
    return [number for piece in pieces for number in piece]


def _of_part(mask: Any, part: Space, key: Any) -> list[Any]:
    flags, choices = _numbers(mask, part), _flag_count(part)
    if len(flags) != choices:
        raise EnvError(
            f"The action mask has {len(flags)} flags for the part {key!r}, which has {choices} choices."
        )
    return flags


def _flag_count(space: Space) -> int:
    return sum(sum(leaf_choices(leaf)) for _, leaf in leaves(space, "action") if not isinstance(leaf, Box))
