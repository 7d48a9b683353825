"""An action mask, however it is nested, as one flag for each choice."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.leaves import leaf_choices, leaves

MASK_KEY = "action_mask"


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
    if isinstance(nested, Mapping):  # by the action's number, or else in the order given
        by_number = all(isinstance(key, int | np.integer) for key in nested)
        nested = [nested[key] for key in (sorted(nested) if by_number else nested)]
    if not isinstance(nested, tuple | list):
        if (array := np.asarray(nested)).ndim > 1 and array.size and space is not None:
            _check_pieces([array.shape[-1]] * (array.size // array.shape[-1]), space)
        return array.ravel().tolist()
    if isinstance(space, Tuple) and len(space) == len(nested) and not all(map(np.isscalar, nested)):
        return [flag for key, child in enumerate(space) for flag in _of_part(nested[key], child, key)]
    pieces = [_numbers(piece, None) for piece in nested]
    if space is not None and len(pieces) > 1:
        _check_pieces(list(map(len, pieces)), space)
    return [number for piece in pieces for number in piece]


def _check_pieces(sizes: list[int], space: Space) -> None:
    """The pieces must split the elements' flags or join them. Others are in another order, or transposed."""
    choices = _choices(space)
    ends, due = set(accumulate(sizes)), set(accumulate(choices))
    if sum(sizes) == sum(choices) and not (ends <= due or due <= ends):
        raise EnvError(f"The action mask has pieces of {sizes} flags, for {choices} choices.")


def _of_part(mask: Any, part: Space, key: Any) -> list[Any]:
    flags, choices = _numbers(mask, part), _flag_count(part)
    if len(flags) != choices:
        raise EnvError(
            f"The action mask has {len(flags)} flags for the part {key!r}, which has {choices} choices."
        )
    return flags


def _choices(space: Space) -> list[int]:
    return [n for _, leaf in leaves(space, "action") if not isinstance(leaf, Box) for n in leaf_choices(leaf)]


def _flag_count(space: Space) -> int:
    return sum(_choices(space))
