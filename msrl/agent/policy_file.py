"""A policy as one file: a zip of policy.json and policy.ckpt, with no pickle and no code.

The file may be a stranger's. Only those two members are read, and nothing is unpacked by a name of its own.
"""

import contextlib
import io
import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msrl
from msrl.agent.acting.predictor import Predictor
from msrl.blocks.envs.spaces_only import SpacesOnly
from msrl.blocks.migrations import StoredRun
from msrl.blocks.storage.disk import CheckpointError, DamagedError, check_format, replace_content, writing
from msrl.blocks.storage.network_writer import find_non_finite, write_network
from msrl.errors import UsageError, first_line

FORMAT = 1
_DESCRIPTION, _WEIGHTS = "policy.json", "policy.ckpt"
_LIMITS = {_DESCRIPTION: 16 << 20, _WEIGHTS: 1 << 30}  # in bytes, unpacked
#: The settings that say where and how the run took place. They may name files, code or secrets.
LEFT_OUT = (
    "dataset",
    "env_kwargs",
    "env_backend",
    "env_workers",
    "exclusive",
    "eval_opponent",
    "info_keys",
    "tracker",
)


@dataclass(frozen=True)
class Lineage:
    """What it takes, beside the settings and the spaces, to build a policy again."""

    algorithm: str
    models: list[str]  # the roles that had a model of the user's
    built_for: StoredRun


@dataclass(frozen=True)
class Description:
    lineage: Lineage
    environment: str  # its title
    steps: int
    settings: dict[str, Any]
    spaces: SpacesOnly


def save(trained: Predictor, lineage: Lineage, file: Path) -> Path:
    if file.suffix.lower() != ".zip":
        raise UsageError(f"A policy is saved as a .zip file, unlike {file}. For ONNX or MindIR, call export.")
    if file.exists() and not _is_ours(file):
        raise UsageError(f"{file} exists and is no policy's file, so it stays. Choose another name.")
    if bad := find_non_finite({"policy": trained.policy}):
        raise UsageError(f"{bad} is NaN or infinite, so this policy is not saved. Try agent.best.")
    description = {
        "format": FORMAT,
        "msrl": msrl.__version__,
        "algorithm": Path(lineage.algorithm).name,  # of a user's file.py:Class, not the folder
        "environment": trained._environment.title,
        "steps": trained.steps,
        "settings": {key: x for key, x in trained.settings.model_dump().items() if key not in LEFT_OUT},
        "spaces": trained._policy_envs.spaces().record(),
        "extras": {"models": lineage.models, **lineage.built_for.for_a_fork()},
    }
    with writing(file), tempfile.TemporaryDirectory() as scratch:
        write_network(trained.policy, weights := Path(scratch, _WEIGHTS))
        if weights.stat().st_size > _LIMITS[_WEIGHTS]:
            raise UsageError(
                f"This policy has over {_LIMITS[_WEIGHTS] >> 20:,} MiB, the limit of such a file."
            )
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_DESCRIPTION, json.dumps(description, indent=2) + "\n")
            archive.write(weights, _WEIGHTS)
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_content(file, content.getvalue())
    return file


def _is_ours(file: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return set(archive.namelist()) == _LIMITS.keys()
    return file.is_file() and not file.stat().st_size  # as `tempfile` makes one


@contextlib.contextmanager
def opened(file: Path) -> Iterator[tuple[Description, Path]]:
    """Its description, and its weights as a `.ckpt` file that lasts as long as the `with` block."""
    try:
        with zipfile.ZipFile(file) as archive:
            _check_members(archive, file)
            description = _described(json.loads(_unpacked(archive, _DESCRIPTION)), file)
            weights = _unpacked(archive, _WEIGHTS)
    except (FileNotFoundError, PermissionError) as error:
        raise CheckpointError(f"{file} cannot be read ({error.strerror}).") from None
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise DamagedError(f"{file} is damaged, or no policy's file: {first_line(error)}") from error
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, _WEIGHTS)).write_bytes(weights)
        try:
            yield description, path
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(path), str(file))) from error


def _check_members(archive: zipfile.ZipFile, file: Path) -> None:
    if "policy.pth" in archive.namelist():
        raise CheckpointError(f"{file} is from Stable-Baselines3, whose files msrl does not read.")
    for name, limit in _LIMITS.items():
        if name not in archive.namelist():
            raise DamagedError(f"{file} is damaged, or no policy's file: it lacks {name}.")
        member = archive.getinfo(name)
        if member.file_size > limit:
            raise CheckpointError(
                f"{file} would unpack {name} to {member.file_size >> 20:,} MiB. "
                f"The limit is {limit >> 20:,} MiB."
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others know no limit
            raise CheckpointError(
                f"{file} has been packed anew, and not with deflate. Use it as it was saved."
            )


def _unpacked(archive: zipfile.ZipFile, name: str) -> bytes:
    """Given a size, Python unpacks no more than that, whatever the member really holds."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size + 1)


def _described(record: Any, file: Path) -> Description:
    try:
        check_format(record["format"], file, FORMAT)
        spaces, extras = SpacesOnly.of_record(record["spaces"]), record["extras"]
        pair = spaces.observation_space, spaces.action_space
        run = StoredRun(pair, bool(extras.get("predates_checks")), tuple(extras.get("own_settings", ())))
        return Description(
            Lineage(str(record["algorithm"]), list(map(str, extras["models"])), run),
            str(record["environment"]),
            int(record["steps"]),
            {key: value for key, value in record["settings"].items() if key not in LEFT_OUT},
            spaces,
        )
    except (LookupError, TypeError, AttributeError, AssertionError, ArithmeticError, MemoryError) as error:
        raise DamagedError(f"{file} is damaged: its {_DESCRIPTION} cannot be read ({error!r}).") from error
