"""Which algorithms there are. Their Agents, the command line, the doctor and the tests follow from this.

A built-in algorithm NAME is the class NAMETrainer in its module, with recipes in `recipes/<name>/`. Looking
one up imports neither it nor MindSpore.
"""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RECIPES = Path(__file__).with_name("recipes")
ALIASES = {"PPOF": "PPO"}
#: No user's algorithm can have these names. Any other that is built in gives way to one.
RESERVED = ("A2C", "C51", "DDPG", "DQN", "PG", "PPO", "PPOOffPolicy", "SAC", "SQL", "TD3", *ALIASES)


@dataclass(frozen=True)
class Entry:
    name: str
    trainer: str | type  # or the name of its module in this package
    summary: str = ""
    recipe_folder: Path | None = None
    is_offline: bool = False  # it learns from a dataset alone
    several_agents: bool = False  # that act at once

    def trainer_class(self) -> Any:
        if not isinstance(self.trainer, str):
            return self.trainer
        return getattr(importlib.import_module(f"{__package__}.{self.trainer}"), f"{self.name}Trainer")

    def recipes(self) -> dict[str, Path]:
        """Its files of tuned settings, by the environment's id."""
        if (folder := self.recipe_folder) is None:
            return {}
        files = sorted(file for file in folder.rglob("*.yaml") if not file.name.startswith("."))
        return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def _built_in(name: str, module: str, summary: str, **kind: bool) -> Entry:
    return Entry(name, module, summary, RECIPES / name.lower(), **kind)


BUILT_IN = {
    entry.name: entry
    for entry in (
        _built_in("A2C", "a2c", "Advantage actor-critic, for any actions."),
        _built_in("C51", "c51", "Categorical DQN, for discrete actions."),
        _built_in("CrossQ", "crossq", "SAC with BatchNorm and no target, for bounded continuous actions."),
        _built_in("DDPG", "ddpg", "Deep deterministic policy gradient, for bounded continuous actions."),
        _built_in("DQN", "dqn", "Deep Q-learning, for discrete actions."),
        _built_in("PG", "pg", "Policy gradient on Monte Carlo returns, for discrete or continuous actions."),
        _built_in("PPO", "ppo", "Proximal policy optimisation, for any actions."),
        _built_in("PPOOffPolicy", "ppo_off_policy", "PPO's clipped loss on replayed transitions."),
        _built_in("PQN", "pqn", "Q-learning on rollouts, with no replay or target, for discrete actions."),
        _built_in("Rainbow", "rainbow", "C51 with noisy layers and all its options, for discrete actions."),
        _built_in("SAC", "sac", "Soft actor-critic, for discrete or bounded continuous actions."),
        _built_in("SQL", "sql", "Soft Q-learning, for discrete actions."),
        _built_in("TD3", "td3", "Twin delayed DDPG, for bounded continuous actions."),
        _built_in("TD7", "td7", "TD3 with learnt embeddings, for bounded continuous actions."),
        _built_in("TQC", "tqc", "SAC with truncated quantile critics, for bounded continuous actions."),
        _built_in("IPPO", "ippo", "Independent PPO, for several agents.", several_agents=True),
        _built_in("MAPPO", "mappo", "PPO with a central critic, for several agents.", several_agents=True),
        _built_in("QMIX", "qmix", "DQN on a learnt mix of a team's values.", several_agents=True),
        _built_in("VDN", "vdn", "DQN on the sum of a team's values.", several_agents=True),
        _built_in("BC", "bc", "Behaviour cloning, for any actions.", is_offline=True),
        _built_in("CQL", "cql", "Conservative Q-learning, for discrete or bounded actions.", is_offline=True),
        _built_in("IQL", "iql", "Implicit Q-learning, for continuous actions.", is_offline=True),
    )
}
#: Those, and the ones that `msrl.register_algorithm` adds.
entries = dict(BUILT_IN)


def spelling(name: Any, known: Iterable[str]) -> str | None:
    """The one of `known` that is `name`, in any case."""
    return next((each for each in known if each.lower() == str(name).lower()), None)


def find(name: Any) -> Entry | None:
    found = spelling(name, [*entries, *ALIASES])
    return entries[ALIASES.get(found, found)] if found else None


def recipe_file(algorithm: str, env_id: str | None) -> Path | None:
    recipes = entries[algorithm].recipes() if algorithm in entries else {}
    return recipes.get(spelling(env_id, recipes) or "")
