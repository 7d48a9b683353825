"""The leaves of an observation: how each is checked, and written into the encoded array."""

import functools
import itertools
import math
import re
import zlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.leaves import Keys, Leaf, leaf_choices, leaf_name

_FLOAT32_MAX = float(np.finfo(np.float32).max)
NO_BOUND = 1e30  # environments write the largest float for infinity
LEAST_SIDE = 8  # of an image that is not uint8; anything narrower is a table
_TEXT_PLACES = 256


def _holds_bytes(leaf: Leaf) -> bool:
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8):
        return False
    return bool((leaf.low == 0).all() and (leaf.high == 255).all())


def _image_axes(leaf: Leaf, stacked: bool) -> tuple[int, ...] | None:
    """The transposition that puts an image's height and width last, or None for a shape that no image has."""
    if not isinstance(leaf, Box):
        return None
    stacked = stacked or len(leaf.shape) == 4
    frame = leaf.shape[stacked:]
    if len(frame) not in (2, 3):
        return None
    if len(frame) == 3 and frame[2] <= frame[0]:  # The channels are at the shorter end.
        return (0, 3, 1, 2) if stacked else (2, 0, 1)
    return tuple(range(len(leaf.shape)))


def fits_float32(values: np.ndarray) -> bool:
    """No NaN does. The sum of squares is the quickest way to tell, unless it overflows."""
    return float(np.vdot(values, values)) <= _FLOAT32_MAX or float(np.abs(values).max()) <= _FLOAT32_MAX


class Part:
    """One leaf of an observation, and how it is written into the encoded array."""

    def __init__(self, keys: Keys, leaf: Leaf, stacked: bool, float_images: bool) -> None:
        self.keys = keys
        self.name = leaf_name("observation", keys)
        self.leaf = leaf
        self.shape: tuple[int, ...] = leaf.shape or ()
        self.size = math.prod(self.shape)
        axes = _image_axes(leaf, stacked)
        self.side = min(self.shape[axis] for axis in axes[-2:]) if axes else 0  # the shorter one
        self.bytes = axes is not None and _holds_bytes(leaf)
        self.axes = axes if self.bytes or (float_images and self.side >= LEAST_SIDE) else None
        self.one_hot: list[range] = []
        if isinstance(leaf, Discrete | MultiDiscrete):
            starts = np.ravel(leaf.start).tolist()
            self.one_hot = [
                range(start, start + n) for start, n in zip(starts, leaf_choices(leaf), strict=True)
            ]
            self.size = sum(leaf_choices(leaf))

    def image_shape(self) -> tuple[int, int, int]:
        *channels, height, width = (self.shape[axis] for axis in self.axes or ())
        return math.prod(channels), height, width

    def image_scale(self) -> float:
        """What takes an image's values to at most 1, if they have bounds."""
        assert isinstance(self.leaf, Box)
        largest = float(np.abs(np.array([self.leaf.low, self.leaf.high], float)).max())
        return 1 / largest if 0 < largest < NO_BOUND else 1.0

    def find(self, observation: Any) -> Any:
        try:
            for key in self.keys:
                observation = observation[key]
        except (LookupError, TypeError):
            raise EnvError(f"The observation space promises {self.name}, which is missing.") from None
        return observation

    def read(self, observation: Any) -> np.ndarray:
        observation = self.find(observation) if self.keys else observation
        try:
            value = np.asarray(observation)
        except ValueError:
            value = np.array(None)
        if value.dtype.kind not in "biuf":
            raise EnvError(f"Expected numbers of shape {self.shape} as {self.name}, got {observation!r:.80}.")
        if value.shape != self.shape and not (value.size == 1 == math.prod(self.shape)):
            raise EnvError(f"The shape of {self.name} is {value.shape}, but its space says {self.shape}.")
        if value.dtype.kind == "f" and not fits_float32(value):
            fault = "NaN" if np.isnan(value).any() else "infinity (as float32)"
            raise EnvError(f"There is {fault} in {self.name}: {np.array2string(value, threshold=20)}.")
        if self.bytes and value.dtype != np.uint8 and (value != value.astype(np.uint8)).any():
            raise EnvError(
                f"The pixels of {self.name} must be whole numbers from 0 to 255, as its space says."
            )
        return value if value.shape == self.shape else value.reshape(self.shape)

    def write(self, observation: Any, out: np.ndarray) -> None:
        value = self.read(observation)
        if self.one_hot:
            out.fill(0)
            offset = 0
            for number, allowed in zip(value.ravel().tolist(), self.one_hot, strict=True):
                if number not in allowed:
                    raise EnvError(f"The value of {self.name} is {value}, outside its space {self.leaf}.")
                out[offset + int(number) - allowed.start] = 1
                offset += len(allowed)
        else:
            out[:] = (value.transpose(self.axes) if self.axes else value).ravel()

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """A batch of this leaf's members, from what `write` made of each."""
        if self.one_hot:
            flags = np.split(rows, np.cumsum([len(each) for each in self.one_hot[:-1]], dtype=int), 1)
            rows = np.stack([each.argmax(1) for each in flags], 1) + [each.start for each in self.one_hot]
        if self.axes:
            rows = rows.reshape(-1, *np.take(self.shape, self.axes)).transpose(0, *np.argsort(self.axes) + 1)
        return rows.reshape(-1, *self.shape).astype(self.leaf.dtype)


class TextPart(Part):
    """Counts of its words and of its pairs of neighbouring words, each at a place that its CRC-32 gives."""

    def __init__(self, keys: Keys, leaf: Leaf) -> None:
        super().__init__(keys, leaf, False, False)
        self.size = _TEXT_PLACES

    def write(self, observation: Any, out: np.ndarray) -> None:
        text = self.find(observation)
        text = text.decode() if isinstance(text, bytes) else text
        if not isinstance(text, str):
            raise EnvError(f"Expected text as {self.name}, got {text!r:.80}.")
        out[:] = _word_counts(text)


@functools.lru_cache(1024)
def _word_counts(text: str) -> np.ndarray:
    words = re.findall(r"\w+", text.lower())
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    return np.bincount([zlib.crc32(each.encode()) % _TEXT_PLACES for each in terms], minlength=_TEXT_PLACES)
