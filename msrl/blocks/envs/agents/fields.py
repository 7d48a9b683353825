"""Each agent's part of a step, as tensors [n, agents]."""

import mindspore as ms
from mindspore import Tensor, ops

from msrl.blocks.envs.agents.layout import ACTIVE, REWARD, TERMINATED, TRUNCATED, Agents

#: What a step of several agents has beside the usual fields. All are float32, and the flags are 0 or 1.
AGENT_FIELDS = ("active", "next_active", "agent_reward", "agent_terminated", "agent_truncated")


def status(agents: Agents, obs: Tensor, entry: int) -> Tensor:
    """ACTIVE, JOINED or another entry of each agent's status, from joint observations."""
    return ops.gather(obs, Tensor(agents.status_columns(entry), ms.int32), 1)


def alive(agents: Agents, obs: Tensor) -> Tensor:
    """Who is to act, or would be if it had not been truncated."""
    return status(agents, obs, ACTIVE) + status(agents, obs, TRUNCATED)


def agent_fields(agents: Agents, step: dict[str, Tensor]) -> dict[str, Tensor]:
    active, reward, terminated, truncated = (
        status(agents, step["next_obs"], entry) for entry in (ACTIVE, REWARD, TERMINATED, TRUNCATED)
    )
    is_cut = step["truncated"].astype(ms.float32).reshape(-1, 1)  # a time limit from outside ends them all
    values = active * (1.0 - is_cut), reward, terminated, truncated + active * is_cut
    return dict(zip(AGENT_FIELDS, (status(agents, step["obs"], ACTIVE), *values), strict=True))
