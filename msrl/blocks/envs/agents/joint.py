"""What the Gymnasium views of PettingZoo's two kinds of environment share. MindSpore is not imported here.

Their steps are written in the Python that the translator takes, so they compile along with the environment.
"""

import math
from typing import Any

import numpy as np

from msrl.blocks.envs.agents.layout import OBSERVATION, STATUS, blank, checked_actions, has_mask_in
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.episode_info import SUCCESS
from msrl.blocks.envs.host.layers import Converter
from msrl.blocks.envs.host.protocol import name_of
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.space_record import Spaces
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY, flat_mask

_NUMBERS = (int, float, np.number, np.bool_)


class Seat:
    """Makes one agent's entry of the joint observation. `masks` is "observation", "info" or empty."""

    def __init__(self, env_name: str, name: Any, spaces: Spaces, masks: str, may_omit_mask: bool) -> None:
        self.title, self.name, self.label, self.masks = f"{env_name}: {name!r}", name, str(name), masks
        self.actions, self.choices = spaces[1], checked_actions(name, *spaces).choices
        self.nothing, self.everything = blank(spaces[0]), np.ones(sum(self.choices), np.bool_)
        self.may_omit_mask = may_omit_mask

    def absent(self, reward: Any = 0.0) -> dict[str, Any]:
        status = np.array([0.0, 0.0, self.number(reward), 0.0, 0.0])
        return {OBSERVATION: self.nothing, MASK_KEY: self.everything, STATUS: status}

    def present(
        self, observation: Any, info: Any, joined: bool, reward: Any, terminated: bool, truncated: bool
    ) -> dict[str, Any]:
        """Of an agent that is to act, or has just ended."""
        active = not (terminated or truncated)
        flags = 1.0 * terminated, 1.0 * (truncated and not terminated)
        status = np.array([1.0 * active, 1.0 * joined, self.number(reward), flags[0], flags[1]])
        if observation is None:
            if not terminated:
                raise EnvError(f"{self.title} got no observation, though it was not terminated.")
            return {OBSERVATION: self.nothing, MASK_KEY: self.everything, STATUS: status}
        return {OBSERVATION: observation, MASK_KEY: self._mask(observation, info, active), STATUS: status}

    def number(self, reward: Any) -> float:
        if isinstance(reward, np.ndarray) and reward.size == 1:
            reward = reward.item()
        if not isinstance(reward, _NUMBERS) or not math.isfinite(reward):
            raise EnvError(f"{self.title} got the reward {reward!r:.60}, which is not one finite number.")
        return float(reward)

    def _mask(self, observation: Any, info: Any, must_act: bool) -> np.ndarray:
        source = observation if self.masks == "observation" else info
        mask = source.get(MASK_KEY) if isinstance(source, dict) and len(self.choices) else None
        if mask is None:
            if self.masks and must_act and not self.may_omit_mask:
                raise EnvError(f"{self.title} had an action mask in its {self.masks}, and now has none.")
            return self.everything
        if not self.masks:
            raise EnvError(f"{self.title} got an action mask, but reset() gave none. Give masks there too.")
        flags = self.flags(mask)
        start = 0
        for count in self.choices if must_act else self.choices[:0]:
            if not flags[start : start + count].any():
                raise EnvError(f"{self.title} is to act, and its mask {mask!r:.120} allows no action.")
            start += count
        return flags

    def flags(self, mask: Any) -> np.ndarray:
        if isinstance(mask, np.ndarray) and mask.shape == self.everything.shape:
            return mask > 0
        if isinstance(mask, list) and len(mask) == len(self.everything):
            return np.array(mask) > 0
        try:
            return np.array(flat_mask(mask, len(self.everything), self.actions)) > 0
        except EnvError as error:
            raise EnvError(f"{self.title}: {error}") from None


class JointView(Converter):
    """`env`, a PettingZoo environment, as one with joint spaces."""

    seats: tuple[Seat, ...]

    def __init__(self, env: Any, options: EnvOptions) -> None:
        self.env, self.title = env, name_of(env)
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        self.info_keys = (SUCCESS, *options.info_keys)
        names = list(getattr(env, "possible_agents", None) or ())
        if not names or len(set(map(str, names))) < len(names):
            found = f"it is {names}" if names else "it has none"
            raise EnvError(f"{self.title} must name each agent once in possible_agents, but {found}.")
        self.names = tuple(names)
        self.spaces = {
            name: (self._space("observation", name), self._space("action", name)) for name in names
        }

    def _space(self, role: str, name: Any) -> Any:
        method = getattr(self.env, f"{role}_space", None)
        try:
            if callable(method):
                return method(name)
        except (AttributeError, KeyError, NotImplementedError):
            pass
        raise EnvError(
            f"{self.title}.{role}_space({name!r}) must be a method that returns that agent's space."
        )

    def _seats(self, infos: Any, options: EnvOptions) -> tuple[Seat, ...]:
        """`infos` are a reset's. Agents that were not to act then may have masks too, if any agent has."""
        given = {name for name in self.names if isinstance(infos.get(name), dict) and MASK_KEY in infos[name]}
        seats = []
        for name, spaces in self.spaces.items():
            is_observed = has_mask_in(spaces[0]) and options.action_masks == "auto" and name not in given
            masks = "observation" if is_observed else "info" if given else ""
            masks = masks if checked_actions(name, *spaces).choices else ""
            seats.append(Seat(self.title, name, spaces, masks, masks == "info" and name not in given))
        return tuple(seats)

    def _final_info(self, infos: Any) -> dict[Any, Any]:
        """The agents' own, and for each key that is logged the mean over those that have it."""
        info: dict[str, Any] = {seat.label: infos.get(seat.name) for seat in self.seats}
        for key in self.info_keys:
            values = [each[key] for each in infos.values() if isinstance(each, dict) and key in each]
            if len(values):
                are_numbers = all(isinstance(value, _NUMBERS) for value in values)
                info[key] = sum(float(value) for value in values) / len(values) if are_numbers else values[0]
        return info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
