"""Keeps the modules and names of earlier releases importable, after they have moved or been renamed."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each former module, the one that took its place, and what was renamed on the way.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "agent.dataset": ("agent.acting.dataset", {}),
    "agent.episodes": ("agent.acting.episodes", {}),
    "agent.evaluator": ("agent.acting.evaluator", {}),
    "agent.statistics": ("agent.acting.statistics", {}),
    "agent.video": ("agent.acting.video", {}),
    "agent.onnx_model": ("agent.export.onnx_model", {}),
    "agent.naming": ("agent.runs.naming", {}),
    "agent.pacing": ("agent.runs.pacing", {}),
    "agent.progress": ("agent.runs.progress", {}),
    "agent.stored": ("agent.runs.stored", {"find_set": "find_checkpoint"}),
    "agent.keeper": ("agent.runs.manager", {"Keeper": "RunManager"}),
    "agent.team": (
        "agent.runs.distributed",
        {"TeamKeeper": "DistributedRunManager", "keeper_for": "manager_for"},
    ),
    "agent.doubts": ("agent.settings_warnings", {"doubts": "settings_warnings"}),
    "blocks.storage.checkpoint_sets": (
        "blocks.storage.checkpoints",
        {"CheckpointSet": "Checkpoint", "CheckpointSets": "CheckpointFolder"},
    ),
    "blocks.storage.worker_sets": (
        "blocks.storage.worker_checkpoints",
        {
            "WorkerSets": "WorkerCheckpoints",
            "LeadingRecord": "DistributedRunRecord",
            "order": "broadcast_command",
        },
    ),
    "cli.sweep.janitor": ("cli.sweep.watchdog", {"on_guard": "watching"}),
    "cli.sweep.race": ("cli.sweep.halving", {"Race": "SuccessiveHalving"}),
}


def also_taking(function: Callable[..., Any], former: str, present: str) -> Callable[..., Any]:
    """`function`, which now takes its keyword argument `present` under the name `former` too."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{present if k == former else k: v for k, v in keywords.items()})

    return call


def taking_now(method: Callable[..., Any]) -> Callable[..., Any]:
    """A learner's `method`, whose last argument `scheduled` can also be given by its former name, `now`."""

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:  # MindSpore compiles this, so no `wraps`
        renamed = {"scheduled" if key == "now" else key: value for key, value in keywords.items()}
        return method(self, *arguments, **renamed) if keywords else method(self, *arguments)

    call.__signature__, call.__doc__ = inspect.signature(method), method.__doc__  # type: ignore[attr-defined]
    return call


def accept_now_in(learner: type) -> None:
    """Apply `taking_now` to the methods that a user's learner inherits from msrl."""
    for kind in learner.__mro__:
        for name in ("loss", "policy_loss", "update", "update_actor", "update_critics"):
            method = vars(kind).get(name) if kind.__module__.startswith("msrl.") else None
            if method and "scheduled" in method.__code__.co_varnames:
                setattr(kind, name, taking_now(method))


class _FormerModules:
    """An import hook. Python asks it only for a module that has no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = name.startswith("msrl.") and name.removeprefix("msrl.") in _MOVED
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one."""

    def exec_module(self, former: ModuleType) -> None:
        home, renamed = _MOVED[former.__name__.removeprefix("msrl.")]
        present = importlib.import_module(f"msrl.{home}")
        vars(former).update({key: value for key, value in vars(present).items() if not key.startswith("__")})
        vars(former).update({old: getattr(present, new) for old, new in renamed.items()})
        if home == "blocks.storage.worker_checkpoints":
            present.WorkerCheckpoints.obey = present.WorkerCheckpoints.serve
        if home == "agent.runs.pacing":
            present.Evaluation.__init__ = also_taking(present.Evaluation.__init__, "thrifty", "skip_if_slow")


def install() -> None:
    sys.meta_path.append(_FormerModules())
