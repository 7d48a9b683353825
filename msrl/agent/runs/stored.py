"""Finding a stored policy: in a run's folder, in its `best/`, or in one of its checkpoints."""

import filecmp
import os
from pathlib import Path

from msrl.blocks.storage.checkpoints import Checkpoint
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"{what} must be a path, not {path!r}.")
    return Path(path).expanduser().absolute()


def environment_title(run: RunFolder) -> str:
    return str(run.info["extras"].get("environment_title", run.info["environment"]))


def same_source(one: str | None, other: str | None) -> bool:
    """Whether two names mean one environment or algorithm. A file may have been moved or copied."""
    if one == other or not (one and other and ".py:" in one and ".py:" in other):
        return one == other
    files = [Path(name.rpartition(":")[0]) for name in (one, other)]
    if Path(one).name != Path(other).name:
        return False
    return not all(map(os.path.isfile, files)) or filecmp.cmp(files[0], files[1], shallow=False)


def find_checkpoint(path: Path, best: bool = False) -> tuple[RunFolder, Checkpoint]:
    """Find the run at `path`, and its newest undamaged checkpoint, or else its best one if it has any."""
    if (path / "manifest.json").exists():
        run, chosen = RunFolder.open(path.parent.parent), Checkpoint(path)
        chosen.verify(skip_parts=["buffer"])
        found: Checkpoint | None = chosen
    else:
        if path.name in ("best", "checkpoints") and not (path / "run.json").exists():
            path, best = path.parent, path.name == "best"
        run = RunFolder.open(path)
        found = (run.best.newest() if best else None) or run.checkpoints.newest(skip_parts=["buffer"])
    if found is None or not found.episode:
        advice = f"Its best policy is in {run.best.path}." if run.best.names() else "Train it first."
        raise CheckpointError(f"{run.path} has no trained checkpoint yet. {advice}")
    return run, found
