"""Opening a Minari dataset's files as data alone: nothing in them is run, and nothing is written.

Left to itself, Minari makes the stored `env_spec` where a space is missing, which calls whatever that names.
It hands stored bytes to any of Pillow's readers, of which one runs Ghostscript. And it makes its store.
"""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from msrl.blocks.envs.errors import EnvError
from msrl.errors import UsageError

_FORMATS = ("hdf5", "arrow", "parquet")
# In the metadata.json of a dataset from a table. The second has the columns' names by their role.
INFERRED, COLUMNS = "spaces_are_inferred", "table_columns"
_SAFE_PYARROW = "14.0.1"  # earlier releases unpickle a file's extension types


def _folder(name: str) -> Path:
    """The one that has metadata.json."""
    given, store = (
        Path(name),
        os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets")),
    )
    is_path = os.path.exists(name) or given.is_absolute()
    place = (given.parent if os.path.isfile(name) else given) if is_path else Path(store, name)
    for folder in (place / "data", place):
        if os.path.isfile(folder / "metadata.json"):
            return folder.absolute()
    if given.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise UsageError(
            f"{name} is a table. Make a dataset of it first, with msrl.read_table or `msrl dataset`."
        )
    if is_path:
        raise UsageError(f"There is no Minari dataset in {name}: it has no data/metadata.json.")
    raise UsageError(
        f"There is no dataset {name!r}, as a folder or in Minari's store ({place}). "
        "`minari list local` shows those that are there, and `minari download ID` fetches one."
    )


class DatasetFiles:
    """Making one reads only metadata.json. A space that is missing there is taken from `expected`."""

    def __init__(self, name: str, expected: tuple[Any, Any]) -> None:
        from minari.dataset._storages import get_minari_storage
        from minari.serialization import deserialize_space

        self.folder = _folder(name)
        metadata = json.loads((self.folder / "metadata.json").read_bytes())
        self.steps, self._episodes = int(metadata["total_steps"]), int(metadata["total_episodes"])
        self.observation_space, self.action_space = (
            deserialize_space(metadata[key]) if key in metadata else space
            for key, space in zip(("observation_space", "action_space"), expected, strict=True)
        )
        self.are_inferred, self.columns = bool(metadata.get(INFERRED)), metadata.get(COLUMNS, {})
        self._has_files = metadata.get("jpeg_encoding")  # None before Minari 0.6
        self._format = metadata["data_format"]
        if self._format not in _FORMATS:
            raise EnvError(f"Its data_format is {self._format!r:.80}, and not one of {', '.join(_FORMATS)}.")
        if self.observation_space is None or self.action_space is None:
            raise EnvError("It does not declare its spaces. Give an environment that has them.")
        self._stored_spaces = list(map(self._as_stored, (self.observation_space, self.action_space)))
        self._storage = get_minari_storage(self._format)(self.folder, *self._stored_spaces)

    def episode_lengths(self) -> list[int]:
        """Call it before `episodes`: it also refuses files that are more than data."""
        if self._format == "hdf5":
            import h5py

            with h5py.File(self.folder / "main_data.hdf5", "r") as file:
                _refuse_other_files(file)
        else:
            _refuse_old_pyarrow()
        return [
            int(each["total_steps"]) for each in self._storage.get_episode_metadata(range(self._episodes))
        ]

    def episodes(self, numbers: list[int]) -> Iterator[dict[str, Any]]:
        is_hdf5 = self._format == "hdf5"
        for episode in self._storage.get_episodes(numbers) if is_hdf5 else map(self._arrow_episode, numbers):
            yield episode | {
                "observations": self._decoded(episode["observations"], self.observation_space),
                "actions": self._decoded(episode["actions"], self.action_space),
            }

    def _arrow_episode(self, number: int) -> dict[str, Any]:
        """Minari 0.5 would take each batch of a long episode's file for an episode."""
        import pyarrow.dataset
        from minari.dataset._storages.arrow_storage import _decode_info, _decode_space

        ignored = ["_", ".", "metadata.json"]
        files = pyarrow.dataset.dataset(
            self.folder / str(number), format=self._format, ignore_prefixes=ignored
        )
        (rows,) = files.to_table(use_threads=False).combine_chunks().to_batches()
        return {key: np.asarray(rows[key])[:-1] for key in ("rewards", "terminations", "truncations")} | {
            "observations": _decode_space(self._stored_spaces[0], rows["observations"]),
            "actions": _decode_space(self._stored_spaces[1], rows["actions"][:-1]),
            "infos": _decode_info(rows["infos"]) if "infos" in rows.column_names else {},
        }

    def _is_file(self, space: Any) -> bool:
        """Whether each member of this space is stored as an image file, and not as an array."""
        from minari.dataset.minari_storage import is_image_space

        fits_jpeg = is_image_space(space) and space.shape[2:] in ((), (3,))
        return bool(is_image_space(space) if self._has_files is None else self._has_files and fits_jpeg)

    def _as_stored(self, space: Any) -> Space:
        """One that Minari takes for no image. For a bare Space, it returns what is stored."""
        from minari.dataset.minari_storage import is_image_space

        if isinstance(space, Dict):
            return Dict([(key, self._as_stored(child)) for key, child in space.items()])
        if isinstance(space, Tuple):
            return Tuple(map(self._as_stored, space))
        if self._is_file(space):
            return Space()
        return Box(0, 255, space.shape, np.int16) if is_image_space(space) else space

    def _decoded(self, stored: Any, space: Space) -> Any:
        from PIL import Image

        if isinstance(space, Dict):
            return {key: self._decoded(part, space[key]) for key, part in stored.items()}
        if isinstance(space, Tuple):
            return tuple(map(self._decoded, stored, space))
        if not self._is_file(space):
            return stored
        return np.array([Image.open(io.BytesIO(file), formats=("JPEG", "PNG")) for file in stored], np.uint8)


def _refuse_other_files(group: Any) -> None:
    """HDF5 can take a part of its content from any other file of the machine."""
    import h5py

    for key in group:
        link = group.get(key, getlink=True)
        member = group[key] if isinstance(link, h5py.HardLink) else None
        is_elsewhere = isinstance(member, h5py.Dataset) and (member.is_virtual or member.external)
        if is_elsewhere or isinstance(link, h5py.ExternalLink):
            raise EnvError(
                f"{group.name.rstrip('/')}/{key} lies in another file. Copy its content into main_data.hdf5."
            )
        if isinstance(member, h5py.Group):
            _refuse_other_files(member)


def _refuse_old_pyarrow() -> None:
    import pyarrow
    from packaging.version import Version

    if Version(pyarrow.__version__) < Version(_SAFE_PYARROW):
        raise EnvError(f"This pyarrow may run code from a file. Install {_SAFE_PYARROW} or a later one.")
