"""Telling a Zoo file from msrl's own, and finding an environment's section in it."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from gymnasium.envs.registration import EnvSpec

from msrl.config.yaml_file import read_yaml
from msrl.config.zoo.section import Section
from msrl.config.zoo.translation import Translation
from msrl.errors import UsageError


class Environment(Protocol):
    @property
    def title(self) -> str: ...

    def atari_game(self) -> EnvSpec | None: ...


def read_layers(cfg: Any, table: Any, environment: Environment) -> list[Any]:
    """`cfg` as layers for the class of settings `table`. One in the Zoo's format becomes a Section."""
    return [_translated(each, table, environment) for each in (cfg if isinstance(cfg, list) else [cfg])]


def section_in(layers: list[Any]) -> Section | None:
    return next((each for each in reversed(layers) if isinstance(each, Section)), None)


def _is_section(layer: Mapping[str, Any]) -> bool:
    return "n_timesteps" in layer and "policy" in layer


def is_zoo(layer: Any) -> bool:
    """Whether a layer is a whole file in the Zoo's format, or the keys of one section."""
    if not isinstance(layer, Mapping):
        return False
    inner = [value for key, value in layer.items() if isinstance(value, Mapping) and key != "env_kwargs"]
    return _is_section(layer) or any({"n_timesteps", "policy"} & each.keys() for each in inner)


def _translated(layer: Any, table: Any, environment: Environment) -> Any:
    layer = read_yaml(layer) if isinstance(layer, str | os.PathLike) else layer
    if not is_zoo(layer):
        return layer
    origins, game = getattr(layer, "origins", {}), environment.atari_game()
    if _is_section(layer):
        return Translation(layer, origins.get("policy", "cfg"), table, game).section()
    sections = [key for key, value in layer.items() if isinstance(value, Mapping) and key != "env_kwargs"]
    source = origins.get(sections[0], "cfg").rpartition(", line")[0] or "cfg"
    for key in (key for key in layer if key not in sections and layer[key] is not None):
        raise UsageError(
            f"{origins.get(key, source)}: {key} stands outside the sections of this Zoo file. Indent it."
        )
    env_id, is_atari = environment.title, game is not None
    name = next((each for each in (env_id, *["atari"] * is_atari, "default") if each in sections), None)
    stem = env_id.rpartition("-v")[0].lower() or env_id.lower()
    alike = [key for key in sections if stem in (str(key).rpartition("-v")[0].lower(), str(key).lower())]
    near = f" It has {' and '.join(alike)}: rename that to use it." if alike else ""
    if name is None:
        raise UsageError(f"{source} has no section for {env_id}, and none called default.{near}")
    if name == "default":
        warnings.warn(f"{source} has no section for {env_id}, so it gets `default`.{near}", stacklevel=3)
    return Translation(layer[name], f"{origins.get(name, source)} ({name})", table, game).section()
