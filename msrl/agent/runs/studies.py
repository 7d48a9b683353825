"""Finding runs under folders, and telling which differ only in their seed. It imports no MindSpore."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msrl.agent.runs.stored import as_path, environment_title, find_checkpoint, same_source
from msrl.blocks.storage.checkpoints import Checkpoint
from msrl.blocks.storage.disk import CheckpointError, warn
from msrl.blocks.storage.run_folder import RunFolder
from msrl.config.names import title_of

_DEEPEST = 4  # folders between the one that was named and a run


@dataclass(frozen=True)
class Group:
    """Runs with one algorithm, environment and table of settings."""

    env: str
    label: str  # the algorithm, and what sets these runs apart from its others on `env`
    members: list[int]  # places in the list that was grouped


def _runs_under(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if (folder / "run.json").is_file():
        yield folder
    elif depth:
        for child in sorted(folder.glob("[!.]*")):
            if child.is_dir():
                yield from _runs_under(child, depth - 1)


def _without_files(paths: Sequence[Path]) -> list[Path]:
    """`runs/*` names the plots and tables beside the runs too."""
    return [path for path in paths if not path.expanduser().is_file()] or list(paths)


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    found: dict[Path, RunFolder] = {}
    for path in (path.expanduser() for path in _without_files(paths)):
        if not (runs := list(_runs_under(path))):
            raise CheckpointError(f"{path} {'holds no run' if path.exists() else 'does not exist'}.")
        found |= {run.resolve(): RunFolder.open(run) for run in runs}
    return list(found.values())


def find_policies(paths: Sequence[Path], best: bool) -> list[tuple[Path, tuple[RunFolder, Checkpoint]]]:
    """What `find_checkpoint` gives for each path. A folder of runs stands for its trained ones."""
    found = []
    for path in _without_files(paths):
        folder = as_path(path, "RUN")
        inside = [run for run in _runs_under(folder) if run != folder]
        if not inside:
            found.append((path, find_checkpoint(folder, best)))
        for run in inside:
            try:
                found.append((path / run.relative_to(folder), find_checkpoint(run, best)))
            except CheckpointError as error:
                warn(f"Left out: {error}")
    if not found:
        raise CheckpointError(f"No run in {', '.join(map(str, paths))} has a trained checkpoint.")
    return found


def groups_of(runs: Sequence[RunFolder]) -> list[Group]:
    """Ordered by environment and algorithm, and then as `runs` are."""
    families: dict[tuple[str, str], list[int]] = {}
    for place, run in enumerate(runs):
        families.setdefault((environment_title(run), title_of(run.info["algorithm"])), []).append(place)
    groups = []
    for (env, algorithm), places in sorted(families.items()):
        tables = dict(zip(places, _tables([runs[place] for place in places]), strict=True))
        distinct: list[dict[str, Any]] = []
        for table in tables.values():
            distinct += [table] * (table not in distinct)
        differing = sorted(
            {key for t in distinct for key in t if any(t[key] != u.get(key) for u in distinct)}
        )
        for table in distinct:
            label = " ".join([algorithm, *(f"{key}={table[key]}" for key in differing if key in table)])
            groups.append(Group(env, label, [place for place in places if tables[place] == table]))
    return groups


def _history(source: dict[str, Any] | None, prefix: str = "earlier_") -> dict[str, Any]:
    """What a fork has been through that its settings do not say."""
    if source is None:
        return {}
    earlier = {key: before for key, (before, _) in source["changed"].items()} | {"steps": source["steps"]}
    earlier |= {"environment": source["environment"]} if "environment" in source else {}
    own = {prefix + key: value for key, value in earlier.items()}
    return own | _history(source.get("forked_from"), prefix + "earlier_")


def _tables(runs: list[RunFolder]) -> Iterator[dict[str, Any]]:
    """Each run's settings, and its sources under the first of their names: two files may share a title."""
    for run in runs:
        extras = run.info["extras"]
        table = dict(run.settings()) | _history(extras.get("forked_from"))
        for change in extras.get("changes", ()):
            table |= {f"{key}_from_{change['steps']}": value for key, value in change["set"].items()}
        for source in extras.get("warm_starts", ()):
            table |= _history(source, "warm_start_")
        if title := extras.get("eval_env_title"):
            table["eval_env"] = title
        if extras.get("models"):
            table["model"] = Path(extras.get("model", "own")).name
        for key in ("algorithm", "environment"):
            table[key] = next(
                other.info[key] for other in runs if same_source(other.info[key], run.info[key])
            )
        yield table
