"""Environments that are written in MindSpore operators, and so run inside the graph."""

import inspect
from numbers import Integral
from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.envs.batch import EnvBatch, Outcome, anywhere
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream
from msrl.blocks.state import snapshot, write, zeros
from msrl.engine.jit import dry_run
from msrl.errors import UsageError


class CompiledEnv(nn.Cell):
    """The rules of an environment, as pure functions of a batch of states, float32 [n, state_size].

    A subclass sets the attributes and writes `initial_state` and `transition`. The state, the time limit,
    resets and random numbers are kept for it.
    """

    observation_space: Box | Discrete
    action_space: Space
    state_size: int
    max_episode_steps: int | None = None
    #: Above 0, `transition` gets a third argument: [n, noise_size] fresh numbers, uniform in (0, 1).
    noise_size: int = 0

    def initial_state(self, uniform: Tensor) -> Tensor:
        """The states that episodes start in, given [n, state_size] numbers that are uniform in (0, 1)."""
        raise NotImplementedError

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward [n] and whether the episode has terminated, bool[n].

        `action` is int32 [n] or [n,K], counted from 0, or float32 [n,D]. Mixed actions are float32 too.
        """
        raise NotImplementedError

    def observation(self, state: Tensor) -> Tensor:
        """What the agent sees, [n, *observation_space.shape]. By default, the state."""
        return state


def check_definition(env: CompiledEnv) -> None:
    """Refuse a subclass that leaves out a part, before anything is compiled."""
    name = type(env).__name__
    missing = [key for key in ("observation_space", "action_space", "state_size") if not hasattr(env, key)]
    missing += [
        f"{key}()"
        for key in ("initial_state", "transition")
        if getattr(type(env), key) is getattr(CompiledEnv, key)
    ]
    if missing:
        raise UsageError(f"The compiled environment {name} must define {', '.join(missing)}.")
    if not isinstance(env.observation_space, Box | Discrete):
        raise UsageError(
            f"The observation space of a compiled environment is a Box or a Discrete; {name} has "
            f"{env.observation_space!r}. Join the parts into one Box."
        )
    limit = 1 if env.max_episode_steps is None else env.max_episode_steps
    for key, value, least in [
        ("state_size", env.state_size, 1),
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


@ops.constexpr
def _expect_shape(env_name: str, what: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise EnvError(
            f"{env_name} gave {what} of shape {found} for {wanted[0]} environment(s); expected {wanted}."
        )


class CheckedRules(nn.Cell):
    """A CompiledEnv whose results have the promised shapes, checked at compile time, and dtypes."""

    def __init__(self, env: CompiledEnv, n_envs: int) -> None:
        super().__init__()
        check_definition(env)
        self.env = env
        self.env_name = type(env).__name__
        self.noisy = env.noise_size > 0
        self.noise_shape = (n_envs, int(env.noise_size))
        self.state_shape = (n_envs, int(env.state_size))
        self.observation_shape = (n_envs, *(env.observation_space.shape or ()))

    def initial_state(self, uniform: Tensor) -> Tensor:
        state = self.env.initial_state(uniform)
        _expect_shape(self.env_name, "an initial state", state.shape, self.state_shape)
        return state.astype(ms.float32)

    def transition(self, state: Tensor, action: Tensor, noise: Tensor | None) -> tuple[Tensor, ...]:
        arguments = (state, action, noise) if self.noisy else (state, action)
        state, reward, terminated = self.env.transition(*arguments)
        _expect_shape(self.env_name, "a next state", state.shape, self.state_shape)
        _expect_shape(self.env_name, "a reward", reward.shape, self.state_shape[:1])
        _expect_shape(self.env_name, "a terminated flag", terminated.shape, self.state_shape[:1])
        return state.astype(ms.float32), reward.astype(ms.float32), terminated.astype(ms.bool_)

    def observation(self, state: Tensor) -> Tensor:
        observation = self.env.observation(state)
        _expect_shape(self.env_name, "an observation", observation.shape, self.observation_shape)
        return observation


class CompiledBatch(EnvBatch):
    """A batch of one CompiledEnv. All of its state is in Parameters."""

    compiled = True

    def __init__(
        self, env: CompiledEnv, n_envs: int, seed: int, purpose: str, float_images: bool = False
    ) -> None:
        rules = CheckedRules(env, n_envs)
        space = env.observation_space
        spec = ObservationSpec.of(space, float_images=float_images)
        super().__init__(n_envs, spec, ActionSpec.of(env.action_space), env.max_episode_steps)
        self.rules = rules
        self.random = RandomStream(seed, f"environments/{purpose}")
        self.state = zeros(rules.state_shape)
        self.elapsed = zeros((n_envs,), np.int32)
        self.no_steps = Tensor(np.zeros(n_envs, np.int32))
        self.nowhere = Tensor(np.zeros(n_envs, np.bool_))
        self.time_limit = int(env.max_episode_steps or 0)
        self.obs_shape = (n_envs, *spec.shape)
        self.image_axes = (0, *(axis + 1 for axis in spec.image_axes)) if spec.image_axes else None
        self.categories = None
        if isinstance(space, Discrete):
            self.categories = Tensor(np.arange(space.start, space.start + space.n, dtype=np.int32))
        self.reseed(seed)

    def _observe(self, state: Tensor) -> Tensor:
        """The observations of `state`, encoded as ObservationSpec lays down."""
        observation = self.rules.observation(state)
        if self.image_axes is not None:
            return observation.transpose(self.image_axes).reshape(self.obs_shape).astype(self.obs.dtype)
        if self.categories is not None:
            observation = observation.astype(ms.int32).reshape((-1, 1)) == self.categories
        if observation.shape != self.obs_shape:
            observation = observation.reshape(self.obs_shape)
        return observation.astype(ms.float32)

    def _initial_state(self) -> Tensor:
        return self.rules.initial_state(self.random.uniform(self.rules.state_shape))

    def advance(self, action: Tensor) -> Outcome:
        noise = self.random.uniform(self.rules.noise_shape) if self.rules.noisy else None
        state, reward, terminated = self.rules.transition(snapshot(self.state), action, noise)
        elapsed = self.elapsed + 1
        truncated = elapsed >= self.time_limit if self.time_limit > 0 else self.nowhere
        ended = ops.logical_or(terminated, truncated)
        following = state
        if anywhere(ended):
            rows = ops.broadcast_to(ended.reshape((-1, 1)), self.rules.state_shape)
            following = ops.select(rows, self._initial_state(), state)
            elapsed = ops.select(ended, self.no_steps, elapsed)
        else:
            self.random.skip()
        ops.assign(self.state, following)
        ops.assign(self.elapsed, elapsed)
        return Outcome(self._observe(state), reward, terminated, truncated, self._observe(following))

    def restart(self) -> None:
        self.random.rewind()
        state = self._initial_state()
        ops.assign(self.state, state)
        ops.assign(self.elapsed, self.no_steps)
        ops.assign(self.obs, self._observe(state))
        ops.assign(self.first, self.everywhere)

    def reseed(self, seed: int) -> None:
        self.random.reseed(seed)
        try:
            self.restart()
            self._wait()
        except (RuntimeError, TypeError, ValueError):  # from an eager operator, which names no line
            self.try_rules()
            raise

    def try_rules(self) -> None:
        """Raises what compiling them would."""
        spec = self.action_spec
        dry_run(self.restart)
        dry_run(self.advance, np.zeros((self.n_envs, *spec.shape), spec.dtype))

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        """One object has the rules of all the environments. A graph sees only its Parameters change."""
        env = self.rules.env
        found = getattr(env, name, None)
        if operation == "get" and hasattr(env, name):
            return [found.asnumpy().copy() if isinstance(found, Parameter) else found] * self.n_envs
        if operation == "set" and isinstance(found, Parameter):
            self._wait()
            write(found, np.broadcast_to(arguments[0], found.shape))
            return []
        raise UsageError(
            f"{type(env).__name__} is compiled, so only its Parameters can change, and {name!r} is none. "
            "For one of Gymnasium's ids, set env_backend: gymnasium."
        )
