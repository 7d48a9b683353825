"""What an exported model says of itself: how to build its input, and how to read its output."""

import json
import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Text

import msrl
from msrl.agent.acting.predictor import Predictor
from msrl.blocks.envs.spaces.leaves import leaves
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec

README = """A greedy policy, trained with msrl. The metadata "observation" and "action" are JSON.

Input: a batch of rows of that `shape` and `dtype`. A row is its `parts`, each flattened, one after the other.
A part is what `keys` lead to in the environment's observation, unscaled: any scaling is inside the model.
With `transpose`, its axes are first put in that order. With `one_hot`, each element becomes `choices`
flags, of which number (value - `first`) is 1. With `text`, each lower-case word, and each pair of
neighbours joined by a space, adds 1 at (its CRC-32 modulo `size`).
A `mask` comes last: 1 for an allowed choice, 0 for the others.
With `frames` above 1, the first axis of each part holds that many observations, oldest first; an episode's
first observation stands in for those before it.

Output: a batch of rows. For each of the action's `parts`, take `size` numbers from `start` on, add `first` or
`round` them if it says so, and give them its `shape` and `dtype`.
Continuous actions are in the environment's units.

A recurrent policy also takes `state`, which is zeros at an episode's start, and gives `next_state`.
A group's policy lists its "agents". A row is one agent's, and the part "id" is its place in that list."""


def metadata(predictor: Predictor) -> dict[str, str]:
    return {
        "observation": json.dumps(
            _observation(predictor.observation_spec, predictor.action_spec, predictor.settings)
        ),
        "action": json.dumps(_action(predictor.action_spec)),
        "environment": predictor._environment.title,
        "steps": str(predictor.steps),
        "msrl_version": msrl.__version__,
    } | ({"agents": json.dumps(_keys(tuple(predictor.members)))} if predictor.members else {})


def _keys(keys: tuple[Any, ...]) -> list[Any]:
    return [key if isinstance(key, str | int) else str(key) for key in keys]


def _observation(spec: ObservationSpec, actions: ActionSpec, settings: Any) -> dict[str, Any]:
    parts, start = [], 0
    for part in spec.parts:
        entry = {"keys": _keys(part.keys), "shape": part.shape, "start": start, "size": part.size}
        if part.axes:
            entry["transpose"] = part.axes
        if part.one_hot:
            entry["one_hot"] = [{"first": each.start, "choices": len(each)} for each in part.one_hot]
        if isinstance(part.leaf, Text):
            entry["text"] = True
        parts.append(entry)
        start += part.size
    mask = {"start": start, "size": spec.mask_size, "choices": actions.choices, "source": spec.mask_source}
    return {
        "shape": spec.shape,
        "dtype": spec.dtype.name,
        "frames": max(spec.frame_stack, settings.frame_stack),
        "parts": parts,
        "mask": mask if spec.mask_size else None,
    }


def _action(spec: ActionSpec) -> dict[str, Any]:
    parts, start = [], 0
    for keys, leaf in leaves(spec.space, "action"):
        shape = leaf.shape or ()
        size = math.prod(shape)
        entry = {"keys": _keys(keys), "shape": shape, "dtype": str(leaf.dtype), "start": start, "size": size}
        if not isinstance(leaf, Box):
            entry["first"] = np.broadcast_to(getattr(leaf, "start", 0), shape).ravel().tolist()
        elif leaf.dtype != spec.dtype and np.dtype(leaf.dtype).kind != "f":
            entry["round"] = True
        parts.append(entry)
        start += size
    return {"kind": spec.kind, "shape": spec.shape, "dtype": spec.dtype.name, "parts": parts}
