"""Many observations at once, and their actions, in the forms that users and vector environments have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.errors import UsageError

_SIZES = (1, 8, 64, 512)  # each compiles once, so a batch is padded to one of these


def _rows(batch: Any, space: Any = None) -> Sequence[Any]:
    """The members of a batch. A dict, and a tuple for a Tuple space, hold a batch for each part."""
    if isinstance(batch, Mapping):
        spaces = space.spaces if isinstance(space, Dict) else {}
        parts = _side_by_side([_rows(part, spaces.get(key)) for key, part in batch.items()])
        return [dict(zip(batch, row, strict=True)) for row in parts]
    if isinstance(batch, tuple) and isinstance(space, Tuple) and len(batch) == len(space):
        return _side_by_side([_rows(part, child) for part, child in zip(batch, space, strict=True)])
    if isinstance(batch, list | tuple):
        return batch
    array: Any = np.asarray(batch)
    if not array.ndim:
        raise UsageError(f"predict_batch takes a batch, and {batch!r:.60} is none. For one, call predict.")
    return array


def _side_by_side(parts: list[Sequence[Any]]) -> list[tuple[Any, ...]]:
    if len(lengths := sorted({len(part) for part in parts})) > 1:
        raise UsageError(f"The parts of a batch must be equally long, but these have {lengths} rows.")
    return list(zip(*parts, strict=True))


def _fits(spec: ObservationSpec, observation: Any) -> bool:
    try:
        spec.encode(observation)
    except EnvError:
        return False
    return True


def is_batch(spec: ObservationSpec, value: Any) -> bool:
    try:
        rows = _rows(value, spec.space)
    except (UsageError, ValueError):
        return False
    return len(rows) > 0 and _fits(spec, rows[0])


def encode(predictor: Any, observations: Any, masks: Any) -> np.ndarray:
    """Each row as `predictor.whole_row` gives it."""
    spec = predictor.observation_spec
    if predictor.agents and not all(
        isinstance(x, list | tuple | np.ndarray | None) for x in (observations, masks)
    ):
        raise UsageError("For several agents, predict_batch takes lists of what predict takes.")
    if masks is None and (whole := spec.encode_array(observations)) is not None:
        return whole
    if not (predictor.agents or is_batch(spec, observations)) and _fits(spec, observations):
        raise UsageError("predict_batch takes a batch, and this is one observation. Give it to predict.")
    rows = _rows(observations, spec.space)
    masks = [None] * len(rows) if masks is None else _rows(masks, predictor.action_spec.space)
    if len(masks) != len(rows):
        raise UsageError(f"There are {len(rows)} observations and {len(masks)} action masks.")
    encoded = np.empty((len(rows), *spec.shape), spec.dtype)
    for index, (row, mask) in enumerate(zip(rows, masks, strict=True)):
        try:
            encoded[index] = predictor.whole_row(row, mask)
        except UsageError as error:
            raise UsageError(f"Row {index} of the batch: {error}") from None
    return encoded


def padded_pieces(encoded: np.ndarray) -> Iterator[np.ndarray]:
    size = next((each for each in _SIZES if each >= len(encoded)), _SIZES[-1])
    for start in range(0, len(encoded), size):
        yield encoded.take(range(start, start + size), 0, mode="clip")  # the last row fills the rest


def decode(spec: ActionSpec, actions: np.ndarray) -> Any:
    if isinstance(spec.space, Discrete):
        return actions.astype(np.int64) + spec.space.start
    if isinstance(spec.space, Box) and spec.space.dtype == np.float32:
        return actions.reshape(len(actions), *spec.space.shape)
    out: Any = create_empty_array(spec.space, len(actions))
    return concatenate(spec.space, [spec.decode(row) for row in actions], out) if len(actions) else out
