"""A folder that one process at a time holds and writes to."""

import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from msrl.blocks.storage.disk import WriteError, lock_folder, writing

_F = TypeVar("_F", bound="Folder")


class Folder:
    """People move folders that are in use, and start something else under the old name.

    So the holder writes through `anchor`, which leads to the folder itself and not to whatever has its name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._lock: Any = None
        self._held: os.stat_result | None = None
        self._descriptor: int | None = None

    @property
    def path(self) -> Path:
        """Where the folder is, for readers and messages. It follows a folder that is moved while held."""
        if self._descriptor is not None and not self._is_at(self._path):
            moved = self._link().resolve()
            self._path = moved if self._is_at(moved) else self._path
        return self._path

    @property
    def anchor(self) -> Path:
        if self._held is not None and not self._is_at(self.path):
            raise WriteError(f"{self._path} was deleted or moved while it was in use. Nothing more is saved.")
        return self._path if self._descriptor is None else self._link()

    def _link(self) -> Path:
        return Path(f"/proc/self/fd/{self._descriptor}")

    def _is_at(self, path: Path) -> bool:
        try:
            return self._held is not None and os.path.samestat(path.stat(), self._held)
        except OSError:
            return False

    @property
    def locked(self) -> bool:
        return self._lock is not None

    def try_lock(self) -> bool:
        """Become the only writer, unless another is."""
        if not self.locked:
            try:
                with writing(self._path):
                    if sys.platform == "linux":  # elsewhere no path leads to an open folder
                        self._descriptor = os.open(self._path, os.O_RDONLY)
                    self._held = os.stat(self._path if self._descriptor is None else self._descriptor)
                self._lock = lock_folder(self.anchor)
            finally:
                if not self.locked:
                    self.close()
        return self.locked

    def close(self) -> None:
        self._path = self.path
        if self.locked:
            self._lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._lock = self._held = self._descriptor = None

    def __enter__(self: _F) -> _F:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
