"""Reinforcement learning on MindSpore.

The public names load on first use, so that `msrl --help` and the catalogue do not import MindSpore.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# MindSpore reads its log level once, when it is imported. At its default, a healthy run prints warnings.
os.environ.setdefault("GLOG_v", "3")

if os.path.isfile(os.path.join(__path__[0], "algorithms")):  # Git on Windows writes a link as a text file
    raise ImportError(
        "This checkout of msrl has lost its links. Clone it with: git clone -c core.symlinks=true"
    )

_registry = importlib.import_module("msrl.algorithms.registry")  # only now that the links are known to hold
_HOMES = {
    "msrl.errors": ["MsrlError"],
    "msrl.engine.jit": ["jit"],
    "msrl.engine.check": ["check"],
    "msrl.trainer.trainer": ["Trainer"],
    "msrl.trainer.handler": ["MSRL", "INIT", "COLLECT", "EVAL"],
    "msrl.blocks.envs.compiled": ["CompiledEnv"],
    "msrl.blocks.storage.network_file": ["load_model"],
    "msrl.blocks.tables.episodes": ["read_table"],
    "msrl.agent.agent": ["Agent"],
    "msrl.agent.built_in": [*(f"{name}Agent" for name in _registry.BUILT_IN), *_registry.ALIASES],
    "msrl.agent.loading": ["load", "load_policy"],
    "msrl.agent.acting.evaluator": ["Evaluator"],
    "msrl.agent.catalogue": [
        "supported_algo",
        "supported_algo_list",
        "supported_env",
        "env_supported",
        "algo_supported",
        "is_supported",
        "register_algorithm",
    ],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'msrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
