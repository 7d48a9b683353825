"""Gymnasium's spaces as the plain arrays that networks and buffers work on."""

import functools
import itertools
import math
import operator
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Text, Tuple

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.leaves import Keys, Leaf, leaf_choices, leaf_name, leaf_size, leaves
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY, flat_mask
from msrl.errors import UsageError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
NO_BOUND = 1e30  # environments write the largest float for infinity
_LEAST_SIDE = 8  # of an image that is not uint8; anything narrower is a table
_TEXT_PLACES = 256


def _bounds(leaf: Leaf) -> np.ndarray:
    """The lower and the upper ones [2, size]."""
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    return np.tile([[-np.inf], [np.inf]], leaf_size(leaf))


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


class _Part:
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
        self.axes = axes if self.bytes or (float_images and self.side >= _LEAST_SIDE) else None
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
        observation = self.find(observation)
        try:
            value = np.asarray(observation)
        except ValueError:
            value = np.array(None)
        if value.dtype.kind not in "biuf":
            raise EnvError(f"Expected numbers of shape {self.shape} as {self.name}, got {observation!r:.80}.")
        if value.shape != self.shape and not (value.size == 1 == math.prod(self.shape)):
            raise EnvError(f"The shape of {self.name} is {value.shape}, but its space says {self.shape}.")
        if value.dtype.kind == "f" and not float(np.abs(value).max(initial=0)) <= _FLOAT32_MAX:
            fault = "NaN" if np.isnan(value).any() else "infinity (as float32)"
            raise EnvError(f"There is {fault} in {self.name}: {np.array2string(value, threshold=20)}.")
        if self.bytes and value.dtype != np.uint8 and (value != value.astype(np.uint8)).any():
            raise EnvError(
                f"The pixels of {self.name} must be whole numbers from 0 to 255, as its space says."
            )
        return value.reshape(self.shape)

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


class _TextPart(_Part):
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


def _last_frame(stack: Any, space: Space) -> Any:
    if isinstance(space, Dict):
        return {key: _last_frame(stack[key], child) for key, child in space.items()}
    return tuple(map(_last_frame, stack, space)) if isinstance(space, Tuple) else stack[-1]


@dataclass(frozen=True)
class ObservationSpec:
    """An observation as one array.

    A lone image without a mask is uint8 [C,H,W]; its channels are `frame_stack` frames, oldest first.
    Anything else is a float32 vector: each of `images` (CHW, unscaled, the uint8 ones first), then the other
    leaves, the discrete ones one-hot, then `mask_size` flags that are 1 for an allowed action.
    """

    space: Space
    shape: tuple[int, ...]
    dtype: np.dtype
    images: tuple[tuple[int, int, int], ...]
    mask_size: int
    frame_stack: int
    parts: tuple[_Part, ...] = field(repr=False, compare=False)
    #: Or "method", or "observation", or "wrapper" for one of those two beneath an action wrapper.
    mask_source: str = "info"
    masked_actions: Space | None = field(default=None, repr=False, compare=False)  # to read a nested mask by
    masks_may_lapse: bool = field(
        default=False, repr=False, compare=False
    )  # in a run from before that was refused

    @classmethod
    def of(
        cls,
        space: Space,
        mask_size: int = 0,
        frame_stack: int = 1,
        *,
        float_images: bool = False,
        mask_source: str = "info",
    ) -> "ObservationSpec":
        """With a `frame_stack` above 1, `space` is the stacked one: its first axis counts the frames.

        With `float_images`, a Box of any dtype and bounds is an image if it has the shape of one.
        """
        stacked = frame_stack > 1 and isinstance(space, Box) and space.shape[:1] == (frame_stack,)
        parts = [
            _TextPart(keys, leaf) if isinstance(leaf, Text) else _Part(keys, leaf, stacked, float_images)
            for keys, leaf in leaves(space, "observation")
        ]
        parts.sort(key=lambda part: (not part.bytes, part.axes is None))
        images = tuple(part.image_shape() for part in parts if part.axes)
        if isinstance(space, Box) and parts[0].bytes and not mask_size:
            frames = frame_stack if stacked else 1
            return cls(space, images[0], np.dtype(np.uint8), images, 0, frames, tuple(parts))
        size = sum(part.size for part in parts)
        if size == 0:
            raise UsageError(f"The observation space {space} is empty.")
        shape, dtype = (size + mask_size,), np.dtype(np.float32)
        return cls(space, shape, dtype, images, mask_size, 1, tuple(parts), mask_source)

    @property
    def pixels(self) -> int:
        """How many elements, from the first on, are whole numbers from 0 to 255."""
        return sum(part.size for part in self.parts if part.bytes)

    @property
    def has_units(self) -> bool:
        """Whether any part is a measurement, and neither an image nor a category."""
        return any(isinstance(part.leaf, Box) and part.axes is None for part in self.parts)

    @property
    def image_size(self) -> int:
        """How many elements, from the first on, belong to `images`."""
        return sum(map(math.prod, self.images))

    @property
    def image_scale(self) -> list[float]:
        """For each of `images`, the factor that a network takes it with."""
        return [part.image_scale() for part in self.parts if part.axes]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What a network takes: a lone image as [C,H,W], and anything else flat, without the mask.

        With a mask from `info` an image is flat too, since users' models were promised that.
        """
        flat = self.mask_size and self.mask_source == "info" and self.pixels
        if self.images and isinstance(self.space, Box) and not flat:
            return self.images[0]
        return (self.shape[0] - self.mask_size,)

    def flattened_images(self) -> list[str]:
        """The parts that are read as vectors, though they look like images. Two short axes may be a table."""
        flat = [part for part in self.parts if part.axes is None]
        return [
            f"{p.name}, {p.leaf}," for p in flat if p.side >= _LEAST_SIDE * (2 if len(p.shape) == 2 else 1)
        ]

    @property
    def image_axes(self) -> tuple[int, ...] | None:
        """For a space that is one image, the transposition that puts its height and width last."""
        return self.parts[0].axes if isinstance(self.space, Box) else None

    def mask_in(self, observation: Any) -> Any:
        """The observation's own mask, if the policy's masks come from there. Otherwise None."""
        space = self.space.get(MASK_KEY) if isinstance(self.space, Dict) else None
        mask = observation.get(MASK_KEY) if isinstance(observation, Mapping) else None
        if self.mask_source != "observation" or space is None or mask is None:
            return None
        is_stacked = sum(leaf_size(leaf) for _, leaf in leaves(space, "observation")) > self.mask_size
        return _last_frame(mask, space) if is_stacked else mask

    def encode(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """A new array of `shape` and `dtype`. Without `action_mask`, every action is allowed."""
        out = np.empty(math.prod(self.shape), self.dtype)
        start = 0
        for part in self.parts:
            part.write(observation, out[start : start + part.size])
            start += part.size
        if self.mask_size:
            out[start:] = (
                1 if action_mask is None else flat_mask(action_mask, self.mask_size, self.masked_actions)
            )
        return out.reshape(self.shape)

    def encode_array(self, batch: Any) -> np.ndarray | None:
        """`encode` for a faultless array of a Box's members, with no loop over its rows. Otherwise None."""
        if not isinstance(self.space, Box) or self.mask_size or not isinstance(batch, np.ndarray):
            return None
        if batch.shape[1:] != self.space.shape or not batch.ndim or batch.dtype.kind not in "biuf":
            return None
        if self.pixels and batch.dtype != np.uint8:
            return None
        if axes := self.image_axes:
            batch = batch.transpose(0, *(axis + 1 for axis in axes))
        with np.errstate(over="ignore"):
            encoded = batch.astype(self.dtype).reshape(len(batch), *self.shape)
        return encoded if np.isfinite(encoded).all() else None


@dataclass(frozen=True)
class ActionSpec:
    """An action as one array: int32 [] or [K], counted from 0, or float32 [D] in the environment's units.

    A mixed one is float32, with both kinds of entry in the space's order. The discrete ones have no bounds.
    """

    space: Space
    kind: Literal["discrete", "multi-discrete", "continuous", "mixed"]
    shape: tuple[int, ...]
    dtype: np.dtype
    choices: tuple[int, ...]
    low: np.ndarray = field(compare=False)
    high: np.ndarray = field(compare=False)

    @classmethod
    def of(cls, space: Space) -> "ActionSpec":
        ends = [leaf for _, leaf in leaves(space, "action")]
        boxes = [leaf for leaf in ends if isinstance(leaf, Box)]
        if not any(map(leaf_size, ends)):
            raise UsageError(f"The action space {space} is empty.")
        choices = tuple(count for leaf in ends if not isinstance(leaf, Box) for count in leaf_choices(leaf))
        if boxes:
            with np.errstate(over="ignore"):
                low, high = np.concatenate([_bounds(leaf) for leaf in ends], 1).astype(np.float32)
            kind: Any = "mixed" if choices else "continuous"
            return cls(space, kind, low.shape, np.dtype(np.float32), choices, low, high)
        low, high = np.zeros(len(choices), np.float32), np.array(choices, np.float32) - 1
        if isinstance(space, Discrete):
            return cls(space, "discrete", (), np.dtype(np.int32), choices, low, high)
        return cls(space, "multi-discrete", low.shape, np.dtype(np.int32), choices, low, high)

    @property
    def is_choice(self) -> np.ndarray:
        """Which entries are discrete."""
        ends = [leaf for _, leaf in leaves(self.space, "action")]
        return np.repeat([not isinstance(leaf, Box) for leaf in ends], [leaf_size(leaf) for leaf in ends])

    def encode(self, actions: Any, count: int) -> np.ndarray:
        """The inverse of `decode`, as float64 [count, entries]. Each part of `actions` has `count` rows."""
        parts = []
        for keys, leaf in leaves(self.space, "action"):
            part = np.reshape(functools.reduce(operator.getitem, keys, actions), (count, leaf_size(leaf)))
            parts.append(part.astype(np.float64) - np.ravel(getattr(leaf, "start", 0)))
        return np.concatenate(parts, 1)

    def are_choices(self, entries: np.ndarray) -> bool:
        """Whether each discrete one of `entries` [..., entries], as `encode` gives them, is in its range."""
        chosen = entries[..., self.is_choice]
        return bool(((chosen == np.rint(chosen)) & (chosen >= 0) & (chosen < self.choices)).all())

    def best(self, scores: np.ndarray) -> np.ndarray:
        """From scores [..., sum(choices)], the highest choice [..., len(choices)] of each element."""
        parts = np.split(scores, np.cumsum(self.choices[:-1], dtype=int), -1)
        return np.stack([part.argmax(-1) for part in parts], -1)

    def decode(self, array: Any) -> Any:
        """The action as the environment takes it. It shares no memory with `array`."""
        return _assemble(self.space, np.ravel(array))[0]


def _assemble(space: Any, values: np.ndarray) -> tuple[Any, np.ndarray]:
    """A member of `space` made from the first of `values`, and the values that are left."""
    if isinstance(space, Discrete):
        return int(values[0]) + int(space.start), values[1:]
    if isinstance(space, Dict | Tuple):
        members = []
        for child in space.values() if isinstance(space, Dict) else space:
            member, values = _assemble(child, values)
            members.append(member)
        return (dict(zip(space, members, strict=True)) if isinstance(space, Dict) else tuple(members)), values
    size = math.prod(space.shape)
    member = values[:size].reshape(space.shape)
    if isinstance(space, MultiDiscrete):
        member = member + space.start
    elif isinstance(space, Box) and space.dtype != np.float32:
        # A bound that was rounded to float32 can lie just outside the space.
        member = member.astype(np.float64) if space.dtype.kind == "f" else np.rint(member)
        member = np.clip(member, space.low, space.high)
    return np.array(member, space.dtype), values[size:]
