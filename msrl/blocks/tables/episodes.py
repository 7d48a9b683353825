"""`msrl.read_table`: from rows of a log to the episodes of a Minari dataset."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from msrl.blocks import extras
from msrl.blocks.dataset_files import COLUMNS, INFERRED
from msrl.blocks.dataset_writer import DatasetWriter
from msrl.blocks.envs.spaces.leaves import dict_in_order
from msrl.blocks.envs.spaces_only import SpacesOnly
from msrl.blocks.storage.disk import partial_path, writing
from msrl.errors import UsageError

Names = str | Sequence[str]
_MOST_CHOICES, _ENOUGH_TO_TELL = 20, 10
_KINDS = ("auto", "discrete", "continuous")


def read_table(
    path: Any,
    *,
    episode: str | None,
    observation: Names | Mapping[str, Names],
    action: Names,
    reward: str | None,
    terminated: str | bool | None = None,
    next_observation: Names = (),
    action_kind: str = "auto",
    decimal: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """Make a MinariDataset from a CSV or Parquet file, or a DataFrame, with a row for each step in turn.

    The other arguments name columns. A row has what was seen, what was done then, and the reward for that.
    `episode` tells episodes apart; with None, only `terminated` ends one. With no `reward`, all are 0.
    `terminated` may also be True or False, for the last row of every episode. A dict as `observation` gives
    each key of a Dict space its columns.
    Actions are discrete if they are whole numbers without gaps, up to 20 of them, unless `action_kind` says
    "discrete" or "continuous". `decimal` is "." or ",", for a file that leaves it open. The dataset goes to
    the folder `out`, or into ./datasets.
    """
    for module in ("pyarrow", "h5py", "minari"):
        extras.require(module, "data", "read_table")
    from msrl.blocks.tables import cells, values

    seen, done, following = map(_listed, (observation, action, next_observation))
    if not (seen and done) or len(following) not in (0, len(seen)):
        raise UsageError(
            "observation and action each name a column or more, and next_observation one for each."
        )
    if action_kind not in _KINDS or decimal not in (None, ".", ","):
        raise UsageError(f'action_kind is one of {", ".join(_KINDS)}, and decimal is "." or ",".')
    ending = terminated if isinstance(terminated, str) else None
    numeric = list(dict.fromkeys([*seen, *done, *following, *_listed(reward), *_listed(ending)]))
    table = cells.read_columns(path, list(dict.fromkeys([*_listed(episode), *numeric])))
    columns, none = values.numbers(table, numeric, decimal), np.zeros(len(table.rows))

    def side_by_side(names: list[str]) -> np.ndarray:
        return np.stack([columns[name] for name in names], 1)

    ends = columns.get(ending or "", none).copy()
    table.refuse(ending or "", ~np.isin(ends, (0, 1)), "is neither 0 nor 1, true nor false.")
    starts = _starts(table, episode, values.labels(table, episode) if episode else none, ends > 0)
    lasts = np.array([*starts[1:], len(none)]) - 1
    ends[lasts] += terminated is True
    if terminated is None and reward and not following:
        _refuse_final_rewards(table, reward, columns[reward], lasts)
    rows = {
        "observations": side_by_side(seen).astype(np.float32),
        "following": side_by_side(following).astype(np.float32) if following else None,
        "actions": side_by_side(done),
        "rewards": columns.get(reward or "", none),
        "terminations": ends > 0,
    }
    episodes = [each for span in itertools.pairwise([*starts, len(none)]) for each in _episodes(rows, *span)]
    if not episodes:
        raise UsageError(
            f"Each episode of {table.path} has one row, and so no observation follows an action. "
            "Name the column that is the same throughout an episode, or give terminated or next_observation."
        )
    for name in done * (action_kind == "discrete"):
        table.refuse(name, columns[name] % 1 != 0, "is no whole number, as a discrete action must be.")
    actions = _action_space(np.concatenate([each["actions"] for each in episodes]), action_kind)
    names = {"observation": seen, "action": done, "reward": _listed(reward)}
    return _stored(episodes, SpacesOnly(_observation_space(observation), actions), names, table.path, out)


def _observation_space(names: Any) -> Space:
    if isinstance(names, Mapping):
        return dict_in_order([(key, _observation_space(_listed(each))) for key, each in names.items()])
    return Box(-np.inf, np.inf, (len(_listed(names)),))


def _refuse_final_rewards(table: Any, name: str, rewards: np.ndarray, lasts: np.ndarray) -> None:
    """A last row is no step. That must not lose rewards which are unlike all others, such as a yield."""
    others = np.delete(rewards, lasts)
    if (
        len(others) >= _ENOUGH_TO_TELL
        and np.abs(rewards[lasts] - others.mean()).mean() > 4 * others.std() + 1e-9
    ):
        raise UsageError(
            f"In {table.path}, {name} stands out on the episodes' last rows, which would be left out. "
            "If nothing follows those, give terminated=True (--terminated always), or else False (never)."
        )


def _listed(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        return [name for each in names.values() for name in _listed(each)]
    return [names] if isinstance(names, str) else list(map(str, () if names is None else names))


def _starts(table: Any, name: str | None, labels: np.ndarray, terminated: np.ndarray) -> list[int]:
    """The first row of each episode. Labels count up from 0, in the order in which they first appear."""
    advice = (
        "is also the episode of earlier rows, with others between. Sort the rows by episode, then by time."
    )
    table.refuse(name, np.diff(labels, prepend=0) < 0, advice)
    return [0, *(np.flatnonzero((np.diff(labels) > 0) | terminated[:-1]) + 1).tolist()]


def _episodes(rows: dict[str, Any], start: int, stop: int) -> list[dict[str, np.ndarray]]:
    """What these rows make: one episode, or none. A gap in `following` cuts it in two."""
    seen, following = rows["observations"], rows["following"]
    if following is not None:
        gaps = np.flatnonzero((following[start : stop - 1] != seen[start + 1 : stop]).any(1)) + start + 1
        spans = itertools.pairwise([start, *gaps.tolist(), stop])
        return [_episode(rows, first, end, following[end - 1]) for first, end in spans]
    if rows["terminations"][stop - 1]:  # what follows a termination has no value, so any observation will do
        return [_episode(rows, start, stop, seen[stop - 1])]
    return [_episode(rows, start, stop - 1, seen[stop - 1])] if stop - start > 1 else []


def _episode(rows: dict[str, Any], start: int, stop: int, last: np.ndarray) -> dict[str, np.ndarray]:
    steps = {key: rows[key][start:stop] for key in ("actions", "rewards", "terminations")}
    steps["truncations"] = (np.arange(start, stop) == stop - 1) & ~steps["terminations"]
    return steps | {"observations": np.vstack([rows["observations"][start:stop], last])}


def _action_space(actions: np.ndarray, kind: str) -> Space:
    low, high = actions.min(0), actions.max(0)
    counts = high - low + 1
    are_choices = all(
        not (column % 1).any() and 1 < len(np.unique(column)) == count <= _MOST_CHOICES
        for column, count in zip(actions.T, counts, strict=True)
    )
    if kind == "continuous" or (kind == "auto" and not are_choices):
        return Box(low.astype(np.float32), high.astype(np.float32))
    return Discrete(int(counts[0]), start=int(low[0])) if len(low) == 1 else MultiDiscrete(counts, start=low)


def _nested(episode: dict[str, Any], space: Any) -> dict[str, Any]:
    """With its observations as members of `space`."""
    if not isinstance(space, Dict):
        return episode
    cuts = np.cumsum([part.shape for part in space.values()])[:-1]
    rows = [dict(zip(space, np.split(row, cuts), strict=True)) for row in episode["observations"]]
    return episode | {"observations": rows}


def _stored(episodes: list[Any], spaces: SpacesOnly, columns: Any, source: Path, out: Any) -> Any:
    """The same steps get the same folder, so a program that reads its table at each start can resume."""
    import minari
    from minari.data_collector import EpisodeBuffer

    digest = hashlib.sha256(repr((spaces.record(), columns)).encode())
    for each in episodes:
        digest.update(b"".join(array.tobytes() for array in each.values()))
    name = re.sub(r"[^\w-]+", "-", f"{source.stem[:100]}-{digest.hexdigest()[:12]}")
    folder = Path(Path("datasets", name) if out is None else out).expanduser().absolute()
    described = folder / "data" / "metadata.json"
    if described.is_file() and digest.hexdigest().encode() in described.read_bytes():
        return minari.MinariDataset(folder / "data")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and a dataset replaces nothing. Choose a new or empty folder.")
    draft = partial_path(folder.with_name(f"{os.getpid()}-{folder.name}"))
    try:
        with writing(folder):
            writer = DatasetWriter(draft, spaces)
            writer.add([EpisodeBuffer(**_nested(each, spaces.observation_space)) for each in episodes])
            about = {"dataset_id": f"{name}-v0", "minari_version": minari.__version__, COLUMNS: columns}
            writer.describe(about | {"digest": digest.hexdigest(), INFERRED: True})
            if not described.is_file():  # another process may have made it meanwhile
                draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return minari.MinariDataset(folder / "data")
