"""Writes that survive a crash, locks, versioned files, and the errors of storage."""

import errno
import json
import os
import shutil
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msrl.errors import MsrlError, UsageError

#: The version of a run folder and its checkpoints. Raise it when an older release would misread them.
FORMAT = 1
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as from Lustre, or from NFS without its daemon
_SECONDS_FOR_A_DEAD_LOCK = 3  # one attempt clears a dead process's marker away, and a later one succeeds


class WriteError(MsrlError):
    """The disk is full, or the place cannot be written."""


class CheckpointError(UsageError):
    """What is stored is missing, or does not fit what it is loaded into."""


class DamagedError(CheckpointError):
    """A stored file is cut short or corrupted."""


class StorageWarning(UserWarning):
    """Something stored was passed over or moved, and the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, StorageWarning, stacklevel=3)


def check_format(version: int, file: Path, newest: int = FORMAT) -> None:
    if version > newest:
        raise CheckpointError(
            f"{file} has format {version}, from a newer msrl. This one reads up to {newest}: upgrade it."
        )


def read_versioned(file: Path, newest: int = FORMAT) -> dict[str, Any]:
    """A JSON object whose "format" is `newest` at most."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read ({error.strerror}).") from None
    except ValueError as error:
        raise DamagedError(f"{file} is damaged: {error}.") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise CheckpointError(f"{file} was not written by msrl: it has no format number.")
    check_format(content["format"], file, newest)
    return content


def lock_folder(folder: Path) -> Any:
    """The held lock, or None if another holds it. It ends with its process, however that ends."""
    import filelock  # here, so that readers do not wait for it and asyncio to import

    with writing(folder), suppress(filelock.Timeout):
        try:
            lock: Any = filelock.FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False)
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            # A marker file takes its place. Only its own host can tell that its process has died, so each
            # host has its own: a job that is killed on one node must be able to go on on another.
            lock = filelock.SoftFileLock(
                folder / f".lock-{quote(socket.gethostname(), '')}", thread_local=False
            )
            lock.acquire(timeout=_SECONDS_FOR_A_DEAD_LOCK)
            place = folder.resolve()
            warn(f"{place} is on a mount without file locks: nothing keeps out a training on another host.")
        return lock
    return None


def remove_if_empty(folder: Path) -> None:
    """Whatever people keep in a folder of ours keeps that folder too."""
    with suppress(OSError):
        folder.rmdir()


def unshare(file: Path) -> None:
    """Before `file` is changed in place: if it is a link, hard or symbolic, make it a copy."""
    if file.is_symlink() and not file.exists():
        file.unlink()
    elif file.is_symlink() or (file.exists() and file.stat().st_nlink > 1):
        partial_path(file).unlink(missing_ok=True)
        shutil.copyfile(file, partial_path(file))
        partial_path(file).replace(file)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space and go on"
        elif error.errno in (errno.EEXIST, errno.ENOTDIR):
            cause = f"a file stands where a folder is needed ({os.path.realpath(error.filename or path)})"
        else:
            cause = error.strerror or str(error)
        place = os.path.realpath(path)  # a held folder is written through a link
        raise WriteError(f"Cannot write {place}: {cause}. What was saved before is kept.") from error


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    on_windows = sys.platform == "win32"  # it cannot open a folder, and syncs only what is open for writing
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Where `path` is written before it gets its name. Readers pass over names with a leading dot."""
    return path.with_name(f".partial-{path.name}")


def write_synced(path: Path, content: str | bytes) -> None:
    path.unlink(missing_ok=True)  # a link there would lead the content into another file
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    sync(path)


def replace_content(path: Path, content: str | bytes) -> None:
    """After a crash `path` holds the old content or the new one."""
    with writing(path):
        write_synced(partial_path(path), content)
        partial_path(path).replace(path)
        sync(path.parent)
