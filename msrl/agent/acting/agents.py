"""Between what users of PettingZoo have, by agent, and a policy's joint observations and actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from msrl.blocks.envs.agents.layout import (
    ACTIVE,
    JOINED,
    OBSERVATION,
    STATE,
    STATUS,
    Agents,
    Member,
    blank,
    has_mask_in,
)
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY, flat_mask
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError, suggestion


class AgentReader:
    """Observations come as a dict by agent, and actions likewise. In a game, both are the mover's."""

    def __init__(self, agents: Agents, actions: ActionSpec, policy: Any) -> None:
        self._agents, self._actions, self._policy = agents, actions, policy
        self._blank = blank(agents.spec.space)
        self._active, self._joined = agents.status_columns(ACTIVE), agents.status_columns(JOINED)

    def encode(self, observations: Any, masks: Any) -> np.ndarray:
        agents = self._agents
        if agents.takes_turns:
            observations, masks = {agents.names[0]: observations}, {agents.names[0]: masks}
        else:
            self._check_names(observations, masks)
        entries = dict(self._blank[agents.key])
        for member in agents.members:
            if (observation := observations.get(member.name)) is not None:
                status = np.arange(len(entries[member.name][STATUS])) == ACTIVE
                mask = _flags(member, observation, (masks or {}).get(member.name))
                # Not so among agents that act at once: one that has just ended gets such a last observation.
                if agents.takes_turns and mask is not None and not any(mask):
                    raise UsageError("The action mask allows no move. Is it this player's turn?")
                entries[member.name] = {OBSERVATION: observation, MASK_KEY: mask, STATUS: status}
        try:
            return agents.spec.encode({agents.key: entries, STATE: self._blank.get(STATE)})
        except EnvError as error:
            text = str(error).replace(f"[{agents.key!r}]", "").replace(f"[{OBSERVATION!r}]", "", 1)
            raise UsageError(
                text.replace(f"[{agents.names[0]!r}]", "") if agents.takes_turns else text
            ) from None

    def _check_names(self, observations: Any, masks: Any) -> None:
        names = self._agents.names
        for what, given in (("observations", observations), ("action masks", {} if masks is None else masks)):
            if not isinstance(given, Mapping):
                raise UsageError(
                    f"This policy is for {len(names)} agents, so it takes their {what} as a dict, such as "
                    f"{{{names[0]!r}: ...}}, and not {given!r:.60}."
                )
            for unknown in (name for name in given if name not in names):
                raise UsageError(
                    f"There is no agent {unknown!r}. {suggestion(str(unknown), map(str, names))}"
                )
        may_lack = self._policy.was_absent.asnumpy()
        for name in (
            name for name, may in zip(names, may_lack, strict=True) if not (may or name in observations)
        ):
            raise UsageError(
                f"The observation of {name!r} is missing, and in training that agent was always there. "
                f"If it has left, say so: {{{name!r}: None}}."
            )

    def note_newcomers(self, encoded: np.ndarray, before: np.ndarray | None) -> None:
        """So that an agent which was not there a step `before` begins with an empty memory."""
        encoded[self._joined] = encoded[self._active] * (1 if before is None else 1 - before[self._active])

    def decode(self, encoded: np.ndarray, action: np.ndarray) -> Any:
        """The actions of those who are to act."""
        return self._of_active(encoded, self._actions.decode(action))

    def own_rows(self, encoded: np.ndarray) -> Any:
        """What the actors of those take."""
        pairs = (zip(group.members, group.own_rows(encoded), strict=True) for group in self._policy.groups)
        return self._of_active(encoded, {member.name: row for each in pairs for member, row in each})

    def _of_active(self, encoded: np.ndarray, values: Any) -> Any:
        names = self._agents.names
        active = {name: values[name] for name, acts in zip(names, encoded[self._active], strict=True) if acts}
        return active[names[0]] if self._agents.takes_turns else active


def _flags(member: Member, observation: Any, mask: Any) -> Any:
    if not member.mask_size:
        if mask is not None:
            raise UsageError(f"{member.name!r} takes no action mask: it got none in training.")
        return None
    if mask is None and has_mask_in(member.observations) and isinstance(observation, Mapping):
        mask = observation.get(MASK_KEY)
    if mask is None:
        raise UsageError(
            f"{member.name!r} was trained with action masks, and without one it may choose a forbidden "
            f"action. Pass action_mask, from the agent's info[{MASK_KEY!r}]."
        )
    try:
        return flat_mask(mask, member.mask_size, member.actions.space)
    except EnvError as error:
        raise UsageError(f"{member.name!r}: {error}") from None
