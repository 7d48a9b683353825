"""Finding action masks, in whichever way an environment gives them. MindSpore is not imported here."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.spaces import Dict, MultiDiscrete, flatdim

from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.layers import Tap, Transparent, layers, owner_of
from msrl.blocks.envs.spaces import ActionSpec

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"


def layer_with_mask(env: Any, space_name: str, actions: ActionSpec) -> Any:
    """The outermost layer whose observation has a key with a flag for each choice, or None."""
    sizes = []
    for layer in layers(env):
        space = getattr(layer, space_name, None)
        if isinstance(space, Dict) and MASK_KEY in space.spaces:
            part = space[MASK_KEY]
            sizes.append(part.nvec.size if isinstance(part, MultiDiscrete) else flatdim(part))
            if sizes[-1] == sum(actions.choices):
                return layer
    if sizes:
        warnings.warn(
            f"The observation's {MASK_KEY!r} has {sizes[-1]} entries for {sum(actions.choices)} choices, "
            "so it masks nothing. Give it a flag for each choice, or set action_masks: info.",
            EnvWarning,
            stacklevel=1,
        )
    return None


class MasksInInfo(Transparent):
    """Puts the mask into `info`, where the rest of msrl reads it, unless one is there already."""

    def __init__(self, env: gymnasium.Env, owner: Any, tap: Tap | None) -> None:
        super().__init__(env)
        self._owner, self._tap = owner, tap
        self.mask_source = "method" if tap is None else "observation"

    def _mask(self) -> Any:
        if self._tap is not None:
            return self._tap.observation[MASK_KEY]
        mask = getattr(self._owner, MASK_METHOD)
        return mask() if callable(mask) else mask

    def reset(self, **arguments: Any) -> Any:
        result: Any = self.env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result  # the caller says what is wrong with it
        if result[1].get(MASK_KEY) is not None:
            self.mask_source = "info"
            return result
        return result[0], {**result[1], MASK_KEY: self._mask()}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated and info.get(MASK_KEY) is None:
            try:
                info = {**info, MASK_KEY: self._mask()}
            except Exception:
                if not truncated:  # other libraries never ask after an episode's end, so it may fail there
                    raise
        return observation, reward, terminated, truncated, info


def with_masks(env: gymnasium.Env) -> gymnasium.Env:
    """`env`, wrapped if any of its layers has an `action_masks()` method or a mask in its observation."""
    actions = ActionSpec.of(env.action_space)
    if not actions.choices or any(isinstance(layer, MasksInInfo) for layer in layers(env)):
        return env
    if (owner := owner_of(env, MASK_METHOD)) is not None:
        return MasksInInfo(env, owner, None)
    layer = layer_with_mask(env, "observation_space", actions)
    return env if layer is None else MasksInInfo(env, None, Tap.on(layer))


def mask_source(env: gymnasium.Env) -> str:
    """After a reset that gave a mask: whether it came from "info", the "method" or the "observation"."""
    return next((layer.mask_source for layer in layers(env) if isinstance(layer, MasksInInfo)), "info")
