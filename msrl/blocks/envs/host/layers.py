"""The layers of a wrapped environment, and ways to look between them."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np

from msrl.blocks.envs.spaces.specs import ObservationSpec

_WRAPPERS = {
    "gymnasium.core.Wrapper",
    "gym.core.Wrapper",
    "gymnasium.vector.vector_env.VectorWrapper",
    "pettingzoo.utils.wrappers.base.BaseWrapper",
    "pettingzoo.utils.wrappers.base_parallel.BaseParallelWrapper",
    "pettingzoo.utils.conversions.parallel_to_aec_wrapper",
}
_MISSING = object()


class Converter(gymnasium.Env):
    """A gymnasium.Env that stands for `env`, which is not one."""

    env: Any


class Transparent(gymnasium.Wrapper):
    """A wrapper of ours that changes no observation, and stays out of the environment's spec."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class Slots:
    """Where an environment's episodes take place. This one is that of a lone environment."""

    companions = 0  # how many other slots move with each step, and so need actions

    def deal(self, episode: int) -> None:
        """Choose the slot for the next reset, from the number of its episode."""

    def usable_seed(self, seed: int) -> int:
        """`seed`, or the one to reset with if the environment cannot take it."""
        return seed

    def companion_observations(self, spec: ObservationSpec) -> tuple[np.ndarray, np.ndarray]:
        """What the other slots show, encoded, and bool[companions] where that begins an episode."""
        return np.zeros((0, *spec.shape), spec.dtype), np.zeros(0, np.bool_)

    def give_companions(self, actions: Sequence[Any]) -> None:
        """Their actions for the next step."""


def is_instance(source: Any) -> bool:
    """Whether `source` is an environment, as opposed to something that makes one."""
    return not isinstance(source, type) and hasattr(source, "step") and hasattr(source, "reset")


def class_names(env: Any) -> set[str]:
    """Of its class and all bases, to recognise those of an optional package without importing it."""
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(env).__mro__}


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps, outermost first."""
    yield env
    kinds = class_names(env)
    if kinds & _WRAPPERS or isinstance(env, Converter):
        yield from layers(env.env)
    elif any(kind.startswith("shimmy.openai_gym_compatibility.") for kind in kinds):
        yield from layers(env.gym_env)
    elif "pettingzoo.utils.conversions.aec_to_parallel_wrapper" in kinds:
        yield from layers(env.aec_env)


def innermost(env: Any) -> Any:
    return [*layers(getattr(env, "unwrapped", env))][-1]


def owner_of(env: Any, name: str) -> Any:
    """The outermost of the user's layers that has the attribute, or None.

    An old wrapper passes on reads of any name but keeps writes to itself, so `hasattr` would mislead.
    """
    own = [layer for layer in layers(env) if not isinstance(layer, Transparent | Converter)]
    owners = (layer for layer in own if inspect.getattr_static(layer, name, _MISSING) is not _MISSING)
    return next(owners, own[-1] if hasattr(own[-1], name) else None)


class Tap:
    """Notes the last observation that one `layer` of `env` gave, and sums its rewards, within `through`."""

    def __init__(self, env: Any, layer: Any) -> None:
        self.observation: Any = None
        self.reward: Any = 0.0
        self._above = next((above for above, below in pairwise(layers(env)) if below is layer), None)

    def through(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call `env.step` or `env.reset`. The user's chain of wrappers is changed only while that runs."""
        if self._above is None:
            return self.note(method(*arguments, **keywords))
        layer = self._above.env
        self._above.env = _Listener(layer, self)
        try:
            return method(*arguments, **keywords)
        finally:
            self._above.env = layer

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Like `through`, for a layer under a wrapper that something else calls."""
        assert self._above is not None
        layer = self._above.env
        self._above.env = _Listener(layer, self)
        try:
            yield
        finally:
            self._above.env = layer

    def note(self, result: Any) -> Any:
        if isinstance(result, tuple):
            self.observation = result[0]
            self.reward = self.reward + (result[1] if len(result) > 2 else 0.0)
        return result


class _Listener:
    """Stands for a layer in all things, and tells a Tap what it returns."""

    def __init__(self, layer: Any, tap: Tap) -> None:
        vars(self).update(_layer=layer, _tap=tap)

    def step(self, action: Any) -> Any:
        return self._tap.note(self._layer.step(action))

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._tap.note(self._layer.reset(*arguments, **keywords))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._layer, name, value)

    def __copy__(self) -> Any:
        return copy.copy(self._layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._layer, memo)
