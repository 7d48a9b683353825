"""The built-in algorithms. Importing this package does not import them, or MindSpore."""

from typing import Any

from msrl.algorithms.registry import BUILT_IN

NAMES = tuple(name for name, entry in BUILT_IN.items() if not (entry.is_offline or entry.several_agents))
MULTI_AGENT = tuple(name for name, entry in BUILT_IN.items() if entry.several_agents)
OFFLINE = tuple(name for name, entry in BUILT_IN.items() if entry.is_offline)
__all__ = [f"{name}Trainer" for name in BUILT_IN]


def trainer_class(name: str) -> Any:
    """The Trainer of one of NAMES, MULTI_AGENT or OFFLINE."""
    return BUILT_IN[name].trainer_class()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return trainer_class(name.removesuffix("Trainer"))
