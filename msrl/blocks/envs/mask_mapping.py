"""What becomes of a mask where a wrapper changes the actions. MindSpore is not imported here."""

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
from msrl.blocks.envs.generators import GlobalGenerators
from msrl.blocks.envs.layers import layers
from msrl.blocks.envs.mask_flags import flat_mask
from msrl.blocks.envs.spaces import ActionSpec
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
        self._size = sum(choices_of(wrapper.env))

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
        change = copy.copy(self.wrapper).action  # a copy, in case it keeps count
        actions = range(self.outer.start, self.outer.start + self.outer.n)
        return flags[[int(change(action)) - self.inner.start for action in actions]]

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
        """From a copy of the wrapper, and with the generators put back: the episode must not change."""
        below, generator = self.wrapper.env, self.wrapper.np_random.bit_generator
        state, change = generator.state, copy.deepcopy(self.wrapper, {id(below): below}).action
        with GlobalGenerators():
            changed = [change(action) for action in copy.deepcopy(actions)]
        generator.state = state
        return _choices_in(self.inner, changed)


def _choices_in(space: gymnasium.Space, actions: list[Any]) -> np.ndarray:
    spec = ActionSpec.of(space)
    return np.concatenate([spec.encode(action, 1) for action in actions])[:, spec.is_choice]
