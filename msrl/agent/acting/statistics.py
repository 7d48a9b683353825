"""What an evaluator can report about its episodes, by name."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Statistic = Callable[[Sequence[float], Sequence[int]], dict[str, Any]]


def half_width(values: Any) -> Any:
    """Half of Student's 95% confidence interval for the mean over the first axis, of two values or more."""
    from scipy.special import stdtrit

    count = len(values)
    return stdtrit(count - 1, 0.975) * np.std(values, axis=0, ddof=1) / np.sqrt(count)


def interval(values: Any) -> list[float] | None:
    """The two ends of that interval, or None for a single value."""
    if len(values) < 2:
        return None
    mean, half = float(np.mean(values)), float(half_width(values))
    return [mean - half, mean + half]


def interquartile_mean(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the middle half over the first axis, and the two ends of its 95% bootstrap interval.

    As in Agarwal et al. (2021): a quarter, rounded down, is cut from each end, and the ends are percentiles.
    """
    from scipy import stats

    def middle(sample: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(stats.trim_mean(sample, 0.25, axis))

    found = stats.bootstrap(
        (values,), middle, n_resamples=2000, batch=200, method="percentile", random_state=0
    )
    return middle(values, 0), np.array(found.confidence_interval)


class _Rewards:
    def __call__(self, returns: Sequence[float], lengths: Sequence[int]) -> dict[str, Any]:
        return {
            "mean_return": float(np.mean(returns)),
            "std_return": float(np.std(returns)),
            "ci95": interval(returns),
            "min_return": min(returns),
            "max_return": max(returns),
            "mean_length": float(np.mean(lengths)),
        }


class _WinRate:
    """A positive return is a win, a negative one a loss. It remembers the evaluator's earlier runs."""

    def __init__(self) -> None:
        self.wins = self.episodes = 0
        self.best = 0.0

    def __call__(self, returns: Sequence[float], lengths: Sequence[int]) -> dict[str, Any]:
        wins, losses = sum(value > 0 for value in returns), sum(value < 0 for value in returns)
        self.wins, self.episodes = self.wins + wins, self.episodes + len(returns)
        self.best = max(self.best, wins / len(returns))
        return {
            "wins": wins,
            "losses": losses,
            "draws": len(returns) - wins - losses,
            "win_rate": wins / len(returns),
            "overall_win_rate": self.wins / self.episodes,
            "best_win_rate": self.best,
        }


def game_statistics(outcomes: Sequence[float]) -> dict[str, Any]:
    """The rates of wins, draws and losses: in all games, in those with the first move, and in the others."""
    seats = {"": outcomes, "_first": outcomes[::2], "_second": outcomes[1::2]}
    return {
        f"{kind}_rate{seat}": float(np.mean(np.equal(games, outcome))) if games else None
        for seat, games in seats.items()
        for kind, outcome in (("win", 1), ("draw", 0), ("loss", -1))
    }


STATISTICS: dict[str, Callable[[], Statistic]] = {"rewards": _Rewards, "winrate": _WinRate}
