"""A function of the observation, such as a hand-written rule, in the place of a trained policy."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from msrl.algorithms.settings import AlgorithmSettings
from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.host import protocol
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.make import make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.random import seed_sequence
from msrl.errors import UsageError


def plain_env(env: Any) -> Callable[[], gymnasium.Env]:
    """Makes `env` as an agent with the default settings would."""
    return partial(make_gymnasium, env, options=EnvOptions.of(AlgorithmSettings.resolve()))


class FunctionPolicy:
    """It plays in `env`, under the settings of `host` if that is a trained policy.

    A function with a parameter `action_mask` gets the mask. If it has a method `reset`, that is called before
    each episode.
    """

    output_names, agents = ("action",), None

    def __init__(self, function: Callable[..., Any], env: gymnasium.Env, host: Any) -> None:
        self.function = function
        if hasattr(host, "observation_spec"):
            self.settings, specs = host.settings, (host.observation_spec, host.action_spec)
        else:
            self.settings, specs = AlgorithmSettings.resolve(), protocol.describe(env)
        self.observation_spec, self.action_spec = specs
        if Agents.of(*specs):
            raise UsageError("A function plays for a single agent. In a game, give it as the opponent.")
        self._takes_mask = MASK_KEY in inspect.signature(function).parameters

    def begin(self, seed: int) -> None:
        """What it draws from NumPy's or Python's global generator follows from the episode's seed."""
        seed_globals(int(seed_sequence(seed, "function").generate_state(1)[0]))
        if hasattr(self.function, "reset"):
            self.function.reset()

    def act(self, observation: Any, info: Mapping[str, Any]) -> Any:
        mask = {MASK_KEY: info.get(MASK_KEY)} if self._takes_mask else {}
        return self._allowed(self.function(copy.deepcopy(observation), **mask))

    def _allowed(self, action: Any) -> Any:
        """As an agent's would be: of the space's shape and dtype, and clipped to its bounds."""
        spec = self.action_spec
        with contextlib.suppress(TypeError, ValueError, LookupError):
            (entries,) = spec.encode(action, 1)
            if np.isfinite(entries).all() and spec.are_choices(entries):
                return spec.decode(entries.clip(spec.low, spec.high))
        raise UsageError(f"The function returned {action!r:.80}, which is no action of {spec.space}.")
