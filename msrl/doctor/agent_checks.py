"""What `msrl doctor --env` has to say of an environment with several agents."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from msrl.algorithms.base import Algorithm
from msrl.algorithms.grouping import groups_of
from msrl.blocks.envs.agents import views
from msrl.blocks.envs.agents.layout import ACTIVE, REWARD, Agents
from msrl.blocks.envs.agents.rivals import rivals
from msrl.doctor.finding import Finding


def act_at_once(env: Any) -> bool:
    """Whether `env` is for IPPO and its like. With Tuple spaces, a reward for each part tells."""
    if views.is_parallel(env) or views.can_be_parallel(env):
        return True
    if not views.has_tuple_spaces(env):
        return False
    try:
        env.reset(seed=0)
        return np.size(env.step(env.action_space.sample())[1]) > 1
    except Exception:  # the trials name whatever is wrong with it
        return False


def reading(agents: Agents, s: Any) -> Iterator[Finding]:
    groups = {"player": agents.members} if agents.takes_turns else groups_of(agents, s.agent_groups)
    for title, members in groups.items():
        first, names = members[0], ", ".join(str(member.name) for member in members)
        text = f"{title} ({names:.100}): {first.observations!r:.150} -> {first.actions.space!r:.100}"
        yield Finding("group", "ok", text + ", with masks" * bool(first.mask_size))
    if agents.takes_turns:
        yield Finding("algorithms", "ok", "PPO, by self-play")
        return
    state = "none, so the observations are joined" if agents.state_space is None else repr(agents.state_space)
    yield Finding("state", "ok", f"{state:.200}")
    serving = [Algorithm.alternatives(member.actions, several_agents=True) for member in agents.members]
    yield Finding("algorithms", "ok", ", ".join(x for x in serving[0] if all(x in each for each in serving)))


def playing(agents: Agents, rows: np.ndarray) -> Iterator[Finding]:
    """`rows` are the status columns [steps, agents, entries] after steps of random play."""
    if agents.takes_turns:
        return
    active = rows[:, :, ACTIVE]
    if (active.min(1) < active.max(1)).any():
        yield Finding("agents", "ok", "Some leave or join within an episode.")
    rewards = rows[:, :, REWARD]
    if pair := rivals(agents.names, rewards):
        text = f"Those of {pair[0]!r} and {pair[1]!r} oppose each other, so VDN and QMIX do not fit."
        yield Finding("rewards", "ok", f"{text} Give each side its own networks with agent_groups.")
    else:
        are_equal = (rewards == rewards[:, :1]).all()
        yield Finding("rewards", "ok", "All agents got the same." if are_equal else "Each agent has its own.")
