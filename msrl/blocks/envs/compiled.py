"""Environments that are written in MindSpore operators, and so run inside the graph."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Dict, Space
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.leaves import leaf_name, leaves
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.state import borrow
from msrl.errors import UsageError

State = Any  # one tensor, or a dict of them by name. Each has a row for each environment.
DTYPES = {"float32": ms.float32, "int32": ms.int32, "uint8": ms.uint8, "bool": ms.bool_}


class CompiledEnv(nn.Cell):
    """The rules of an environment, as pure functions of a batch of n states.

    A subclass sets the attributes and writes `initial_state` and `transition`. The state, the time limit,
    resets and random numbers are kept for it. It may also write:

    - `action_mask(state)`: bool [n, choices], true where an action is allowed.
    - `info(state)`: a dict of tensors [n], for `info_keys` and "is_success".
    - `render(state)`: an RGB array. It is plain Python, and gets one environment's state in NumPy.

    With `possible_agents`, each space is one that all agents have, or a dict of spaces by agent. Actions,
    observations and masks then are [n, agents, ...], or dicts by agent. The reward and `terminated` are
    [n, agents], or [n] for all. It may also write:

    - `active(state)`: bool [n, agents], true for those that are to act. The episode ends with the last.
    - `global_state(state)`, with a `state_space`: what a central critic or a mixer sees.
    """

    observation_space: Space
    action_space: Space
    #: The state is float32 [n, state_size], and `initial_state` gets as many random numbers.
    state_size: int
    #: Or it is a dict, with these dtypes and shapes: {"fuel": np.float32, "doors": (bool, (4,))}.
    state_fields: Mapping[str, Any] | None = None
    #: With `state_fields`, how many random numbers `initial_state` gets.
    reset_noise_size: int = 1
    #: Above 0, `transition` gets a third argument: [n, noise_size] fresh numbers, uniform in (0, 1).
    noise_size: int = 0
    max_episode_steps: int | None = None
    render_fps: int = 30
    possible_agents: Sequence[Any] = ()

    def initial_state(self, uniform: Tensor) -> State:
        """The states that episodes start in, given rows of numbers that are uniform in (0, 1)."""
        raise NotImplementedError

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """The next state, the reward [n] and whether the episode has terminated, bool[n].

        `action` is int32 [n] or [n,K], counted from 0, or float32 [n,D]. Mixed actions are float32 too.
        """
        raise NotImplementedError

    def observation(self, state: State) -> Any:
        """What the agent sees: nested as its space is, with tensors [n, *shape]. By default, the state."""
        return state


def has_method(env: CompiledEnv, name: str) -> bool:
    return callable(getattr(type(env), name, None))


def users_rules(env: CompiledEnv) -> CompiledEnv:
    """`env`, or the one with several agents that it gives joint spaces to."""
    return vars(env).get("of_agents", env)


def check_definition(env: CompiledEnv) -> None:
    """Refuse a subclass that leaves out a part, before anything is compiled."""
    name, size = type(env).__name__, "reset_noise_size" if env.state_fields else "state_size"
    missing = [key for key in ("observation_space", "action_space", size) if not hasattr(env, key)]
    missing = ["state_size or state_fields" if key == "state_size" else key for key in missing]
    missing += [
        f"{key}()"
        for key in ("initial_state", "transition")
        if getattr(type(env), key) is getattr(CompiledEnv, key)
    ]
    if missing:
        raise UsageError(f"The compiled environment {name} must define {', '.join(missing)}.")
    limit = 1 if env.max_episode_steps is None else env.max_episode_steps
    for key, value, least in [
        (size, getattr(env, size), 1),
        ("noise_size", env.noise_size, 0),
        ("max_episode_steps", limit, 1),
    ]:
        if not isinstance(value, Integral) or value < least:
            raise UsageError(f"{name}.{key} must be a whole number of at least {least}, not {value!r}.")
    arguments = ("state", "action", "noise")[: 3 if env.noise_size else 2]
    try:
        inspect.signature(env.transition).bind(*arguments)
    except TypeError:
        raise UsageError(
            f"With noise_size={env.noise_size}, {name} must define transition(self, {', '.join(arguments)})."
        ) from None
    if env.possible_agents:
        return
    if has_method(env, "action_mask") and not ActionSpec.of(env.action_space).choices:
        raise UsageError(f"{name} has an action_mask, but none of its actions is discrete.")
    shows_mask = isinstance(env.observation_space, Dict) and MASK_KEY in env.observation_space.spaces
    if shows_mask and not has_method(env, "action_mask"):
        raise UsageError(
            f"{name} observes an action_mask. For it to be obeyed, define action_mask(state) too."
        )


def _layout(env: CompiledEnv) -> Any:
    """The dtype of one environment's state, with its shape. For a named state, a dict of those."""
    if not env.state_fields:
        return np.dtype((np.float32, (int(env.state_size),)))
    layout = {}
    for key, given in env.state_fields.items():
        with contextlib.suppress(TypeError, ValueError):
            layout[key] = np.dtype(given)
        if key not in layout or layout[key].base.name not in DTYPES:
            raise UsageError(
                f"{type(env).__name__}.state_fields[{key!r}] is {given!r}. Devices have np.float32, "
                "np.int32, np.uint8 and bool: give one of those, or a pair such as (np.int32, (3, 3))."
            )
    return layout


def each_part(function: Callable[..., Any], state: State, *others: State) -> State:
    if not isinstance(state, Mapping):
        return function(state, *others)
    return {key: function(part, *(other[key] for other in others)) for key, part in state.items()}


class CheckedRules(nn.Cell):
    """A CompiledEnv whose results have the promised shapes, checked at compile time, and dtypes.

    A run that `predates_checks` began when `action_mask` and `info` meant nothing to msrl.
    """

    def __init__(self, env: CompiledEnv, n_envs: int, predates_checks: bool = False) -> None:
        super().__init__()
        check_definition(env)
        self.env, self.env_name, self.n_envs = env, type(users_rules(env)).__name__, n_envs
        borrow(self, layout=_layout(env), leaves=list(leaves(env.observation_space, "observation")))
        self.reset_shape = (n_envs, int(env.reset_noise_size if env.state_fields else env.state_size))
        self.noise_shape = (n_envs, int(env.noise_size))
        is_masked = has_method(env, "action_mask") and not predates_checks
        self.mask_size = sum(ActionSpec.of(env.action_space).choices) if is_masked else 0
        self.has_info = has_method(users_rules(env), "info") and not predates_checks

    def _checked(self, what: str, x: Any, shape: tuple[int, ...] = (), dtype: Any = None) -> Tensor:
        wanted = (self.n_envs, *shape)
        if not isinstance(x, Tensor) or x.shape != wanted:
            found = f"of shape {x.shape}" if isinstance(x, Tensor) else f"that is a {type(x).__name__}"
            raise EnvError(
                f"{self.env_name} gave {what} {found} for {self.n_envs} environment(s); expected {wanted}."
            )
        return x if dtype is None else x.astype(dtype)

    def _state(self, what: str, state: State) -> State:
        def checked(title: str, x: Any, kind: np.dtype) -> Tensor:
            dtype = DTYPES[kind.base.name]
            if isinstance(x, Tensor) and ops.is_floating_point(x) and dtype != ms.float32:
                raise EnvError(f"{self.env_name} gave {title} as floats, and declares it as {kind.base}.")
            return self._checked(title, x, kind.shape, dtype)

        if not isinstance(self.layout, dict):
            return checked(what, state, self.layout)
        if not isinstance(state, Mapping) or state.keys() != self.layout.keys():
            found = f"the keys {list(state)}" if isinstance(state, Mapping) else "no keys"
            raise EnvError(f"{self.env_name} gave {what} with {found}; expected {list(self.layout)}.")
        return {key: checked(f"{key!r} of {what}", state[key], kind) for key, kind in self.layout.items()}

    def initial_state(self, uniform: Tensor) -> State:
        return self._state("an initial state", self.env.initial_state(uniform))

    def transition(self, state: State, action: Tensor, noise: Tensor | None) -> tuple[State, Tensor, Tensor]:
        arguments = (action, noise) if self.noise_shape[1] else (action,)
        state, reward, terminated = self.env.transition(_fresh(state), *arguments)
        return (
            self._state("a next state", state),
            self._checked("a reward", reward, dtype=ms.float32),
            self._checked("a terminated flag", terminated, dtype=ms.bool_),
        )

    def observation(self, state: State) -> list[Tensor]:
        """A tensor for each of `leaves`."""
        observation, found = self.env.observation(_fresh(state)), []
        for keys, leaf in self.leaves:
            name = leaf_name("observation", keys) if keys else "an observation"
            try:
                part = functools.reduce(operator.getitem, keys, observation)
            except (LookupError, TypeError):
                raise EnvError(f"The space of {self.env_name} promises {name}, which is missing.") from None
            found.append(self._checked(name, part, leaf.shape or ()))
        return found

    def action_mask(self, state: State) -> Tensor:
        return self._checked(
            "an action mask", self.env.action_mask(_fresh(state)), (self.mask_size,), ms.bool_
        )

    def info(self, state: State) -> dict[str, Tensor]:
        found = self.env.info(_fresh(state)) if self.has_info else {}
        return {key: self._checked(f"info[{key!r}]", value) for key, value in found.items()}


def _fresh(state: State) -> State:
    """A dict that the user's method may change."""
    return dict(state) if isinstance(state, Mapping) else state
