"""Which algorithms there are, and for which environments each has a recipe. It imports no MindSpore."""

import csv
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msrl.algorithms import registry
from msrl.algorithms.registry import Entry, recipe_file, spelling
from msrl.config.names import title_of
from msrl.errors import UsageError, suggestion

if TYPE_CHECKING:
    from msrl.agent.agent import Agent

supported_algo_list: list[str]  # these two come from `__getattr__`, so that they follow registrations
supported_env: list[str]


def _entry(algo: str) -> Entry:
    if (entry := registry.find(algo)) is None:
        raise UsageError(f"There is no algorithm {algo!r}. {suggestion(str(algo), registry.entries)}")
    return entry


def algorithm_name(algo: str) -> str:
    """The catalogue's spelling of an algorithm's name."""
    return _entry(algo).name


def environment_name(env_id: str) -> str:
    """The catalogue's spelling of the id of an environment that has a recipe."""
    known = env_supported()
    if found := spelling(env_id, known):
        return found
    # Another version of a task, or another of the spellings of an Atari game, is answered with ours.
    task = re.compile(r"^ale/|(noframeskip|deterministic)?(-v\d+)?$")
    same = [each for each in known if task.sub("", each.lower()) == task.sub("", str(env_id).lower())]
    advice = f"Use {same[-1]}." if same else suggestion(str(env_id), known)
    raise UsageError(f"There is no recipe for {env_id!r}. {advice}")


def recipe_results() -> dict[tuple[str, str], dict[str, Any]]:
    """What the built-in recipes reached, by (algorithm, environment), for those that were run to the end."""
    file = registry.RECIPES / "results.csv"
    if not file.exists():
        return {}
    with file.open(encoding="utf-8", newline="") as text:
        return {
            (algorithm_name(row["algorithm"]), row["env"]): {
                "steps": int(row["steps"]),
                "seeds": [int(seed) for seed in row["seeds"].split()],
                "returns": [float(value) for value in row["returns"].split()],
                **{key: float(row[key]) if row[key] else None for key in ("median", "seconds", "target")},
            }
            for row in csv.DictReader(text)
        }


def env_supported(algo: str | None = None) -> list[str]:
    """The environments for which `algo`, or any algorithm, has a recipe."""
    entries = registry.entries.values() if algo is None else [_entry(algo)]
    return sorted({env_id for entry in entries for env_id in entry.recipes()})


def algo_supported(env_id: str | None = None) -> list[str]:
    """The algorithms that have a recipe for `env_id`, or all algorithms."""
    if env_id is None:
        return list(registry.entries)
    env_id = environment_name(env_id)
    return [name for name in registry.entries if recipe_file(name, env_id)]


def is_supported(env_id: str | None = None, algo: str | None = None) -> bool:
    """Whether the pair has a recipe. With one argument, whether the catalogue lists it."""
    if env_id is None and algo is None:
        raise UsageError("is_supported needs env_id, algo or both.")
    if algo is not None and algo not in supported_algo:
        return False
    return env_id is None or spelling(env_id, env_supported(algo)) is not None


def agent_class(algo: str) -> type["Agent"]:
    """The Agent of an algorithm in the catalogue, or of a Trainer named file.py:Class or module:Class."""
    if ":" in algo:
        from msrl.blocks.envs import ids, sources

        where = algo.rpartition(":")[0]
        if where.endswith(".py") and not Path(where).expanduser().is_file():
            raise UsageError(f"The algorithm {algo!r} is in the file {where}, which does not exist.")
        return agent_for(Entry(ids.canonical_id(algo), _checked(sources.resolve(algo))))
    return agent_for(_entry(algo))


@functools.cache
def agent_for(entry: Entry) -> type["Agent"]:
    from msrl.agent.agent import Agent

    members = {"algorithm": entry.name, "__doc__": entry.summary, "__module__": "msrl.agent.built_in"}
    own = {} if isinstance(entry.trainer, str) else {"trainer_class": entry.trainer}
    return type(f"{title_of(entry.name)}Agent", (Agent,), members | own)


def _checked(trainer: Any) -> type:
    from msrl.algorithms.base import Algorithm

    if not (isinstance(trainer, type) and issubclass(trainer, Algorithm)):
        raise UsageError(f"An algorithm must be a subclass of {Algorithm.__module__}.Algorithm: {trainer!r}.")
    return trainer


def register_algorithm(
    name: str, trainer: type, recipes: str | os.PathLike[str] | None = None
) -> type["Agent"]:
    """Add an algorithm for this process, and return its Agent. `recipes` is a folder of `<env id>.yaml`.

    Registering a name again replaces it. A2C, C51, DDPG, DQN, PG, PPO, PPOOffPolicy, SAC, SQL and TD3 cannot
    be replaced. The other built-in algorithms give way to a user's own.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise UsageError(f"An algorithm's name is a word of letters, digits, _ and -, unlike {name!r}.")
    if spelling(name, registry.RESERVED):
        raise UsageError(f"{name} is built in. Give yours another name.")
    folder = None if recipes is None else Path(recipes).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"recipes should be a folder of <environment id>.yaml files, unlike {folder}.")
    entry = Entry(name, _checked(trainer), recipe_folder=folder)
    if earlier := registry.find(name):
        del registry.entries[earlier.name]
    registry.entries[name] = entry
    return agent_for(entry)


class _AgentClasses(Mapping[str, type["Agent"]]):
    """The Agent of each algorithm, by its name in any case. Only taking one out imports MindSpore."""

    def __getitem__(self, algo: str) -> type["Agent"]:
        if algo not in self:
            raise KeyError(algo)
        return agent_class(algo)

    def __contains__(self, algo: object) -> bool:
        return registry.find(algo) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(registry.entries)

    def __len__(self) -> int:
        return len(registry.entries)

    def __repr__(self) -> str:
        return f"<Agent classes for {', '.join(self)}>"


supported_algo = _AgentClasses()


def __getattr__(name: str) -> list[str]:
    if name == "supported_algo_list":
        return algo_supported()
    if name == "supported_env":
        return env_supported()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
