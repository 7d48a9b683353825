"""Finding action masks, in whichever way an environment gives them. MindSpore is not imported here."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, flatdim
from gymnasium.wrappers import StickyAction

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
        if _remappers(layer, None) and space is getattr(layer.env, space_name, None):
            continue  # it passes on the mask of other actions than its own
        if isinstance(space, Dict) and MASK_KEY in space.spaces:
            part = space[MASK_KEY]
            sizes.append(part.nvec.size if isinstance(part, MultiDiscrete) else flatdim(part))
            own = layer.action_space if _remappers(env, layer) else None
            if sizes[-1] == (own.n if isinstance(own, Discrete) else sum(actions.choices)):
                return layer
    if sizes:
        warnings.warn(
            f"The observation's {MASK_KEY!r} has {sizes[-1]} entries for {sum(actions.choices)} choices, "
            "so it masks nothing. Give it a flag for each choice, or set action_masks: info.",
            EnvWarning,
            stacklevel=1,
        )
    return None


def method_owner(env: Any) -> Any:
    """The layer whose `action_masks` is a mask, or a method that gives one. None if there is none."""
    owner = owner_of(env, MASK_METHOD)
    found = inspect.getattr_static(owner, MASK_METHOD, None)
    if isinstance(found, Mapping):  # a table of masks
        return None
    if inspect.isfunction(found):
        try:
            inspect.signature(getattr(owner, MASK_METHOD)).bind()
        except TypeError:
            return None
    return owner


class MasksInInfo(Transparent):
    """Puts the mask of the layer `owner` into `info`, where msrl reads it, unless one is there."""

    def __init__(self, env: gymnasium.Env, owner: Any, mask_source: str) -> None:
        super().__init__(env)
        self._owner, self._remappers = owner, _remappers(env, owner)
        self._tap = Tap(env, owner) if mask_source == "observation" else None
        self.mask_source = mask_source

    def _mask(self) -> Any:
        mask = getattr(self._owner, MASK_METHOD) if self._tap is None else self._tap.observation[MASK_KEY]
        mask = mask() if callable(mask) else mask
        if not self._remappers:
            return mask
        outer: Any = self.action_space
        actions: Any = range(outer.start, outer.start + outer.n)
        for wrapper in self._remappers:
            actions = map(copy.copy(wrapper).action, actions)  # a copy, in case it keeps count
        return np.ravel(mask)[[int(action) - self._owner.action_space.start for action in actions]]

    def _call(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        tap = self._tap
        return method(*arguments, **keywords) if tap is None else tap.through(method, *arguments, **keywords)

    def reset(self, **arguments: Any) -> Any:
        result = self._call(self.env.reset, **arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result  # the caller says what is wrong with it
        if result[1].get(MASK_KEY) is not None:
            self.mask_source = "info"
            return result
        return result[0], {**result[1], MASK_KEY: self._mask()}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._call(self.env.step, action)
        if not terminated and info.get(MASK_KEY) is None:
            try:
                info = {**info, MASK_KEY: self._mask()}
            except Exception:
                if not truncated:  # other libraries never ask after an episode's end, so it may fail there
                    raise
        return observation, reward, terminated, truncated, info


def _remappers(env: gymnasium.Env, owner: Any) -> list[gymnasium.ActionWrapper]:
    """The wrappers that change an action on its way to `owner`. A sticky action keeps its meaning."""
    above = takewhile(lambda layer: layer is not owner, layers(env))
    return [
        each for each in above if isinstance(each, gymnasium.ActionWrapper) and type(each) is not StickyAction
    ]


def with_masks(env: gymnasium.Env) -> gymnasium.Env:
    """`env`, wrapped if any of its layers has an `action_masks()` method or a mask in its observation."""
    actions = ActionSpec.of(env.action_space)
    if not actions.choices or any(isinstance(layer, MasksInInfo) for layer in layers(env)):
        return env
    owner, source = method_owner(env), "method"
    if owner is None:
        owner, source = layer_with_mask(env, "observation_space", actions), "observation"
    if owner is None:
        return env
    remappers = _remappers(env, owner)
    if remappers and not all(isinstance(layer.action_space, Discrete) for layer in (env, owner)):
        warnings.warn(
            f"{type(remappers[0]).__name__} changes the actions, so the mask beneath it is not used. Give it "
            "an action_masks() of its own, or set action_masks: info.",
            EnvWarning,
            stacklevel=1,
        )
        return env
    return MasksInInfo(env, owner, source)


def mask_source(env: gymnasium.Env) -> str:
    """After a reset that gave a mask: whether it came from "info", the "method" or the "observation"."""
    return next((layer.mask_source for layer in layers(env) if isinstance(layer, MasksInInfo)), "info")
