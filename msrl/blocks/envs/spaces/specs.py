"""Gymnasium's spaces as the plain arrays that networks and buffers work on."""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Text, Tuple

from msrl.blocks.envs.spaces.leaves import Leaf, leaf_choices, leaf_size, leaves
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY, flat_mask
from msrl.blocks.envs.spaces.parts import LEAST_SIDE, Part, TextPart
from msrl.errors import UsageError


def _bounds(leaf: Leaf) -> np.ndarray:
    """The lower and the upper ones [2, size]."""
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    return np.tile([[-np.inf], [np.inf]], leaf_size(leaf))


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
    parts: tuple[Part, ...] = field(repr=False, compare=False)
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
            TextPart(keys, leaf) if isinstance(leaf, Text) else Part(keys, leaf, stacked, float_images)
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
            f"{p.name}, {p.leaf}," for p in flat if p.side >= LEAST_SIDE * (2 if len(p.shape) == 2 else 1)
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
        return _assemble(self.space, np.asarray(array).ravel())[0]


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
