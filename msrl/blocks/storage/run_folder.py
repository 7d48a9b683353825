"""A run's folder: what the run is, its settings, its checkpoints and its metrics. It imports no MindSpore."""

import importlib.metadata
import json
import os
import platform
import uuid
import zlib
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msrl
from msrl.blocks.migrations import renamed
from msrl.blocks.storage.checkpoint_folder import CheckpointFolder, Owner
from msrl.blocks.storage.disk import (
    FORMAT,
    CheckpointError,
    DamagedError,
    partial_path,
    read_versioned,
    remove_if_empty,
    replace_content,
    sync,
    warn,
    write_synced,
    writing,
)
from msrl.blocks.storage.folder import Folder
from msrl.blocks.storage.metrics import CSV_FILE, EVENTS_FOLDER, delete_events
from msrl.config.yaml_file import Layer, read_yaml, to_yaml
from msrl.errors import UsageError

_INFO, _CONFIG = "run.json", "config.yaml"
_DRAFT = partial_path(Path(_INFO)).name  # while it exists, the run's other files are litter of ours
_HOLDER = ".held-by"  # in a folder that a link leads to: the path of the run that writes there
_IDENTITY = ("algorithm", "environment", "seed")


class RunLockedError(UsageError):
    """Something else is writing to the run's folder."""


class RunFolder(Folder):
    """Made by `create` (locked, for training) or `open` (not locked, for reading). `close` frees the lock.

    `info` is run.json: format, id, algorithm, environment, seed, versions, created, extras, and a copy of the
    settings, by which config.yaml is checked.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.info: dict[str, Any] = {}

    @property
    def id(self) -> str:
        """Tells this run from any other. One from before ids is known by the moment that it was made."""
        if not self.info and self.is_at(self.path):
            self._read_info()
        return str(self.info.get("id") or f"{zlib.crc32(str(self.info.get('created')).encode()):08x}")

    @property
    def owner(self) -> Owner:
        return Owner(self.id, predates_ids="id" not in self.info)

    @property
    def config_path(self) -> Path:
        return self.path / _CONFIG

    @property
    def metrics_path(self) -> Path:
        return self.path / CSV_FILE

    @property
    def tensorboard_path(self) -> Path:
        return self.path / EVENTS_FOLDER

    @property
    def checkpoints(self) -> CheckpointFolder:
        return self._checkpoints_in("checkpoints")

    @property
    def best(self) -> CheckpointFolder:
        return self._checkpoints_in("best")

    def _checkpoints_in(self, name: str) -> CheckpointFolder:
        return CheckpointFolder(self.path / name, self.owner, self.anchor / name)

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / _INFO).exists()

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """An existing run, which may be training or read-only. Call `lock` before writing to it."""
        run = cls(path)
        run._read_info()
        return run

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        algorithm: str,
        environment: str | None,
        seed: int,
        settings: Mapping[str, Any],
        extras: Mapping[str, Any] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        may_change: Collection[str] = (),
        replace_untrained: bool = False,
    ) -> "RunFolder":
        """Start a run in a new or empty folder, and lock it.

        With `resume`, a run that is there is opened instead. It must have the same algorithm, environment,
        seed and settings, except for the keys in `may_change`. With `overwrite`, a run that is there is
        deleted; with `replace_untrained`, only one that never finished an episode. Files that the run did
        not write are never touched.
        """
        if resume and overwrite:
            raise UsageError("Choose between resuming a run and overwriting it.")
        run, config = cls(path), to_yaml(settings)
        identity = dict(zip(_IDENTITY, (algorithm, environment, int(seed)), strict=True))
        given = json.loads(json.dumps(dict(settings)))
        with writing(run.path):
            run._check_not_foreign(overwrite)
            run.path.mkdir(parents=True, exist_ok=True)
        run.lock()
        try:
            if cls.is_at(run.anchor):
                run._read_info()
            overwrite = overwrite or (replace_untrained and not resume and run.is_untrained())
            if not run.info or overwrite:
                info = {"format": FORMAT, "id": uuid.uuid4().hex[:16], **identity, **_provenance()}
                run._start(info | {"extras": dict(extras or {}), "settings": given}, config)
            elif not resume:
                raise UsageError(
                    f"{run.path} already holds a run. Resume it (--resume, resume=True), replace it "
                    "(--overwrite, overwrite=True), or choose another folder."
                )
            run._read_info()
            run._claim_links()
            stored = run.settings()
            was_cut = str(run.path / _INFO) in stored.origins.values()
            was_edited = stored != run.info.get("settings", stored)
            if run._check_same(identity, stored, given, may_change) or was_cut or was_edited:
                if "settings" in run.info:
                    run.info["settings"] = given
                    replace_content(run.anchor / _INFO, _json(run.info))
                replace_content(run.anchor / _CONFIG, config)
        except BaseException:
            run.close()
            raise
        return run

    def settings(self) -> Layer:
        """config.yaml, as a layer for `Settings.resolve`. The copy in run.json stands in for a cut one."""
        copy = self.info.get("settings")
        if copy is None:
            return read_yaml(self.config_path)
        stored = Layer() if self._config_is_cut() else read_yaml(self.config_path)
        if edited := [key for key in copy if key in stored and stored[key] != copy[key]]:
            listed = "; ".join(f"{key} was {copy[key]!r} and is {stored[key]!r}" for key in edited)
            warn(f"{self.config_path} was changed after the run began: {listed}. Using the new values.")
        if missing := [key for key in copy if key not in stored]:
            fault = f"lacks {', '.join(missing)}" if stored else "is missing or cut short"
            warn(f"{self.config_path} {fault}. Using the copy in run.json for what it lacks.")
            stored.update({key: copy[key] for key in missing})
            stored.origins.update(dict.fromkeys(missing, str(self.path / _INFO)))
        return stored

    def _config_is_cut(self) -> bool:
        whole = to_yaml(self.info["settings"]).encode()
        found = self.config_path.read_bytes() if self.config_path.exists() else b""
        found = found.rstrip(b"\0")  # after a power cut, a file may have its length but not its data
        return len(found) < len(whole.rstrip()) and whole.startswith(found)

    def lock(self) -> None:
        """Become the only writer."""
        if not self.try_lock():
            raise RunLockedError(
                f"{self.path} is in use by another training. Wait for its end, or choose another folder."
            )

    def note(self, **extras: Any) -> None:
        """Add to run.json's `extras`. It needs the lock."""
        self.info["extras"].update(extras)
        replace_content(self.anchor / _INFO, _json(self.info))

    def _claim_links(self) -> None:
        """A copy of the run has its id and its links, and would prune the checkpoints that they lead to."""
        here = self.path.resolve()
        for link in (here / name for name in ("checkpoints", "best")):
            if link.is_symlink() and link.is_dir():
                claim = link / _HOLDER
                holder = Path(os.fsdecode(claim.read_bytes())) if claim.exists() else here
                if holder != here and (holder / link.name).resolve() == link.resolve():
                    raise UsageError(
                        f"{link} leads to the checkpoints of {holder}. For a copy that trains, use cp -rL."
                    )
                with writing(claim):
                    claim.unlink(missing_ok=True)
                    claim.write_bytes(os.fsencode(here))

    def _check_not_foreign(self, overwrite: bool) -> None:
        # Listed first: another process may be creating the run right now.
        names = sorted(p.name for p in self.path.glob("*") if not p.name.startswith("."))
        if (self.path / _DRAFT).exists():
            return
        if self.is_at(self.path):
            RunFolder.open(self.path)  # another program's run.json, or a newer format, is not ours to replace
            return
        if in_the_way := [name for name in names if name in (_CONFIG, CSV_FILE) or not overwrite]:
            raise UsageError(
                f"{self.path} is not a run's folder and is not empty (it holds {', '.join(in_the_way[:3])}). "
                "Choose a new or empty folder."
            )

    def is_untrained(self) -> bool:
        """Whether nothing in the folder comes from an episode."""
        if self.best.names() or (self.metrics_path.exists() and _has_rows(self.metrics_path)):
            return False
        unused = [each for each in self.checkpoints.readable() if not each.episode]
        return len(unused) == len(self.checkpoints.names())

    def _start(self, info: dict[str, Any], config: str) -> None:
        """run.json gets its name last, so a crash leaves a folder that the next `create` takes over."""
        folder = self.anchor
        with writing(folder):
            write_synced(folder / _DRAFT, _json(info))
            self.delete()
            write_synced(folder / _CONFIG, config)
            sync(folder)
            (folder / _DRAFT).replace(folder / _INFO)
            sync(folder)

    def delete(self) -> None:
        """Remove what the run wrote, and nothing else. It needs the lock."""
        folder = self.anchor
        with writing(folder):
            (folder / _INFO).unlink(missing_ok=True)
            sync(folder)
            for name in (_CONFIG, CSV_FILE):
                (folder / name).unlink(missing_ok=True)
            if not self.info:
                return
            positions = [each.extras.get("metrics") for each in self.checkpoints.readable()]
            delete_events(folder, self.id, filter(None, positions))
            workers = [f"workers/{rank.name}" for rank in folder.glob("workers/[0-9]*")]
            for name in ("checkpoints", "best", *workers):
                self._checkpoints_in(name).clear()
            remove_if_empty(folder / "workers")

    def _read_info(self) -> None:
        file = self.path / _INFO
        if not os.path.isdir(self.path) or (os.access(self.path, os.X_OK) and not file.exists()):
            cause = "is not a run's folder: it has no run.json" if self.path.exists() else "does not exist"
            advice = " A policy's file opens with msrl.load_policy." * (self.path.suffix == ".zip")
            raise CheckpointError(f"{self.path} {cause}.{advice}")
        info = read_versioned(file)
        if missing := [key for key in (*_IDENTITY, "extras") if key not in info]:
            raise DamagedError(f"{file} is damaged: it lacks {', '.join(missing)}.")
        names = info["algorithm"], info["environment"] or ""
        if not (all(isinstance(name, str) for name in names) and isinstance(info["extras"], dict)):
            raise DamagedError(f"{file} is damaged: its algorithm, environment or extras cannot be read.")
        self.info = renamed(info, "environment") | {"extras": renamed(info["extras"], "eval_env")}

    def _check_same(
        self, identity: dict[str, Any], stored: Layer, given: Mapping[str, Any], may_change: Collection[str]
    ) -> bool:
        """Returns whether config.yaml needs rewriting. A setting that the run predates is no difference."""
        changed = [key for key in given if key in stored and stored[key] != given[key]]
        clashes = [(key, self.info[key], value) for key, value in identity.items() if self.info[key] != value]
        clashes = clashes or [(key, stored[key], given[key]) for key in changed if key not in may_change]
        if clashes:
            listed = "; ".join(f"{key} is {old!r} there and {new!r} here" for key, old, new in clashes[:5])
            raise UsageError(
                f"{self.path} holds another run: {listed}. Use its values, or choose another folder."
                + " To go on past total_steps, give --steps, or step=." * (clashes[0][0] == "total_steps")
            )
        return bool(changed)


def _json(info: dict[str, Any]) -> str:
    return json.dumps(info, indent=2, ensure_ascii=False) + "\n"


def _has_rows(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(file.readline() and file.read(1))


def _provenance() -> dict[str, Any]:
    versions = {"msrl": msrl.__version__, "python": platform.python_version()}
    for package in ("mindspore", "numpy", "gymnasium"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        versions[package] = found.version if found else "unknown"
    return {"versions": versions, "created": datetime.now(timezone.utc).isoformat(timespec="seconds")}
