"""Consent to the code that a stored run names. People download runs, so opening one must run none unasked.

A name needs no consent if it is built in, a registered id, or one that this user has given before. Those are
listed in a file of the user's, since nothing in a run's folder could vouch for it.
"""

import contextlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import gymnasium
import platformdirs

from msrl import algorithms
from msrl.algorithms.registry import BUILT_IN
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError, flag

_INSTALLED = {"site-packages", "dist-packages"}
_given_here: set[str] = set()  # in this process, in case the user's file cannot be written


class UntrustedError(UsageError):
    """What is stored names code that the user has not asked for."""


def require_for_run(run: RunFolder, trust: bool, **given: Any) -> None:
    """Before anything that `run` names is imported. What is `given`, and not None, replaces its own."""
    stored = run.info["extras"] | {key: run.info[key] for key in ("algorithm", "environment")}
    names = [
        stored.get(key) for key in ("algorithm", "environment", "eval_env", "model") if given.get(key) is None
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whoever takes the settings warns of them
        names += names_in(run.settings())
    _require(
        run.path, names, trust, "the run would import and call it, with the env_kwargs of its config.yaml"
    )


def require_for_file(file: Path, algorithm: str, settings: Any, trust: bool) -> None:
    """Likewise for a saved policy, which names code only if its algorithm is a user's."""
    _require(file, [algorithm, *names_in(settings)], trust, "the file would import and call it")


def _require(path: Path, names: list[Any], trust: bool, consequence: str) -> None:
    if flag("trust", trust):
        remember(names)
    elif unknown := untrusted(names):
        raise UntrustedError(
            f"{path} names code that you have not given on this machine: {', '.join(map(repr, unknown))}. "
            f"Opening {consequence}. If you trust those, open it once with trust=True, or --trust."
        )


def names_in(settings: Any) -> Iterator[str]:
    """The texts that name a module of this machine. An environment may pass one on, as to `gym.make`."""
    if isinstance(settings, Mapping | list | tuple):
        for value in settings.values() if isinstance(settings, Mapping) else settings:
            yield from names_in(value)
    elif isinstance(settings, str) and ":" in settings:
        file = _file_of(settings)
        if (file and os.path.isfile(file)) or _specs(settings.partition(":")[0]):
            yield settings


def untrusted(names: Iterable[Any]) -> list[str]:
    listed = _listed()
    return [name for name in _of_code(names) if _entry_now(name) not in listed and not _is_built_in(name)]


def remember(names: Iterable[Any]) -> None:
    """The user has given these, or has consented to them."""
    # The bare name stands for wherever it is installed later.
    entries = [entry for name in _of_code(names) for entry in (_entry(name), _entry_now(name))]
    _given_here.update(entries)
    if new := sorted(set(entries) - _listed_in_file()):
        with contextlib.suppress(OSError):  # as in a home that is read-only: a later process asks
            _list_file().parent.mkdir(parents=True, exist_ok=True)
            with _list_file().open("a", encoding="utf-8") as file:
                file.write("".join(f"{entry}\n" for entry in new))


def _list_file() -> Path:
    return platformdirs.user_data_path("msrl") / "trusted.txt"


def _listed_in_file() -> set[str]:
    try:
        return set(_list_file().read_text(encoding="utf-8", errors="replace").splitlines())
    except OSError:
        return set()


def _listed() -> set[str]:
    return _listed_in_file() | _given_here


def _of_code(names: Iterable[Any]) -> list[str]:
    """Any other name is looked up in a registry, and imports nothing."""
    return list(dict.fromkeys(name for name in names if isinstance(name, str) and ":" in name))


def _entry(name: str, *place: str) -> str:
    return json.dumps([name, *place])


def _entry_now(name: str) -> str:
    """The line of the list that stands for `name` now.

    `my_env:Maze` is whichever my_env.py Python finds, and a download may bring one. So unless it is
    installed, a module must be where it was when it was given. The same text elsewhere may import other code.
    """
    if file := _file_of(name):
        return _entry(f"{os.path.realpath(file)}:{name.rpartition(':')[2]}")
    files = [Path(str(spec.origin)) for spec in _specs(name.partition(":")[0]) if spec.has_location]
    if all(_INSTALLED.intersection(file.parts) for file in files):
        return _entry(name)
    return _entry(name, os.path.realpath(files[-1]))


def _file_of(name: str) -> str | None:
    where = name.rpartition(":")[0]
    return os.path.expanduser(where) if where.endswith(".py") else None


def _specs(module: str) -> list[ModuleSpec]:
    """Where a module and the packages above it would come from, as far as they are found. None is run."""
    parts, specs = module.split("."), list[ModuleSpec]()
    with contextlib.suppress(ImportError, ValueError):
        for depth, part in enumerate(parts):
            if loaded := sys.modules.get(".".join(parts[: depth + 1])):
                spec = loaded.__spec__
            elif specs:
                spec = PathFinder.find_spec(part, list(specs[-1].submodule_search_locations or ()))
            else:
                spec = importlib.util.find_spec(part) or PathFinder.find_spec(part, [os.getcwd()])
            if spec is None:
                break
            specs.append(spec)
    return specs


def _is_built_in(name: str) -> bool:
    """One of our algorithms or environments, what a registered id stands for, or such an id itself."""
    module, _, attribute = name.rpartition(":")
    if attribute in gymnasium.registry and module in sys.modules:
        return not hasattr(sys.modules[module], attribute)
    if any(spec.entry_point == name for spec in gymnasium.registry.values()):
        return True
    if not module.startswith("msrl."):
        return False
    from msrl.blocks.envs.tasks import classic_control
    from msrl.blocks.envs.tasks.spread import Spread

    ours = [*map(algorithms.trainer_class, BUILT_IN), Spread]
    ours += [make for make in classic_control.BY_ID.values() if isinstance(make, type)]
    return name in {f"{each.__module__}:{each.__name__}" for each in ours}
