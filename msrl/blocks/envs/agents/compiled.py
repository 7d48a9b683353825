"""A CompiledEnv with several agents, as one with joint spaces."""

from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from gymnasium.spaces import Dict, Space
from mindspore import Tensor, ops

from msrl.blocks.envs.agents.layout import AGENTS, OBSERVATION, STATE, STATUS, has_mask_in, joint_spaces
from msrl.blocks.envs.compiled import CompiledEnv, State, check_definition, has_method
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.state import borrow
from msrl.errors import UsageError

_WHOLE = "msrl_state"  # the name of a state that is one tensor


def _mapped(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    if isinstance(nested, Mapping):
        return {key: _mapped(function, part, *(each[key] for each in others)) for key, part in nested.items()}
    if isinstance(nested, tuple | list):
        return tuple(_mapped(function, *parts) for parts in zip(nested, *others, strict=True))
    return function(nested, *others)


class _JointRules(CompiledEnv):
    """Its state is that of `env`, and the agents' status."""

    def __init__(self, env: CompiledEnv, options: EnvOptions) -> None:
        super().__init__()
        self.env, self.names = env, tuple(env.possible_agents)
        if len(set(map(str, self.names))) < len(self.names):
            raise UsageError(f"{type(env).__name__}.possible_agents must name each agent once.")
        spaces = {
            name: (self._space("observation", name), self._space("action", name)) for name in self.names
        }
        self.has_masks = has_method(env, "action_mask")
        masked = [
            name
            for name, (observations, actions) in spaces.items()
            if (self.has_masks or has_mask_in(observations)) and ActionSpec.of(actions).choices
        ]
        self.has_state = options.global_state and has_method(env, "global_state")
        if self.has_state and not isinstance(getattr(env, "state_space", None), Space):
            raise UsageError(f"{type(env).__name__} has a global_state, so it must set state_space.")
        self.observation_space, self.action_space = joint_spaces(
            spaces, masked, env.state_space if self.has_state else None
        )
        specs = [ActionSpec.of(actions) for _, actions in spaces.values()]
        borrow(self, of_agents=env, masked=masked, specs=specs)
        own = dict(env.state_fields) if env.state_fields else {_WHOLE: (np.float32, (env.state_size,))}
        self.state_fields = own | {STATUS: (np.float32, (len(self.names), 5))}
        self.reset_noise_size = env.reset_noise_size if env.state_fields else env.state_size
        self.noise_size, self.max_episode_steps = env.noise_size, env.max_episode_steps
        self.render_fps = env.render_fps
        self.share = 1.0 if options.reported_return == "sum" else 1.0 / len(self.names)

    def _is_shared(self, role: str) -> bool:
        """Whether one space is that of all agents. A Dict of their names has one for each."""
        given = getattr(self.env, f"{role}_space")
        return isinstance(given, Space) and not (isinstance(given, Dict) and set(given) == set(self.names))

    def _space(self, role: str, name: Any) -> Space:
        given = getattr(self.env, f"{role}_space")
        space = given if self._is_shared(role) else given.get(name) if isinstance(given, Mapping) else None
        if not isinstance(space, Space):
            raise UsageError(
                f"{type(self.env).__name__}.{role}_space must be one space for all agents, or a dict with a "
                f"space for each. It has none for {name!r}."
            )
        return space

    def _own(self, state: State) -> State:
        return state[_WHOLE] if _WHOLE in state else {key: x for key, x in state.items() if key != STATUS}

    def _per_agent(self, what: str, x: Any, rows: int) -> Tensor:
        """As float32 [n, agents]. A value [n] is every agent's."""
        count = len(self.names)
        if not isinstance(x, Tensor) or x.shape not in ((rows,), (rows, count)):
            found = f"of shape {x.shape}" if isinstance(x, Tensor) else f"that is a {type(x).__name__}"
            raise EnvError(
                f"{type(self.env).__name__} gave {what} {found}; expected {(rows, count)} or {(rows,)}."
            )
        return ops.broadcast_to(x.astype(ms.float32).reshape(rows, -1), (rows, count))

    def _present(self, own: State, rows: int) -> Tensor:
        if not has_method(self.env, "active"):
            return ops.ones((rows, len(self.names)))
        return self._per_agent("an active flag", self.env.active(own), rows)

    def _state(self, own: State, active: Tensor, joined: Tensor, reward: Tensor, ended: Tensor) -> State:
        status = ops.stack((active, joined, reward, ended, ops.zeros_like(ended)), 2)
        return (dict(own) if isinstance(own, Mapping) else {_WHOLE: own}) | {STATUS: status}

    def initial_state(self, uniform: Tensor) -> State:
        own = self.env.initial_state(uniform)
        active = self._present(own, uniform.shape[0])
        return self._state(own, active, active, ops.zeros_like(active), ops.zeros_like(active))

    def transition(self, state: State, action: Tensor, *noise: Tensor) -> tuple[State, Tensor, Tensor]:
        rows, acted = action.shape[0], state[STATUS][:, :, 0]
        own, reward, terminated = self.env.transition(self._own(state), self._actions(action, acted), *noise)
        reward = self._per_agent("a reward", reward, rows) * acted
        present = self._present(own, rows) if has_method(self.env, "active") else acted
        active = present * (1.0 - self._per_agent("a terminated flag", terminated, rows))
        state = self._state(own, active, active * (1.0 - acted), reward, acted * (1.0 - active))
        return state, self.share * reward.sum(1), ops.amax(active, 1) == 0.0

    def _actions(self, joint: Tensor, acted: Tensor) -> Any:
        """As `env` takes them. Those of absent agents are 0."""
        sizes = [len(spec.low) for spec in self.specs]
        joint = joint * ops.gather(acted, Tensor(np.repeat(range(len(sizes)), sizes), ms.int32), 1).astype(
            joint.dtype
        )
        if self._is_shared("action"):
            return joint.reshape(-1, len(self.names), *self.specs[0].shape)
        return {
            name: part.reshape(-1, *spec.shape).astype(ms.int32 if spec.dtype == np.int32 else ms.float32)
            for name, spec, part in zip(self.names, self.specs, ops.split(joint, sizes, 1), strict=True)
        }

    def _of_agent(self, what: str, whole: Any, place: int, is_shared: bool) -> Any:
        """From tensors with an axis of agents where they share a space, and else from a dict by name."""
        name, env_name = self.names[place], type(self.env).__name__
        if not is_shared:
            if not isinstance(whole, Mapping) or name not in whole:
                raise EnvError(
                    f"{env_name} has a space for each agent, so {what} must be a dict with {name!r}."
                )
            return whole[name]

        def row(x: Any) -> Tensor:
            if not isinstance(x, Tensor) or x.shape[1:2] != (len(self.names),):
                found = getattr(x, "shape", type(x).__name__)
                raise EnvError(f"{env_name}: {what} must be [n, {len(self.names)} agents, ...], not {found}.")
            return x[:, place]

        return _mapped(row, whole)

    def observation(self, state: State) -> Any:
        env, own, entries = self.env, self._own(state), {}
        seen, masks = env.observation(own), env.action_mask(self._own(state)) if self.has_masks else None
        for place, name in enumerate(self.names):
            observation = self._of_agent("the observation", seen, place, self._is_shared("observation"))
            entries[name] = {OBSERVATION: observation, STATUS: state[STATUS][:, place]}
            if name in self.masked and not self.has_masks:
                entries[name][MASK_KEY] = observation[MASK_KEY]
            elif name in self.masked:
                is_shared = self._is_shared("action")
                entries[name][MASK_KEY] = self._of_agent("the action mask", masks, place, is_shared)
        return {AGENTS: entries, STATE: env.global_state(self._own(state)) if self.has_state else None}

    def info(self, state: State) -> dict[str, Tensor]:
        return self.env.info(self._own(state))

    def render(self, state: State) -> Any:
        return self.env.render(self._own(state))


def as_joint(env: CompiledEnv, options: EnvOptions) -> CompiledEnv:
    """`env` itself, if it has a single agent."""
    if not env.possible_agents:
        return env
    check_definition(env)
    return _JointRules(env, options)
