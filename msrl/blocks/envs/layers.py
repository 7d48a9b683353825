"""The layers of a wrapped environment, and ways to look between them. MindSpore is not imported here."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium

_WRAPPERS = {"gymnasium.core.Wrapper", "gym.core.Wrapper", "gymnasium.vector.vector_env.VectorWrapper"}
_MISSING = object()


class Converter(gymnasium.Env):
    """A gymnasium.Env that stands for `env`, which is not one."""

    env: Any


class Transparent(gymnasium.Wrapper):
    """A wrapper of ours that changes no observation, and stays out of the environment's spec."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps, outermost first."""
    yield env
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(env).__mro__}
    if kinds & _WRAPPERS or isinstance(env, Converter):
        yield from layers(env.env)
    elif any(kind.startswith("shimmy.openai_gym_compatibility.") for kind in kinds):
        yield from layers(env.gym_env)


def innermost(env: Any) -> Any:
    return [*layers(getattr(env, "unwrapped", env))][-1]


def owner_of(env: Any, name: str) -> Any:
    """The outermost of the user's layers that has the attribute, or None.

    An old wrapper passes on reads of any name but keeps writes to itself, so `hasattr` would mislead.
    """
    *outer, last = [layer for layer in layers(env) if not isinstance(layer, Transparent | Converter)]
    owners = (layer for layer in outer if inspect.getattr_static(layer, name, _MISSING) is not _MISSING)
    return next(owners, last if hasattr(last, name) else None)


class Tap:
    """Notes the last observation that one layer gave, and sums its rewards.

    It stands in for the layer's two methods. A wrapper in between would change what the user's `env.env` is.
    """

    def __init__(self, layer: Any) -> None:
        self.observation: Any = None
        self.reward: Any = 0.0
        self._step, self._reset = layer.step, layer.reset
        layer.step, layer.reset = self.step, self.reset

    @classmethod
    def on(cls, layer: Any) -> "Tap":
        present = getattr(layer.step, "__self__", None)
        return present if isinstance(present, cls) else cls(layer)

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._reset(*arguments, **keywords)
        self.observation = result[0] if isinstance(result, tuple) else result
        return result

    def step(self, action: Any) -> Any:
        result = self._step(action)
        self.observation, self.reward = result[0], self.reward + result[1]
        return result
