"""What becomes of a mask where a wrapper changes the actions."""

import contextlib
import copy
import functools
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import StickyAction

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.copying.scratch import Scratch
from msrl.blocks.envs.host.generators import GlobalGenerators
from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.spaces.mask_flags import flat_mask
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError

_PROBES = 512


def action_wrappers(env: Any, layer: Any) -> list[Any]:
    """The wrappers that change an action on its way to `layer`. A sticky action keeps its meaning."""
    above = takewhile(lambda each: each is not layer, layers(env))
    return [
        each for each in above if isinstance(each, gymnasium.ActionWrapper) and type(each) is not StickyAction
    ]


def choices_of(env: Any) -> tuple[int, ...]:
    with contextlib.suppress(UsageError):  # a wrapper may stand over a space that msrl does not read
        return ActionSpec.of(env.action_space).choices
    return ()


class MaskMapping:
    """Takes a mask from the actions beneath one action wrapper to those above it."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.outer, self.inner = wrapper, wrapper.action_space, wrapper.env.action_space
        self.renumbers = isinstance(self.outer, Discrete) and isinstance(self.inner, Discrete)
        self._size, self._seeds = sum(choices_of(wrapper.env)), np.random.default_rng(0)

    def fits_beneath(self, mask: Any) -> bool:
        try:
            return bool(flat_mask(mask, self._size, self.inner))
        except EnvError:
            return False

    def is_possible(self) -> bool:
        return self.renumbers or self._keeps_meaning

    def __call__(self, mask: Any) -> Any:
        if self._keeps_meaning:
            return mask
        flags = np.array(flat_mask(mask, self._size, self.inner), np.int8)
        actions = np.arange(self.outer.start, self.outer.start + self.outer.n)
        if self.outer == self.inner:
            # A safety net leaves allowed actions alone, and replaces or rejects the others.
            allowed = actions[flags > 0].tolist()
            if self._beneath(allowed) == allowed:
                return mask
        reached = self._beneath(actions.tolist())
        return np.array(
            [each is not None and flags[int(each) - self.inner.start] for each in reached], np.int8
        )

    def _beneath(self, actions: list[Any]) -> list[Any]:
        """What a scratch copy of the wrapper makes of each action. None where it raises."""
        change, changed = Scratch(self._seeds).copy(self.wrapper).action, []
        for action in actions:
            try:
                changed.append(change(action))
            except UsageError as error:
                raise EnvError(
                    f"{type(self.wrapper).__name__} cannot be asked what becomes of the mask: {error}. "
                    "Give it an action_masks() of its own, or set action_masks: info if it keeps the "
                    "actions' numbers."
                ) from None
            except Exception:
                changed.append(None)
        return changed

    @functools.cached_property
    def _keeps_meaning(self) -> bool:
        """Whether it only disturbs the choices, as a slip or a delay does, or leaves them alone."""
        if choices_of(self.wrapper) != choices_of(self.wrapper.env):
            return False
        space = copy.deepcopy(self.outer)
        space.seed(0)
        actions = [space.sample() for _ in range(_PROBES)]
        forwards, backwards = np.split(self._choices_beneath(actions + actions[::-1]), 2)
        if not np.array_equal(forwards, backwards[::-1]):
            return True
        # A renumbering may follow the state, so it is asked at each step even if it changes nothing now.
        return not self.renumbers and np.array_equal(forwards, _choices_in(self.outer, actions))

    def _choices_beneath(self, actions: list[Any]) -> np.ndarray:
        """Of a wrapper that has as many choices as what it wraps. An action that it rejects stays."""
        with GlobalGenerators():  # the episode must not change
            changed = self._beneath(copy.deepcopy(actions))
        return np.concatenate(
            [
                _choices_in(self.outer, [old]) if new is None else _choices_in(self.inner, [new])
                for old, new in zip(actions, changed, strict=True)
            ]
        )


def _choices_in(space: gymnasium.Space, actions: list[Any]) -> np.ndarray:
    spec = ActionSpec.of(space)
    return np.concatenate([spec.encode(action, 1) for action in actions])[:, spec.is_choice]
