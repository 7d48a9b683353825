"""Agents that act at once: a PettingZoo ParallelEnv, stepped as one environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from msrl.blocks.envs.agents.joint import JointView, Seat
from msrl.blocks.envs.agents.layout import AGENTS, REWARD, STATE, STATUS, TRUNCATED, blank, joint_spaces
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.layers import Converter
from msrl.blocks.envs.options import EnvOptions


def _are_dicts(result: Any, count: int) -> bool:
    # Compiled, `all` would be a loop with one variable, and so give all of these dicts one type.
    return isinstance(result, tuple) and len(result) == sum(isinstance(x, Mapping) for x in result) == count


class ParallelView(JointView):
    """An episode ends with its last agent. Its reward, which is only reported, is their mean or their sum."""

    def __init__(self, env: Any, options: EnvOptions) -> None:
        super().__init__(env, options)
        self.seats = self._seats(self._reset(0, None)[1], options)
        state = self._state_space() if options.global_state else None
        self.no_state = None if state is None else blank(state)
        masked = [seat.name for seat in self.seats if seat.masks]
        self.observation_space, self.action_space = joint_spaces(self.spaces, masked, state)
        self.share = 1.0 if options.reported_return == "sum" else 1.0 / len(self.names)
        self.acting = list(env.agents)

    def _state_space(self) -> Any:
        try:
            state = self.env.state() if hasattr(self.env, "state") else None
        except NotImplementedError:
            return None
        except AttributeError as error:
            if error.name != "metadata":
                raise
            return None  # PettingZoo needs that to word its NotImplementedError
        except TypeError:
            if callable(self.env.state):
                raise
            return None  # the environment keeps something of its own under that name
        space = getattr(self.env, "state_space", None)
        if state is None or isinstance(space, gymnasium.Space):
            return None if state is None else space
        if np.asarray(state).dtype.kind not in "biuf":
            raise EnvError(f"{self.title}.state() gives no array of numbers, so it needs a state_space.")
        return Box(-np.inf, np.inf, np.shape(state))

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        try:
            result = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if not any(f"unexpected keyword argument {key!r}" in str(error) for key in ("seed", "options")):
                raise
            raise EnvError(f"{self.title} must define reset(self, seed=None, options=None).") from error
        if not _are_dicts(result, 2):
            raise EnvError(
                f"{self.title}.reset() must return two dicts by agent, the observations and the infos, but "
                f"returned {result!r:.80}."
            )
        if not (hasattr(self.env, "agents") and len(self.env.agents)):
            raise EnvError(f"{self.title}.reset() must list the agents that are to act in self.agents.")
        return result

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observations, infos = self._reset(seed, options)
        self.acting = self._agents()
        entries = {}
        for seat in self.seats:
            if seat.name in self.acting:
                observation, info = observations.get(seat.name), infos.get(seat.name)
                entries[seat.name] = seat.present(observation, info, True, 0.0, False, False)
            else:
                entries[seat.name] = seat.absent()
        return self._joint(entries, True), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        acted = self.acting
        result = self.env.step({name: own for name, own in action.items() if name in acted})
        if not _are_dicts(result, 5):
            raise EnvError(
                f"{self.title}.step() must return five dicts by agent: observations, rewards, terminations, "
                f"truncations and infos. It returned {result!r:.120}."
            )
        listed, entries, total, any_truncated = self._agents(), {}, 0.0, False
        self.acting = []
        for seat in self.seats:
            entry = entries[seat.name] = self._entry(seat, result, seat.name in acted, seat.name in listed)
            total, any_truncated = (
                total + entry[STATUS][REWARD],
                any_truncated or entry[STATUS][TRUNCATED] > 0,
            )
        is_over = len(self.acting) == 0
        if not is_over and len(listed) > len(self.acting):
            raise EnvError(
                f"{self.title}: {[name for name in listed if name not in self.acting]} ended while the "
                "others go on, so step() must take them out of self.agents."
            )
        terminated = is_over and not any_truncated
        info = self._final_info(result[4]) if is_over else {}
        joint = self._joint(entries, not terminated)
        return joint, float(self.share * total), bool(terminated), bool(is_over and any_truncated), info

    def _entry(self, seat: Seat, result: Any, has_acted: bool, is_listed: bool) -> dict[str, Any]:
        """It also notes the agent in `acting`, if it goes on."""
        name, (observations, rewards, terminations, truncations, infos) = seat.name, result
        if not (has_acted or is_listed):
            return seat.absent(rewards.get(name, 0.0))
        if has_acted and not (name in rewards and name in terminations and name in truncations):
            raise EnvError(
                f"{seat.title} has acted, so step() must give it a reward, a termination and a truncation."
            )
        terminated, truncated = bool(terminations.get(name, False)), bool(truncations.get(name, False))
        if not (terminated or truncated):
            if not is_listed:
                raise EnvError(f"{seat.title} left self.agents, but was neither terminated nor truncated.")
            self.acting.append(name)
        observation, reward = observations.get(name), rewards.get(name, 0.0)
        return seat.present(observation, infos.get(name), not has_acted, reward, terminated, truncated)

    def _agents(self) -> list[Any]:
        agents = list(self.env.agents)
        for name in agents:
            if name not in self.names:
                raise EnvError(f"{self.title}: {name!r} is in self.agents, but not in possible_agents.")
        return agents

    def _joint(self, entries: Any, needs_state: bool) -> dict[str, Any]:
        has_state = self.no_state is not None and needs_state
        return {AGENTS: entries, STATE: self.env.state() if has_state else self.no_state}


class TupleAgents(Converter):
    """A ParallelEnv made of a Gymnasium environment with a Tuple space for each agent, as lbforaging has."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.possible_agents = [f"agent_{number}" for number in range(len(env.action_space))]
        self.agents = list(self.possible_agents)

    def observation_space(self, agent: str) -> Any:  # type: ignore[override]
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:  # type: ignore[override]
        return self.env.action_space[self.possible_agents.index(agent)]

    def _by_agent(self, values: Any) -> dict[str, Any]:
        """One value for all, or one for each."""
        names = self.possible_agents
        if not isinstance(values, list | tuple | np.ndarray):
            return {name: values for name in names}
        if len(values) != len(names):
            raise EnvError(f"The spaces have {len(names)} agents, but a result has {len(values)} entries.")
        return {name: values[number] for number, name in enumerate(names)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations), self._by_agent(info)

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(
            tuple([action[name] for name in self.possible_agents])
        )
        # It takes an action for every agent at every step, so all stay until the last has ended.
        is_over = bool(np.all(np.logical_or(terminated, truncated)))
        self.agents = [] if is_over else self.agents
        flags = self._by_agent(is_over and bool(np.all(terminated))), self._by_agent(is_over)
        return self._by_agent(observations), self._by_agent(rewards), flags[0], flags[1], self._by_agent(info)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
