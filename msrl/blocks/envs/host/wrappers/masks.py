"""Finding action masks, in whichever way an environment gives them."""

import copy
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, flatdim

from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.host.layers import Tap, Transparent, layers, owner_of
from msrl.blocks.envs.host.wrappers.mask_mapping import MaskMapping, action_wrappers, choices_of
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec

MASK_METHOD = "action_masks"


def _observed_masks(env: Any, space_name: str) -> list[tuple[Any, int]]:
    """Each layer whose observation has the key, outermost first, with the number of entries there."""
    found = []
    for layer in layers(env):
        space = getattr(layer, space_name, None)
        if action_wrappers(layer, None) and space is getattr(layer.env, space_name, None):
            continue  # it passes on the mask of other actions than its own
        if isinstance(space, Dict) and MASK_KEY in space.spaces:
            part = space[MASK_KEY]
            found.append((layer, part.nvec.size if isinstance(part, MultiDiscrete) else flatdim(part)))
    return found


def layer_with_mask(env: Any, space_name: str, actions: ActionSpec) -> Any:
    """The outermost layer whose observation has a key with a flag for each choice, or None."""
    for layer, size in _observed_masks(env, space_name):
        own = layer.action_space if action_wrappers(env, layer) else None
        if size == (own.n if isinstance(own, Discrete) else sum(actions.choices)):
            return layer
    return None


def misfit(env: Any, space_name: str, actions: ActionSpec) -> str | None:
    """What is wrong with the observation's key, if it has one though `layer_with_mask` found none."""
    for layer, size in _observed_masks(env, space_name)[-1:]:
        if wrappers := action_wrappers(env, layer):
            return _hidden_by(wrappers[0]) if choices_of(layer) else None
        if actions.choices:
            return (
                f"The observation's {MASK_KEY!r} has {size} entries for {sum(actions.choices)} choices. "
                "Give it a flag for each choice, or set action_masks: info if it is no mask."
            )
    return None


def _hidden_by(wrapper: Any) -> str:
    return (
        f"{type(wrapper).__name__} changes the actions, so the mask beneath it does not fit them. Give it an "
        "action_masks() of its own, or set action_masks: info to take info's mask as it is, and no other."
    )


def refuse_mask(fault: str, predates_checks: bool) -> None:
    """A stored run began in spite of the fault, and its checkpoints have no room for another mask."""
    if not predates_checks:
        raise EnvError(fault)
    warnings.warn(f"{fault} This run goes on as it began.", EnvWarning, stacklevel=1)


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


def _has_info(result: Any) -> bool:
    """Of a reset or a step. Where it has none, the caller says what is wrong with it."""
    return isinstance(result, tuple) and len(result) in (2, 5) and isinstance(result[-1], Mapping)


class _InfoTap(Tap):
    """Notes the mask in the `info` of one layer."""

    mask: Any = None

    def note(self, result: Any) -> Any:
        mask = result[-1].get(MASK_KEY) if _has_info(result) else None
        self.mask = copy.deepcopy(mask)  # a wrapper may change it in place
        return result


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_same, one, other))
    return np.array_equal(one, other)


class MasksInInfo(Transparent):
    """Puts the mask of the outermost actions into `info`, where msrl reads it.

    That is the one in `info` already, or else that of the layer `owner`. `fault` says why there is no owner,
    if some layer has a mask that cannot be used.
    """

    def __init__(
        self, env: gymnasium.Env, owner: Any, mask_source: str, fault: str | None, predates_checks: bool
    ) -> None:
        super().__init__(env)
        self._owner, self._fault, self._predates_checks = owner, fault, predates_checks
        self._tap = Tap(env, owner) if mask_source == "observation" and owner is not None else None
        self._mappings = [MaskMapping(wrapper) for wrapper in reversed(action_wrappers(env, None))]
        self._info_taps = [_InfoTap(env, each.wrapper.env) for each in self._mappings]
        self._above_owner = [each for each in self._mappings if each.wrapper in action_wrappers(env, owner)]
        self._info_has_masks = True  # if a reset shows otherwise, its steps need no taps
        self.mask_source = "wrapper" if self._above_owner else mask_source

    def _owners_mask(self) -> Any:
        mask = getattr(self._owner, MASK_METHOD) if self._tap is None else self._tap.observation[MASK_KEY]
        mask = mask() if callable(mask) else mask
        for mapping in self._above_owner if mask is not None else ():
            mask = mapping(mask)
        return mask

    def _mapped(self, given: Any) -> Any:
        """The mask of `info`, through the wrappers that left it as it was. None leaves it to `owner`."""
        mask = given
        for mapping, tap in zip(self._mappings, self._info_taps, strict=True):
            if not (_same(tap.mask, given) and mapping.fits_beneath(mask)):
                continue
            if mapping.is_possible():
                mask = mapping(mask)
            elif self._owner is not None and mapping not in self._above_owner:
                self.mask_source = "info"  # as stored runs have it
                return None
            else:
                refuse_mask(_hidden_by(mapping.wrapper), self._predates_checks)
        return mask

    def _call(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        taps = self._info_taps if self._info_has_masks else []
        for tap in filter(None, (self._tap, *taps)):
            method = functools.partial(tap.through, method)
        result = method(*arguments, **keywords)
        if taps and _has_info(result) and (mask := result[-1].get(MASK_KEY)) is not None:
            return *result[:-1], {**result[-1], MASK_KEY: self._mapped(mask)}
        return result

    def reset(self, **arguments: Any) -> Any:
        self._info_has_masks = True
        result = self._call(self.env.reset, **arguments)
        if not (_has_info(result) and len(result) == 2):
            return result
        self._info_has_masks = any(tap.mask is not None for tap in self._info_taps)
        if result[1].get(MASK_KEY) is not None:
            self.mask_source = "info"
            return result
        if self._owner is not None:
            return result[0], {**result[1], MASK_KEY: self._owners_mask()}
        if self._fault:
            refuse_mask(self._fault, self._predates_checks)
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._call(self.env.step, action)
        if not terminated and self._owner is not None and info.get(MASK_KEY) is None:
            try:
                info = {**info, MASK_KEY: self._owners_mask()}
            except Exception:
                if not truncated:  # other libraries never ask after an episode's end, so it may fail there
                    raise
        return observation, reward, terminated, truncated, info


def with_masks(env: gymnasium.Env, predates_checks: bool = False) -> gymnasium.Env:
    """`env`, wrapped if a mask may have to be fetched, renumbered or refused."""
    changes_choices = any(choices_of(wrapper.env) for wrapper in action_wrappers(env, None))
    actions, fault = ActionSpec.of(env.action_space), None
    if not (actions.choices or changes_choices) or any(isinstance(each, MasksInInfo) for each in layers(env)):
        return env
    owner, source = method_owner(env), "method"
    if owner is None:
        owner, source = layer_with_mask(env, "observation_space", actions), "observation"
    if owner is None:
        fault = misfit(env, "observation_space", actions)
    elif (wrappers := action_wrappers(env, owner)) and not all(MaskMapping(w).renumbers for w in wrappers):
        owner, fault = None, _hidden_by(wrappers[0])
    if owner is None and not (fault or changes_choices):
        return env
    return MasksInInfo(env, owner, source, fault, predates_checks)


def mask_source(env: gymnasium.Env) -> str:
    """After a reset that gave a mask, where that came from: see `ObservationSpec.mask_source`."""
    return next((layer.mask_source for layer in layers(env) if isinstance(layer, MasksInInfo)), "info")
