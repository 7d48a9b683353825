"""A run's checkpoints in one folder, where people keep other things too.

Each is written under a hidden name, synced and renamed, so one with a number is complete. Only those that
this run saved here count, and only the files that their manifests list are ever deleted.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msrl.blocks.storage.checkpoints import MANIFEST, Checkpoint, Parts, write_checkpoint
from msrl.blocks.storage.disk import DamagedError, partial_path, remove_if_empty, sync, warn, writing

if TYPE_CHECKING:
    from msrl.blocks.storage.network_writer import Network

_NUMBER = "[0-9]{6,}"
_RETIRED = f"{_NUMBER}-(damaged|undone)"
_DOOMED = partial_path(Path(MANIFEST)).name  # the manifest of a checkpoint that is being deleted


class Owner(NamedTuple):
    """A run's id. One that `predates_ids` also has checkpoints that do not name it."""

    id: str | None = None
    predates_ids: bool = True

    def saved(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.run_id == self.id or (checkpoint.run_id is None and self.predates_ids)


class CheckpointFolder:
    """Numbered in the order of saving. Writing needs the run's lock, and goes through `anchor`."""

    def __init__(self, path: Path, owner: Owner | None = None, anchor: Path | None = None) -> None:
        self.path, self._owner, self._anchor = path, owner or Owner(), anchor or path

    def _listed(self, pattern: str) -> list[str]:
        names = (p.name for p in self._anchor.glob("*") if re.fullmatch(pattern, p.name) and p.is_dir())
        return sorted(names, key=_number)

    def _is_ours(self, name: str) -> bool:
        folder = self._anchor / name
        try:
            found = Checkpoint(folder)
        except DamagedError:
            return (folder / "state.bin").exists() and not (folder / _DOOMED).exists()
        return self._owner.saved(found) and found.saved_as in (None, f"{self.path.name}/{_number(name):06d}")

    def names(self) -> list[str]:
        """Oldest first."""
        return [name for name in self._listed(_NUMBER) if self._is_ours(name)]

    def readable(self) -> list[Checkpoint]:
        """Those whose manifest is intact. Their other files are not checked."""
        found = []
        for name in self.names():
            try:
                found.append(Checkpoint(self._anchor / name))
            except DamagedError:
                continue
        return found

    def newest(self, skip_parts: Collection[str] = ()) -> Checkpoint | None:
        """The newest intact checkpoint, or None if nothing was saved. It warns of those that it passes over.

        `skip_parts=["buffer"]` spares a reader the check of a file that it will not load.
        """
        damage, names = [], self.names()
        for name in reversed(self._listed(_NUMBER)):
            if name not in names:
                if (self.path / name / "state.bin").exists() and not self._is_ours(name):
                    warn(f"Passing over {self.path / name}: this run did not save it there.")
                continue
            try:
                found = Checkpoint(self.path / name)
                found.verify(skip_parts)
            except DamagedError as error:
                if name not in self.names():  # a writer pruned it meanwhile
                    return self.newest(skip_parts)
                damage.append(str(error))
                continue
            for problem in damage:
                warn(f"{problem} Using {found.path} (episode {found.episode}) instead.")
            return found
        if damage:
            raise DamagedError(f"{' '.join(damage)} No intact checkpoint is left in {self.path}.")
        return None

    def save(
        self, episode: int, networks: Mapping[str, "Network"], parts: Parts, extras: Mapping[str, Any]
    ) -> Checkpoint:
        """Add a checkpoint. `extras` is any JSON. A failure leaves the others as they were, and no litter."""
        last = max(map(_number, [*self.names(), *self._listed(_RETIRED)]), default=0)
        places = (self._anchor / f"{number:06d}" for number in itertools.count(last + 1))
        final = next(place for place in places if not os.path.lexists(place))
        whose = {"run_id": self._owner.id, "saved_as": f"{self.path.name}/{final.name}"}
        with writing(final):
            self._clear_litter()
            try:
                write_checkpoint(
                    partial_path(final), networks, parts, episode=episode, extras=extras, **whose
                )
                partial_path(final).rename(final)
            finally:
                self._clear_litter()
            sync(self._anchor)
            sync(self._anchor.parent)
        return Checkpoint(final.resolve())

    def remove(self, names: Iterable[str]) -> None:
        """Each loses its manifest first, so that a crash leaves no half of a checkpoint under its number."""
        readable = []
        for name in (name for name in names if not (self._anchor / name).is_symlink()):
            try:
                readable.append(Checkpoint(self._anchor / name).path)
            except DamagedError:  # nothing says which of its files are ours
                if re.fullmatch(_NUMBER, name):
                    self.retire(name, "damaged")
        with writing(self._anchor):
            for folder in readable:
                (folder / MANIFEST).rename(folder / _DOOMED)
            self._clear_litter()

    def clear(self) -> None:
        """Delete them all, retired ones too. Another run may share what a link leads to, so that stays."""
        if not self._anchor.is_symlink():
            self.remove(filter(self._is_ours, self._listed(f"{_NUMBER}|{_RETIRED}")))
            remove_if_empty(self._anchor)

    def retire(self, name: str, reason: str) -> Path:
        """Take a checkpoint out of use and keep it, as `<name>-<reason>`."""
        with writing(self._anchor):
            (self._anchor / name).rename(self._anchor / f"{name}-{reason}")
            sync(self._anchor)
        return self.path / f"{name}-{reason}"

    def _clear_litter(self) -> None:
        """What a save or a removal has left, also in a process that was killed."""
        for folder in self._anchor.glob(partial_path(Path("[0-9]" * 6 + "*")).name):
            shutil.rmtree(folder, ignore_errors=True)
        for name in self._listed(f"{_NUMBER}|{_RETIRED}"):
            folder = self._anchor / name
            if (folder / _DOOMED).exists() and not folder.is_symlink():
                _delete_listed_files(folder)


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _delete_listed_files(folder: Path) -> None:
    """The folder is searched for them: a manifest from elsewhere might list a path that leads out of it."""
    listed = {folder / name for name in json.loads((folder / _DOOMED).read_bytes())["files"]}
    for parent, _, names in os.walk(folder, topdown=False):
        for file in listed.intersection(Path(parent, name) for name in names):
            file.unlink()
        if any(file.parent == Path(parent) for file in listed):
            remove_if_empty(Path(parent))
    (folder / _DOOMED).unlink()
    remove_if_empty(folder)
