"""Loading a network from a `.ckpt` file, strictly or in part."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor

from msrl.blocks.normalizers import ObservationNormalizer
from msrl.blocks.state import named_state, numpy_dtype, write
from msrl.blocks.storage.checkpoints import MANIFEST
from msrl.blocks.storage.ckpt_note import read_note
from msrl.blocks.storage.disk import CheckpointError, DamagedError
from msrl.blocks.storage.meaning import Meaning, layers_among, meaning_of
from msrl.blocks.storage.network_writer import Network, parameters_of
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError, suggestion


@dataclass(frozen=True)
class LoadReport:
    """What `load_model` did. It prints as one line."""

    path: Path
    loaded: tuple[str, ...]  # the network's keys that took the file's values
    kept: tuple[str, ...]  # the network's keys that kept their own
    unused: tuple[str, ...]  # the file's keys that were left out

    def __str__(self) -> str:
        line = f"Loaded {len(self.loaded)} tensors from {self.path}."
        if self.kept:
            line += f" Left as they were: {', '.join(self.kept)}."
        if self.unused:
            line += f" Not taken from the file: {', '.join(self.unused)}."
        return line


@dataclass(frozen=True)
class PendingLoad:
    """A file that is read and checked. Applying it cannot fail, so several load all or not at all."""

    report: LoadReport
    writes: list[tuple[Parameter, np.ndarray]]

    def apply(self) -> LoadReport:
        for parameter, value in self.writes:
            write(parameter, value)
        return self.report


def run_holding(path: Path) -> RunFolder | None:
    """The run of which `path` is a network's file, as in RUN/best/000003/policy_net/policy_net_9.ckpt."""
    above = path.absolute().parents
    is_inside = len(above) > 3 and (above[1] / MANIFEST).exists() and RunFolder.is_at(above[3])
    return RunFolder.open(above[3]) if is_inside else None


def _stored_meaning(path: Path) -> Meaning | None:
    """An older file has no note of it, but its run may still be around it."""
    if note := read_note(path):
        return Meaning(note["settings"], note["spaces"], note["squashes"])
    if (run := run_holding(path)) is None:
        return None
    return Meaning.of(run.info.get("settings") or run.settings(), run.info["extras"].get("spaces"))


def _bypassed_normalizers(network: Network, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The state in which each optional normaliser that the file lacks leaves observations as they are."""
    cells = [] if isinstance(network, Parameter) else [cell for _, cell in network.cells_and_names()]
    keys = {id(parameter): key for key, parameter in parameters_of(network).items()}
    state: dict[str, np.ndarray] = {}
    for cell in (each for each in cells if isinstance(each, ObservationNormalizer) and each.is_optional):
        own = {keys[id(parameter)]: parameter.asnumpy() for parameter in named_state(cell).values()}
        if values.keys().isdisjoint(own):
            state |= own | {keys[id(cell.is_bypassed)]: np.ones((), np.float32)}
    return state


def _require_same_meaning(network: Network, path: Path, keys: Iterable[str], is_bypassed: bool) -> None:
    here = meaning_of(network)
    there = here and _stored_meaning(path)
    if here and is_bypassed:
        here = replace(here, settings=here.settings | {"normalize_observations": False})
    if here and there and (fault := there.difference(here, layers_among(network, set(keys)))):
        raise CheckpointError(
            f"The weights of {path} would be another policy here: {fault}. Nothing was loaded. Use the "
            "settings and spaces that they were trained with, or leave out the layers concerned (omit_keys)."
        )


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise DamagedError(f"{path} is damaged: it is empty.")
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    if path.suffix != ".ckpt":
        raise CheckpointError(f"{path} is not a .ckpt file.")
    try:
        stored = ms.load_checkpoint(str(path), crc_check=True)
    except (ValueError, RuntimeError) as error:
        raise DamagedError(f"{path} is damaged: it is cut short, corrupted, or no checkpoint.") from error
    return {key: value.asnumpy() for key, value in stored.items() if isinstance(value, Tensor)}


def _own_keys(stored: Iterable[str], parameters: dict[str, Parameter]) -> dict[str, str]:
    """The network's key for each stored key that `mindspore.save_checkpoint(network)` named otherwise.

    That function stores `Parameter.name`, which starts with the path from the network's last parent.
    """
    keys = set(stored)
    if keys >= parameters.keys():
        return {}
    by_name = {parameter.name: key for key, parameter in parameters.items()}
    if len(by_name) == len(parameters) and keys >= by_name.keys():
        return by_name
    first = next(iter(parameters))
    for prefix in sorted(key.removesuffix(first) for key in keys if key.endswith("." + first)):
        if all(prefix + key in keys for key in parameters):
            return {prefix + key: key for key in parameters}
    return {}


def _under(key: str, prefix: str) -> bool:
    """`fc1` covers `fc1.weight`, and not `fc10.weight`."""
    prefix = prefix.rstrip(".")
    return not prefix or key == prefix or key.startswith(prefix + ".")


def _rename(keys: list[str], replace_prefix: Mapping[str, str], path: Path) -> dict[str, str]:
    for old in replace_prefix:
        if not any(_under(key, old) for key in keys):
            raise CheckpointError(
                f"replace_prefix: no key of {path} starts with {old!r}. {suggestion(old, keys)}"
            )
    renamed = {}
    for key in keys:
        prefix = max((old for old in replace_prefix if _under(key, old)), key=len, default=None)
        if prefix is None:
            renamed[key] = key
        else:
            rest = key.removeprefix(prefix.rstrip(".")).lstrip(".")
            renamed[key] = ".".join(filter(None, [replace_prefix[prefix].rstrip("."), rest]))
    return renamed


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (f" and {len(keys) - 6} more" if len(keys) > 6 else "")


def prepare_load(
    network: Network,
    path: Path,
    omit_keys: Iterable[str] = (),
    replace_prefix: Mapping[str, str] | None = None,
) -> PendingLoad:
    """Read `path` and check it against `network`, which is not changed yet."""
    parameters = {
        key: value for key, value in parameters_of(network).items() if value.size
    }  # none is stored empty
    stored, omit_keys = _read(path), list(omit_keys)
    renamed = _rename(list(stored), replace_prefix or {}, path)
    own = _own_keys(renamed.values(), parameters)
    targets = {key: own.get(name, name) for key, name in renamed.items()}

    known = [*parameters, *stored, *targets.values()]
    for prefix in omit_keys:
        if not any(_under(key, prefix) for key in known):
            raise CheckpointError(
                f"omit_keys: neither the network nor {path} has {prefix!r}. {suggestion(prefix, known)}"
            )

    def omitted(key: str) -> bool:
        return any(_under(key, prefix) for prefix in omit_keys)

    values: dict[str, np.ndarray] = {}
    unused, surplus, problems = [], [], []
    for key, target in targets.items():
        is_note = target not in parameters and "." not in key and not stored[key].ndim  # from append_dict
        if is_note or omitted(target) or (omitted(key) and key not in parameters):
            unused.append(key)
        elif target not in parameters:
            surplus.append(key)
        elif target in values:
            problems.append(f"replace_prefix sends two keys to {target}")
        else:
            values[target] = stored[key]
    bypassed = _bypassed_normalizers(network, values) if values else {}
    bypassed = {key: value for key, value in bypassed.items() if not omitted(key)}
    values |= bypassed
    for key, parameter in parameters.items():
        if values and key not in values and getattr(parameter, "zero_if_absent", False) and not omitted(key):
            values[key] = np.zeros(parameter.shape, numpy_dtype(parameter))
    if missing := [key for key in parameters if key not in values and not omitted(key)]:
        problems.append(f"missing keys: {_listed(missing)}" + ("" if surplus else " (or it is cut short)"))
    if surplus:
        problems.append(f"keys that the network lacks: {_listed(surplus)}")
    for key, value in values.items():
        shape, dtype = parameters[key].shape, numpy_dtype(parameters[key])
        if value.shape != shape:
            problems.append(f"{key} has shape {value.shape} in the file and {shape} in the network")
        elif not np.can_cast(value.dtype, dtype, "same_kind"):
            problems.append(f"{key} is {value.dtype} in the file and {dtype} in the network")
    if problems:
        raise CheckpointError(
            f"{path} does not fit the network: {'; '.join(problems[:6])}. Nothing was loaded."
        )
    if parameters and not values:
        raise CheckpointError(f"omit_keys leaves nothing to load from {path}.")
    _require_same_meaning(network, path, values, bool(bypassed))
    kept = tuple(key for key in parameters if key not in values)
    report = LoadReport(path, tuple(values), kept, tuple(unused))
    return PendingLoad(report, [(parameters[key], value) for key, value in values.items()])


def load_model(
    network: Network,
    path: str | os.PathLike[str],
    *,
    omit_keys: str | Iterable[str] = (),
    replace_prefix: Mapping[str, str] | None = None,
) -> LoadReport:
    """Load a `.ckpt` file into a network, compiled or not. Every key and shape must match, or nothing loads.

    The policy of an algorithm must also have the settings and spaces that give the weights their meaning.
    For a warm start, `replace_prefix={"old": "new"}` renames the file's keys, and then `omit_keys` leaves out
    keys of the network or the file. Both match whole parts of a path: `head` covers `head.weight`.
    """
    omitted = [omit_keys] if isinstance(omit_keys, str) else list(omit_keys or ())
    renames = {} if replace_prefix is None else replace_prefix
    if not isinstance(renames, Mapping) or not all(
        isinstance(text, str) for text in [*omitted, *renames, *renames.values()]
    ):
        raise UsageError('omit_keys is a list of keys, and replace_prefix a dict such as {"old": "new"}.')
    return prepare_load(network, Path(path).expanduser(), omitted, renames).apply()
