"""A checkpoint: a folder that holds one moment of a run.

Its manifest has the size and CRC of every file. MindSpore is imported only to write or load one.
"""

import json
import zlib
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from msrl.blocks.storage.array_file import checksum, read_array, write_arrays
from msrl.blocks.storage.disk import FORMAT, CheckpointError, DamagedError, check_format, sync, write_synced

if TYPE_CHECKING:
    from mindspore import Parameter

    from msrl.blocks.storage.network_writer import Network

#: Parameters by key, for each state file of a checkpoint: {"state": {...}, "buffer": {...}}.
Parts = Mapping[str, Mapping[str, "Parameter"]]
MANIFEST = "manifest.json"


def _crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_checkpoint(folder: Path, networks: Mapping[str, "Network"], parts: Parts, **fields: Any) -> None:
    """Make `folder`, and sync it. The `fields` go into the manifest as JSON, and include `episode`."""
    from msrl.blocks.storage.network_writer import write_network
    from msrl.engine.private.guards import for_reading

    manifest = {"format": FORMAT, "files": {}, "parts": {}, **json.loads(json.dumps(fields))}
    folder.mkdir(parents=True)
    for name, network in networks.items():
        relative = f"{name}/{name}_{fields['episode']}.ckpt"
        (folder / name).mkdir()
        write_network(network, folder / relative)
        sync(folder / name)
        manifest["files"][relative] = checksum(folder / relative)
    for part, parameters in parts.items():
        arrays = {key: for_reading(each).asnumpy() for key, each in parameters.items()}
        manifest["parts"][part], manifest["files"][f"{part}.bin"] = write_arrays(
            folder / f"{part}.bin", arrays
        )
    write_synced(folder / MANIFEST, json.dumps({**manifest, "crc32": _crc(manifest)}) + "\n")
    sync(folder)


class Checkpoint:
    """`path` works as a Trainer's `ckpt_path`; `episode` and `extras` are what it was saved with.

    `run_id` and `saved_as`, such as "best/000003", say whose it is. Older checkpoints have None for both.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        file = path / MANIFEST
        try:
            self._manifest = json.loads(file.read_bytes())
            intact = self._manifest.pop("crc32") == _crc(self._manifest)
        except FileNotFoundError:
            raise DamagedError(f"{file} is missing.") from None
        except OSError as error:
            raise CheckpointError(f"{file} cannot be read ({error.strerror}).") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise DamagedError(f"{file} is damaged: it is cut short or corrupted.")
        check_format(self._manifest["format"], file)
        self.episode: int = self._manifest["episode"]
        self.extras: dict[str, Any] = self._manifest["extras"]
        self.run_id: str | None = self._manifest.get("run_id")
        self.saved_as: str | None = self._manifest.get("saved_as")
        self.parts: tuple[str, ...] = tuple(self._manifest["parts"])
        self._verified: set[str] = set()

    def network_file(self, name: str | None = None) -> Path:
        """The `.ckpt` file of one network, as `load_model` takes it. By default the first, the policy."""
        names = [file.split("/")[0] for file in self._manifest["files"] if "/" in file]
        name = name or next(iter(names), None)
        relative = f"{name}/{name}_{self.episode}.ckpt"
        if relative not in self._manifest["files"]:
            raise CheckpointError(f"{self.path} has no network {name!r}. It has: {', '.join(names)}.")
        return self.path / relative

    def verify(self, skip_parts: Collection[str] = ()) -> None:
        """Raise DamagedError, with the file's name, unless every file is as it was written."""
        skipped = {f"{part}.bin" for part in skip_parts}
        for name, expected in self._manifest["files"].items():
            if name in skipped or name in self._verified:
                continue
            file = self.path / name
            try:
                size = file.stat().st_size
                if size != expected["bytes"]:
                    raise DamagedError(
                        f"{file} is damaged: it has {size:,} bytes, not {expected['bytes']:,}."
                    )
                if checksum(file) != expected:
                    raise DamagedError(f"{file} is damaged: its checksum is wrong.")
            except FileNotFoundError:
                raise DamagedError(f"{file} is missing.") from None
            except OSError as error:
                raise CheckpointError(f"{file} cannot be read ({error.strerror}).") from None
            self._verified.add(name)

    def load(self, parts: Parts, optional: tuple[str, ...] = ()) -> None:
        """Write the state into `parts`. Files, keys and shapes are checked before the first write.

        The keys that start with one of `optional` are all passed over, unless they all fit. A Parameter that
        is `zero_if_absent` is newer than some checkpoints, and gets zeros from those.
        """
        import mindspore as ms

        from msrl.blocks.state import in_place, numpy_dtype, write

        skipped: tuple[str, ...] = ()
        stored = {key for index in self._manifest["parts"].values() for key in index}
        absent = {
            key: p
            for parameters in parts.values()
            for key, p in parameters.items()
            if key not in stored and getattr(p, "zero_if_absent", False)
        }
        for part, parameters in parts.items():
            layout = {key: (numpy_dtype(p), p.shape) for key, p in parameters.items() if key not in absent}
            try:
                self._check_fit(part, layout, ())
            except CheckpointError:
                self._check_fit(part, layout, skipped := optional)
        self.verify(skip_parts=set(self.parts) - set(parts))
        shares_memory = ms.get_context("device_target") == "CPU"
        with ExitStack() as stack:  # once open, the files outlive a writer that prunes this checkpoint
            files = {part: stack.enter_context((self.path / f"{part}.bin").open("rb")) for part in parts}
            for part, parameters in parts.items():
                for key, entry in self._manifest["parts"][part].items():
                    if key.startswith(skipped):
                        read_array(files[part], entry, np.zeros(entry["shape"], entry["dtype"]))
                    elif shares_memory:
                        read_array(files[part], entry, in_place(parameters[key]))
                    else:
                        array = np.zeros(entry["shape"], entry["dtype"])
                        read_array(files[part], entry, array)
                        write(parameters[key], array)
        for parameter in absent.values():
            write(parameter, np.zeros(parameter.shape))

    def arrays(self, part: str) -> dict[str, np.ndarray]:
        """One part's state by key, whatever trainer it would fit."""
        self.verify(skip_parts=set(self.parts) - {part})
        index = self._manifest["parts"][part]
        arrays = {key: np.zeros(entry["shape"], entry["dtype"]) for key, entry in index.items()}
        with (self.path / f"{part}.bin").open("rb") as file:
            for key, entry in index.items():
                read_array(file, entry, arrays[key])
        return arrays

    def _check_fit(
        self, part: str, layout: dict[str, tuple[np.dtype, tuple[int, ...]]], skipped: tuple[str, ...]
    ) -> None:
        if part not in self.parts:
            raise CheckpointError(f"{self.path} was saved without its {part}.")
        index = {k: entry for k, entry in self._manifest["parts"][part].items() if not k.startswith(skipped)}
        problems = [f"it lacks {key}" for key in layout if key not in index and not key.startswith(skipped)]
        for key, entry in index.items():
            dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
            if key not in layout:
                problems.append(f"the trainer lacks {key}")
            elif (dtype, shape) != layout[key]:
                problems.append(f"{key} is {dtype} {shape} there and {layout[key][0]} {layout[key][1]} here")
        if problems:
            more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise CheckpointError(
                f"{self.path / part}.bin does not fit this trainer: {'; '.join(problems[:4])}{more}. "
                "Use the settings, model and environment that it was saved with."
            )
