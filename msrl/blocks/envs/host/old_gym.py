"""Environments of the old `gym` package, as Gymnasium's."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.layers import Converter
from msrl.errors import UsageError, first_line


def is_old_gym(env: Any) -> bool:
    return "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env)


def _converted(space: Any) -> gymnasium.Space:
    """Gymnasium's own spaces pass through, and so does one that it lacks."""
    old = sys.modules["gym"].spaces
    if isinstance(space, old.Box):
        if np.any(space.low > space.high):
            raise ValueError(f"{space} has a low bound above its high one. Exchange them.")
        return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
    if isinstance(space, old.Discrete):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if isinstance(space, old.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    if isinstance(space, old.MultiBinary):
        return spaces.MultiBinary(space.n)
    if isinstance(space, old.Dict):
        return spaces.Dict({key: _converted(child) for key, child in space.spaces.items()})
    if isinstance(space, old.Tuple):
        return spaces.Tuple(map(_converted, space.spaces))
    return spaces.Text(space.max_length, min_length=0) if type(space).__name__ == "Text" else space


def _takes(method: Any, name: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


class FromOldGym(Converter):
    """People mixed gym's two APIs, so `reset` and `step` are each read by what they return."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self.env, self.render_mode = env, render_mode or getattr(env, "render_mode", None)
        self.metadata = {"render_modes": env.metadata.get("render.modes", []), **env.metadata}
        for key in ("observation_space", "action_space"):
            try:
                setattr(self, key, _converted(getattr(env, key)))
            except (ValueError, AssertionError) as error:
                raise UsageError(
                    f"The {key} of {type(env.unwrapped).__name__}: {first_line(error)}"
                ) from None
        self._max_episode_steps = _time_limit(env)
        base = env.unwrapped
        self._reset_takes_seed = _takes(env.reset, "seed") and _takes(base.reset, "seed")
        # With `**options` alone, a reset may well ignore its seed.
        self._has_seed_method = callable(getattr(base, "seed", None)) and not (
            self._reset_takes_seed and "seed" in inspect.signature(base.reset).parameters
        )

    def _seed(self, seed: int) -> None:
        base = self.env.unwrapped
        if self._has_seed_method:
            base.seed(seed)
        elif not self._reset_takes_seed and hasattr(base, "_np_random"):
            base.np_random = np.random.default_rng(seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._seed(seed)
        given = {"seed": seed} if self._reset_takes_seed and seed is not None else {}
        result = self.env.reset(**given, **({} if options is None else {"options": options}))
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        space = self.observation_space  # a bare observation may be such a pair too
        is_pair = isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)
        return not (is_pair and result[1].keys() == space[1].keys())  # type: ignore[index]

    def step(self, action: Any) -> Any:
        try:
            result = self.env.step(action)
        except ValueError as error:
            if "values to unpack (expected 5, got 4)" not in str(error):
                raise
            raise EnvError(
                f"{type(self.env.unwrapped).__name__}.step() returns 4 values, and a wrapper of gym 0.26 "
                "takes 5. Pass it without that wrapper, or give gym.make apply_api_compatibility=True."
            ) from error
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        info = info if isinstance(info, Mapping) else {}
        was_cut = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not was_cut, was_cut, info

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self.env.unwrapped.render).parameters
        return self.env.render(mode=self.render_mode) if takes_mode else self.env.render()

    def close(self) -> None:
        self.env.close()


def _time_limit(env: Any) -> int | None:
    inner = _time_limit(env.env) if isinstance(env, sys.modules["gym"].Wrapper) else None
    return min(filter(None, (vars(env).get("_max_episode_steps"), inner)), default=None)
