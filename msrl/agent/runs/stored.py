"""Finding a stored policy: in a run's folder, in its `best/`, or in one of its checkpoints."""

import filecmp
import os
from pathlib import Path
from typing import Any

from msrl.blocks import migrations
from msrl.blocks.storage.checkpoints import MANIFEST, Checkpoint
from msrl.blocks.storage.disk import CheckpointError, DamagedError, warn
from msrl.blocks.storage.run_folder import RunFolder
from msrl.config.yaml_file import Layer
from msrl.errors import UsageError

_TASK = ("env_kwargs", "action_masks", "raw_returns", "fire_on_reset", "eval_episodes")


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"{what} must be a path, not {path!r}.")
    return Path(path).expanduser().absolute()


def open_run(path: Path, run_id: str) -> RunFolder:
    """The run that has been at `path`, if it still is."""
    run = RunFolder.open(path)
    if run.id != run_id:
        raise CheckpointError(
            f"{path} holds another run now: this one was moved or replaced. If it was moved, open it there."
        )
    return run


def environment_title(run: RunFolder) -> str:
    return str(run.info["extras"].get("environment_title", run.info["environment"]))


def stored_settings(run: RunFolder, trainer_class: Any) -> Layer:
    """A run's settings. One that is newer than the run gets the value that changes nothing."""
    stored, newer = run.settings(), predated_settings(run, trainer_class)
    _refuse_edits(run, stored, newer)
    if "settings" not in run.info:
        _check_whole(run, {*stored, *newer}, trainer_class)
    stored.update({key: value for key, value in newer.items() if key not in stored})
    return stored


def _refuse_edits(run: RunFolder, stored: Layer, newer: dict[str, Any]) -> None:
    """config.yaml may be edited, but not to change what the weights mean, the task or how it is scored."""
    from msrl.blocks.storage.meaning import ALL_SETTINGS

    began = newer | run.info["settings"] if "settings" in run.info else {}
    for key in (*ALL_SETTINGS, *_TASK):
        if key in began and key in stored and stored[key] != began[key]:
            raise UsageError(
                f"{run.config_path} was changed after the run began: {key} was {began[key]!r} and is "
                f"{stored[key]!r}, which makes it another {'task' if key in _TASK else 'policy'}. Put it "
                f"back{', and change it in a fork (agent.fork, --from)' * (key in _TASK)}."
            )


def predated_settings(run: RunFolder, trainer_class: Any) -> dict[str, Any]:
    """The settings that did not exist when the run began, with the values that it behaves by."""
    return migrations.predated_settings(trainer_class.Settings.model_fields, run.info.get("settings", {}))


def refuse_newer_settings(run: RunFolder, trainer_class: Any, layers: list[Any]) -> None:
    """A run's folder compares only the settings that it has, and these too would make it another run."""
    given, stored = trainer_class.Settings.resolve(*layers), trainer_class.Settings.resolve(layers[0])
    for key, value in predated_settings(run, trainer_class).items():
        if key not in ("exclusive", "tracker") and getattr(given, key) != getattr(stored, key):
            raise UsageError(
                f"{run.path} holds another run: {key} is {value!r} there and {getattr(given, key)!r} here. "
                "Use its values, or choose another folder."
            )


def _check_whole(run: RunFolder, known: set[str], trainer_class: Any) -> None:
    """Where run.json has no copy to check the settings by, config.yaml must at least have them all."""
    kinds = trainer_class.Settings.__mro__
    built_in = next(kind for kind in kinds if kind.__module__.startswith("msrl.")).model_fields
    missing = [key for key in trainer_class.Settings.model_fields if key not in known]
    if not built_in.keys().isdisjoint(missing):
        raise DamagedError(
            f"{run.config_path} is cut short: it lacks {', '.join(missing[:5])}{', ...' * (len(missing) > 5)}"
            ". Put it back from a backup, or add the values that the run began with."
        )
    if not run.config_path.read_bytes().endswith(b"\n"):
        raise DamagedError(
            f"{run.config_path} ends within a line. If its last value is whole, end that line."
        )
    if missing:  # a user's algorithm may have gained settings since
        warn(f"{run.config_path} lacks {', '.join(missing)}. Going on with the defaults.")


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
    if (path / MANIFEST).exists() and not RunFolder.is_at(path):
        run, chosen = RunFolder.open(path.parent.parent), Checkpoint(path)
        if not run.owner.saved(chosen):
            raise CheckpointError(
                f"{path} is from another run than {run.path}. Give its .ckpt file to load_weights."
            )
        chosen.verify(skip_parts=["buffer"])
        found: Checkpoint | None = chosen
    else:
        if path.name in ("best", "checkpoints") and not RunFolder.is_at(path):
            path, best = path.parent, path.name == "best"
        run = RunFolder.open(path)
        found = run.best.newest() if best else None
        if found is None:
            found = run.checkpoints.newest(skip_parts=["buffer"])
            if best and found and found.extras.get("best"):
                raise CheckpointError(f"{run.best.path} is gone. The newest policy is in {found.path}.")
    if found is None or not found.episode:
        advice = f"Its best policy is in {run.best.path}." if run.best.names() else "Train it first."
        raise CheckpointError(f"{run.path} has no trained checkpoint yet. {advice}")
    return run, found
