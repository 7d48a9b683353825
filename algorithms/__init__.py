"""The built-in algorithms. Importing this package does not import them, or MindSpore."""

import importlib
from typing import Any

# The Trainer of algorithm NAME is the class NAMETrainer in this module.
_MODULES = {
    "A2C": "a2c",
    "C51": "c51",
    "DDPG": "ddpg",
    "DQN": "dqn",
    "PG": "pg",
    "PPO": "ppo",
    "PPOOffPolicy": "ppo_off_policy",
    "SAC": "sac",
    "SQL": "sql",
    "TD3": "td3",
}
NAMES = tuple(_MODULES)  # these learn from an environment
OFFLINE = ("BC", "CQL", "IQL")  # and these from a dataset
_MODULES |= {name: name.lower() for name in OFFLINE}
__all__ = [f"{name}Trainer" for name in _MODULES]


def trainer_class(name: str) -> Any:
    """The Trainer of one of NAMES or OFFLINE."""
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), f"{name}Trainer")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return trainer_class(name.removesuffix("Trainer"))
