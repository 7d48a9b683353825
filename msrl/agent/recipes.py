"""Finding the recipe, a file of tuned settings, for an algorithm and an environment."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msrl import algorithms

BUILT_IN = Path(algorithms.__file__).with_name("recipes")
#: Where each algorithm keeps its recipes. `register_algorithm` adds to it.
folders: dict[str, Path | None] = {
    name: BUILT_IN / name.lower() for name in (*algorithms.NAMES, *algorithms.OFFLINE)
}


def spelling(name: Any, known: Iterable[str]) -> str | None:
    """The one of `known` that is `name`, in any case."""
    return next((each for each in known if each.lower() == str(name).lower()), None)


def recipes_of(algorithm: str) -> dict[str, Path]:
    folder = folders.get(algorithm)
    if folder is None:
        return {}
    files = sorted(file for file in folder.rglob("*.yaml") if not file.name.startswith("."))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def title_of(name: str) -> str:
    """An algorithm's or an environment's name without its file or module."""
    return name.rpartition(":")[2]


def recipe_file(algorithm: str, env_id: str | None) -> Path | None:
    recipes = recipes_of(algorithm)
    found = spelling(env_id, recipes)
    return recipes[found] if found else None
