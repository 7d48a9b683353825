"""What `info` says at the end of an episode, summed for the log."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from msrl.blocks.envs.errors import EnvError

SUCCESS = "is_success"


@dataclass
class InfoSums:
    """Over some episodes: for each key, the sum of its values and how many there were."""

    episodes: int = 0
    totals: dict[str, tuple[float, int]] = field(default_factory=dict)
    other_keys: set[str] = field(default_factory=set)  # of the episodes that lacked a wanted key

    def add(self, info: Any, keys: Iterable[str], env_name: str) -> None:
        """Count an episode that ended with `info`."""
        self.episodes += 1
        for key in dict.fromkeys((SUCCESS, *keys)):
            value = _look_up(info, key)
            if value is not None:
                self._count(key, _number(value, key, env_name) if key in keys else _success(value), 1)
            elif key != SUCCESS and isinstance(info, Mapping):
                self.other_keys.update(name for name in map(str, info) if not name.startswith(("_", "msrl_")))

    def _count(self, key: str, total: float, count: int) -> None:
        before = self.totals.get(key, (0.0, 0))
        self.totals[key] = before[0] + total, before[1] + count

    def merge(self, other: "InfoSums") -> None:
        self.episodes += other.episodes
        self.other_keys |= other.other_keys
        for key, (total, count) in other.totals.items():
            self._count(key, total, count)


def _look_up(info: Any, key: str) -> Any:
    """A slash reaches into a dict within `info`, unless it is a part of the key itself."""
    if not isinstance(info, Mapping):
        return None
    outer, slash, inner = key.partition("/")
    return _look_up(info.get(outer), inner) if slash and key not in info else info.get(key)


def _success(value: Any) -> float:
    """Nobody asked for this one, so it never stops a run. Of several goals, it is the share."""
    array = np.asarray(value)
    return float(array.mean()) if array.size and array.dtype.kind in "biuf" else float("nan")


def _number(value: Any, key: str, env_name: str) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        inner = (
            f" Name a part of it, such as {key}/{next(iter(value))}."
            if isinstance(value, Mapping) and value
            else ""
        )
        raise EnvError(
            f"{env_name}: info[{key!r}] is {value!r:.60}, and info_keys can log only one number.{inner}"
        ) from None
