"""Which agents share networks: the setting `agent_groups`, and the groups that follow from it."""

import fnmatch
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from msrl.blocks.envs.agents.layout import Agents, Member
from msrl.blocks.envs.space_record import to_json
from msrl.blocks.settings import Settings
from msrl.errors import UsageError, suggestion


def _grouping(value: Any) -> Any:
    """The setting `agent_groups`, with each agent's name as text."""
    if not isinstance(value, Mapping):
        if value is None or str(value).lower() == "separate":
            return value and "separate"
        raise ValueError("should be separate, or the agents of each group, as in {red: [red_0, red_1]}")
    for title in (each for each in value if not re.fullmatch(r"\w[\w-]*", str(each))):
        raise ValueError(f"should name a group by letters, digits, _ and -, unlike {title!r}")
    listed = {title: each.split(",") if isinstance(each, str) else each for title, each in value.items()}
    return {
        str(title): [str(name).strip() for name in (each if isinstance(each, list | tuple) else [each])]
        for title, each in listed.items()
    }


class GroupSettings(Settings):
    """A mixin for the algorithms whose agents act at once."""

    several_agents: ClassVar[bool] = True

    agent_groups: Annotated[str | dict[str, list[str]] | None, BeforeValidator(_grouping)] = Field(
        None, description="Who shares networks, as {red: [red_*]} or separate; none: those with equal spaces"
    )
    reported_return: Literal["mean", "sum"] = Field(
        "mean", description="Whether a reported return is the mean over the agents, or their sum"
    )


def _spaces_of(member: Member) -> str:
    return str([to_json(member.observations), to_json(member.actions.space), member.mask_size])


def _title(members: Sequence[Member]) -> str:
    """What their names have in common, such as "agent" for agent_0 and agent_1."""
    names = [re.sub(r"[^\w-]+", "_", str(member.name)) for member in members]
    stems = set(names) if len(names) == 1 else {name.rstrip("0123456789") for name in names}
    return (stems.pop().strip("_-") if len(stems) == 1 else "") or "agents"


def groups_of(agents: Agents, chosen: Any) -> dict[str, list[Member]]:
    """By name. `chosen` is the setting `agent_groups`; agents that it leaves out are grouped by spaces."""
    groups = {
        title: _matching(agents, patterns)
        for title, patterns in (chosen.items() if isinstance(chosen, Mapping) else ())
    }
    rest: dict[Any, list[Member]] = {}
    for member in agents.members:
        homes = [title for title, members in groups.items() if member in members]
        if len(homes) > 1:
            raise UsageError(f"agent_groups puts {member.name!r} into both {' and '.join(homes)}.")
        if not homes:
            rest.setdefault(member.name if chosen == "separate" else _spaces_of(member), []).append(member)
    for members in rest.values():
        title = _title(members)
        numbered = (f"{title}_{number}" for number in itertools.count(len(groups)))
        groups[next(each for each in itertools.chain([title], numbered) if each not in groups)] = members
    return dict(sorted(groups.items(), key=lambda group: agents.members.index(group[1][0])))


def _matching(agents: Agents, patterns: Sequence[str]) -> list[Member]:
    def fits(member: Member, pattern: str) -> bool:
        return str(member.name) == pattern or fnmatch.fnmatchcase(str(member.name), pattern)

    for pattern in (each for each in patterns if not any(fits(member, each) for member in agents.members)):
        advice = suggestion(pattern, map(str, agents.names))
        raise UsageError(f"agent_groups names {pattern!r}, and there is no such agent. {advice}")
    members = [member for member in agents.members if any(fits(member, each) for each in patterns)]
    if not members:
        raise UsageError("agent_groups has a group with no agents.")
    for member in (each for each in members if _spaces_of(each) != _spaces_of(members[0])):
        raise UsageError(
            f"agent_groups has {members[0].name!r} and {member.name!r} share networks, but their spaces "
            "differ. Put them into two groups."
        )
    return members
