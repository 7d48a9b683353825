"""Several networks in one folder, as `<name>/<name>_<episode>.ckpt`."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msrl.blocks.storage.disk import CheckpointError, DamagedError, partial_path, sync, warn, writing
from msrl.blocks.storage.network_file import prepare_load
from msrl.blocks.storage.network_writer import Network, write_network


class NothingSavedError(CheckpointError):
    """The place holds no checkpoint of any of the networks."""


class Loaded(NamedTuple):
    episode: int  # 0 if the files have no number
    files: dict[str, Path]


Stamp = tuple[Path, int, int]  # tells a file from one that has taken its name


def _stamp(file: Path) -> Stamp:
    found = file.stat()
    return file, found.st_size, found.st_mtime_ns


def _number(file: Path) -> int | None:
    match = re.search(r"(?:^|[_-])([0-9]+)$", file.stem)
    return int(match[1]) if match else None


def _checkpoints(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    try:
        return sorted(f for f in folder.iterdir() if f.suffix == ".ckpt" and f.name[0] != "." and f.is_file())
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read ({error.strerror}).") from None


class NetworkFolder:
    """The files of `networks` under `path`. For loading, `path` may also be one file."""

    def __init__(self, path: Path, networks: Mapping[str, Network]) -> None:
        self.path = path
        self.networks = networks

    def _numbered(self, name: str, folder: Path) -> dict[int, Path]:
        matches = ((re.fullmatch(re.escape(name) + r"_([0-9]+)", f.stem), f) for f in _checkpoints(folder))
        return {int(match[1]): file for match, file in matches if match}

    def _saved(self) -> dict[str, dict[int, Path]]:
        return {name: self._numbered(name, self.path / name) for name in self.networks}

    def save(self, episode: int) -> list[Path]:
        """Every file is on the disk before the first gets its name."""
        files = [self.path / name / f"{name}_{episode}.ckpt" for name in self.networks]
        with writing(self.path):
            try:
                for network, file in zip(self.networks.values(), files, strict=True):
                    file.parent.mkdir(parents=True, exist_ok=True)
                    write_network(network, partial_path(file))
                for file in files:
                    partial_path(file).replace(file)
            finally:
                for file in files:  # also those that a killed process left
                    for leftover in file.parent.glob(partial_path(Path("*_[0-9]*")).name):
                        leftover.unlink()
            for folder in [*(file.parent for file in files), self.path]:
                sync(folder)
        return files

    def prune(self, keep: int) -> None:
        with writing(self.path):
            for files in self._saved().values():
                for episode in sorted(files)[:-keep]:
                    files[episode].unlink()

    def stamps(self, until: int) -> set[Stamp]:
        """Of the files of the episodes up to `until`."""
        return {_stamp(file) for files in self._saved().values() for n, file in files.items() if n <= until}

    def set_aside(self, own: Collection[Stamp]) -> None:
        """Move all other numbered files to `earlier-<n>/`, where they load as they did."""
        numbered = [(n, file) for files in self._saved().values() for n, file in files.items()]
        if not (others := [(n, file) for n, file in numbered if _stamp(file) not in own]):
            return
        aside = next(p for n in itertools.count(1) if not (p := self.path / f"earlier-{n}").exists())
        with writing(aside):
            for _, file in sorted(others):
                (aside / file.parent.name).mkdir(parents=True, exist_ok=True)
                file.rename(aside / file.parent.name / file.name)
        warn(f"{self.path} held checkpoints that this run does not go on from. They are now in {aside}.")

    def load(self, needs_first: bool = False) -> Loaded:
        """Load the newest episode that every network has intact. On an error no network is changed.

        A file with no others of its episode loads alone. With `needs_first`, it must be the first network's.
        """
        damage: list[DamagedError] = []
        first = next(iter(self.networks))
        for files in self._choices():
            if needs_first and first not in files:
                raise CheckpointError(
                    f"{self.path} holds {', '.join(files)} alone, so {first} would be scored untrained. "
                    "Give the folder that holds every network."
                )
            try:
                pending = [prepare_load(self.networks[name], file) for name, file in files.items()]
            except DamagedError as error:
                damage.append(error)
                continue
            episode = max(_number(file) or 0 for file in files.values())
            for problem in damage:
                warn(f"{problem} Loading episode {episode} instead.")
            if others := [name for name in self.networks if name not in files]:
                warn(f"{self.path} holds {', '.join(files)} alone. Not loaded: {', '.join(others)}.")
            for load in pending:
                load.apply()
            return Loaded(episode, files)
        raise DamagedError(" ".join(map(str, damage)) + " No intact checkpoint is left.")

    def _choices(self) -> Iterator[dict[str, Path]]:
        """A file for each network, best choice first."""
        if self.path.is_file():
            yield self._single_file()
            return
        found = {name: self._candidates(name) for name in self.networks}
        self._require_all([name for name, files in found.items() if not files])
        by_episode = {name: {_number(file): file for file in files} for name, files in found.items()}
        shared = set.intersection(*({n for n in files if n is not None} for files in by_episode.values()))
        newest = {name: files[-1] for name, files in found.items()}
        if not shared:
            if len({_number(file) for file in newest.values()} - {None}) > 1:
                listed = ", ".join(file.name for file in newest.values())
                warn(
                    f"The networks in {self.path} have no episode in common. "
                    f"Loading the newest of each: {listed}."
                )
            yield newest
            return
        if ahead := [str(file) for file in newest.values() if _number(file) != max(shared)]:
            warn(f"Passing over {', '.join(ahead)}: not every network got past episode {max(shared)}.")
        for episode in sorted(shared, reverse=True):
            yield {name: files[episode] for name, files in by_episode.items()}

    def _require_all(self, missing: list[str]) -> None:
        if not missing:
            return
        expected = ", ".join(str(self.path / name / f"{name}_<episode>.ckpt") for name in missing)
        if len(missing) < len(self.networks):
            raise CheckpointError(
                f"{self.path} has no checkpoint of {', '.join(missing)}. Expected {expected}."
            )
        if (self.path / "run.json").exists():
            raise CheckpointError(
                f"{self.path} is a run's folder. Open it with msrl.load, or give one of the folders in "
                f"{self.path / 'checkpoints'}."
            )
        if self.path.exists():
            raise NothingSavedError(f"{self.path} holds no checkpoint. Expected {expected}.")
        error = CheckpointError if self.path.suffix == ".ckpt" else NothingSavedError
        raise error(f"{self.path} does not exist.")

    def _candidates(self, name: str) -> list[Path]:
        """Oldest first. Files under other names count only where none is called `<name>_<episode>.ckpt`."""
        if numbered := self._numbered(name, self.path / name) or self._numbered(name, self.path):
            return [numbered[episode] for episode in sorted(numbered)]
        files = [file for file in _checkpoints(self.path / name) if self._owner(file) in (name, None)]
        files += [file for file in _checkpoints(self.path) if self._owner(file) == name]
        # actor_target_5.ckpt is not the actor's, even for a trainer without that network.
        files = [file for file in files if not re.fullmatch(re.escape(name) + r"_.+_[0-9]+", file.stem)]
        return sorted(files, key=lambda f: (_number(f) is not None, _number(f) or 0, f.stat().st_mtime_ns))

    def _owner(self, file: Path) -> str | None:
        """The longest network name that the file's name starts with."""
        names = [name for name in self.networks if re.match(re.escape(name) + r"($|[\W_])", file.stem)]
        return max(names, key=len, default=None)

    def _single_file(self) -> dict[str, Path]:
        names = list(self.networks)
        if len(names) == 1:
            return {names[0]: self.path}
        owner = self._owner(self.path) or self.path.absolute().parent.name
        if owner not in names:
            raise CheckpointError(
                f"It is not clear which network {self.path} is for: {' or '.join(names)}. "
                "Name it <network>_<episode>.ckpt, or give the folder that holds all of them."
            )
        folder, episode = self.path.absolute().parent.parent, _number(self.path)
        files = {name: folder / name / f"{name}_{episode}.ckpt" for name in names}
        if files[owner] == self.path.absolute() and all(file.is_file() for file in files.values()):
            return files
        return {owner: self.path}
