"""From what a user names as the environment to a function that makes it. MindSpore is not imported here."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from msrl.blocks import extras
from msrl.blocks.envs import ids
from msrl.blocks.envs.host.copying.copies import ONLY_ONE, duplicate
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.host.layers import is_instance
from msrl.blocks.envs.host.wrappers import atari
from msrl.errors import MsrlError, UsageError, first_line, suggestion

Factory = Callable[[], Any]


def resolve(env: Any) -> Any:
    """What a name stands for: an EnvSpec, a class, a factory or an instance. Other things pass through."""
    if not isinstance(env, str):
        return env
    where, _, name = ids.canonical_id(env).rpartition(":")
    if not where:
        return _portable_spec(name)
    if not hasattr(_module(where), name):
        try:
            return _portable_spec(ids.registered_id(name))
        except UsageError as error:
            if not name.isidentifier():
                raise UsageError(f"Importing {where} did not register {name}. {error}") from None
    return attribute(f"{where}:{name}")


def _module(where: str) -> ModuleType:
    return _import_file(Path(where)) if where.endswith(".py") else _import_module(where)


def attribute(text: str) -> Any:
    """What file.py:name or module:name stands for."""
    where, _, name = text.rpartition(":")
    if hasattr(module := _module(where), name):
        return getattr(module, name)
    defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise UsageError(f"{where} has no {name!r}. {suggestion(name, defined) if defined else ''}".strip())


def _portable_spec(env_id: str) -> EnvSpec:
    """An id's entry in the registry, in a form that a worker can use without that registry."""
    spec = gymnasium.registry[env_id]
    if isinstance(spec.entry_point, str):
        module = spec.entry_point.partition(":")[0]
        if module == "__main__" or module in cloudpickle.list_registry_pickle_by_value():
            creator: Any = load_env_creator(spec.entry_point)
            return dataclasses.replace(spec, entry_point=creator)
    return spec


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither the name of a module nor a path that ends in .py.")
    _search_last(os.getcwd())  # An installed command, unlike `python`, does not search there.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"The module {name!r} is neither installed nor in {os.getcwd()}. "
            "Install it, or name its file: path/to/file.py:Class."
        ) from None


def _import_file(path: Path) -> ModuleType:
    name = f"msrl_env_file_{zlib.crc32(os.fsencode(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        _search_last(str(path.parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # A worker could not import it by this name.
    return sys.modules[name]


def factory_of(source: Any, env_kwargs: dict[str, Any], render_mode: str | None = None) -> Factory:
    """A function that makes a new environment from a resolved `source`, and can be sent to a worker."""
    if isinstance(source, EnvSpec):
        rendering = {"render_mode": render_mode} if render_mode else {}
        return functools.partial(_make_registered, source, {**env_kwargs, **rendering})
    if is_instance(source):
        if env_kwargs:
            raise UsageError("env_kwargs cannot change an environment that is already made. Pass its class.")
        return functools.partial(duplicate, source)
    if not callable(source):
        raise UsageError(
            "The environment must be an id, a Gymnasium environment, a CompiledEnv, or a class or function "
            f"that makes one; got {source!r:.80}."
        )
    signature = inspect.signature(source)
    if render_mode and "render_mode" in signature.parameters:
        env_kwargs = {**env_kwargs, "render_mode": render_mode}
    try:
        signature.bind(**env_kwargs)
    except TypeError as error:
        name = getattr(source, "__name__", "The environment's factory")
        raise UsageError(
            f"{name}{signature} cannot be called with env_kwargs={env_kwargs}: {error}."
        ) from None
    return functools.partial(source, **env_kwargs)


def another(factory: Factory) -> Any:
    """Call a factory that has already made an environment."""
    try:
        return factory()
    except MsrlError:
        raise
    except Exception as error:
        raise second_failed(error) from error


def second_failed(error: Exception) -> UsageError:
    return UsageError(
        "Evaluation and n_envs above 1 need more than one environment, and making another failed "
        f"({type(error).__name__}: {first_line(error)}). {ONLY_ONE}"
    )


def _make_registered(spec: EnvSpec, env_kwargs: dict[str, Any]) -> gymnasium.Env:
    # These two wrappers would cost time at every step, to check what the runner checks or ensures.
    spec = dataclasses.replace(spec, disable_env_checker=True, order_enforce=False)
    try:
        with warnings.catch_warnings():
            # Importing Box2D gives these, and crashes the interpreter where warnings are errors.
            warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
            return atari.make(spec, env_kwargs) if atari.is_game(spec) else gymnasium.make(spec, **env_kwargs)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        for extra, package in [("box2d", ".envs.box2d"), ("mujoco", ".envs.mujoco"), ("atari", "ale_py")]:
            if package in str(spec.entry_point):
                raise extras.missing(extra, spec.id) from error
        raise UsageError(f"{spec.id} needs a package that is not installed: {error}") from error
    except TypeError as error:
        if not any(f"unexpected keyword argument {key!r}" in str(error) for key in env_kwargs):
            raise
        raise UsageError(f"{spec.id} does not take env_kwargs={env_kwargs}: {error.__cause__}.") from error


def seeded(factory: Factory, seeds: Iterable[int], is_first: bool) -> Iterator[Any]:
    """An environment for each seed, which the global generators get before it is made."""
    for seed in seeds:
        seed_globals(seed)
        yield factory() if is_first else another(factory)
        is_first = False
