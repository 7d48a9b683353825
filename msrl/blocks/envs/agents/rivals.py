"""Finding agents whose rewards oppose each other, which an algorithm for one team cannot serve."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.agents.layout import Agents
from msrl.errors import UsageError

_MOST_ROWS = 1 << 16  # that are looked at
_FEWEST_EVENTS = 20
_OPPOSED = -0.4  # a correlation. Teammates who take turns at earning stay above it.


def rivals(names: Sequence[Any], rewards: np.ndarray) -> tuple[Any, Any] | None:
    """Two agents of whom one loses when the other gains, by `rewards` [steps, agents]."""
    rewards = rewards.astype(np.float64)
    spread = rewards.std(0)
    events = (rewards != np.median(rewards, 0)).sum(0)
    known = (events >= _FEWEST_EVENTS) & (spread > 1e-6 * np.abs(rewards).max(0))
    standard = (rewards - rewards.mean(0)) * known / np.where(known, spread, 1.0)
    correlation = standard.T @ standard / len(rewards)
    is_sure = correlation < np.minimum(_OPPOSED, -5 / np.sqrt(len(rewards)))
    # Sharing out work, where each step pays one of them, lowers a correlation too. But nobody loses there.
    totals = rewards.sum(1)
    is_loss = (rewards.T @ rewards < 0) | (totals.std() < 1e-3 * spread.max())
    pairs = np.argwhere(is_sure & is_loss)
    return (names[pairs[0, 0]], names[pairs[0, 1]]) if len(pairs) else None


def refusal(algorithm: str, pair: tuple[Any, Any]) -> str:
    return (
        f"{algorithm} trains one team on its agents' mean reward, but the rewards of {pair[0]!r} and "
        f"{pair[1]!r} oppose each other. Use IPPO or MAPPO, with agent_groups for the sides. If they are one "
        "team all the same, set team_reward: all."
    )


class RivalCheck:
    """Looks at a replay buffer's rewards whenever their number has doubled."""

    def __init__(self, algorithm: str, agents: Agents) -> None:
        self._algorithm, self._agents, self._seen = algorithm, agents, 0

    def look_at(self, buffer: Any) -> None:
        if self._seen >= _MOST_ROWS or (size := int(buffer.size.asnumpy())) <= 2 * self._seen:
            return
        start, rows = buffer.table.place("agent_reward"), buffer.table.floats.asnumpy()
        rewards = rows[: min(size, _MOST_ROWS), start : start + self._agents.count]
        if pair := rivals(self._agents.names, rewards):
            raise UsageError(refusal(self._algorithm, pair))
        self._seen = size
