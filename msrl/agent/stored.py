"""Finding a stored policy: in a run's folder, in its `best/`, or in one of its checkpoint sets."""

import os
from pathlib import Path

from msrl.blocks.storage.checkpoint_sets import CheckpointSet
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"{what} must be a path, not {path!r}.")
    return Path(path).expanduser().absolute()


def environment_title(run: RunFolder) -> str:
    return str(run.info["extras"].get("environment_title", run.info["environment"]))


def find_set(path: Path, best: bool = False) -> tuple[RunFolder, CheckpointSet]:
    """A run and the intact, trained set that `path` means. Without any evaluation, the newest is the best."""
    if (path / "manifest.json").exists():
        run, chosen = RunFolder.open(path.parent.parent), CheckpointSet(path)
        chosen.verify(skip_parts=["buffer"])
        found: CheckpointSet | None = chosen
    else:
        if path.name in ("best", "checkpoints") and not (path / "run.json").exists():
            path, best = path.parent, path.name == "best"
        run = RunFolder.open(path)
        found = (run.best.newest() if best else None) or run.checkpoints.newest(skip_parts=["buffer"])
    if found is None or not found.episode:
        raise CheckpointError(f"{run.path} has no trained checkpoint yet.")
    return run, found
