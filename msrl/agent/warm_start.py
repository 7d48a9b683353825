"""Filling a policy with another run's weights, and the account of it that run.json keeps."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msrl.agent import policy_file
from msrl.agent.runs.stored import find_checkpoint
from msrl.blocks.storage.checkpoints import Checkpoint
from msrl.blocks.storage.network_file import LoadReport, load_model, run_holding


def warm_start(
    trainer: Any, path: Path, omit_keys: str | Iterable[str], replace_prefix: Mapping[str, str] | None
) -> tuple[LoadReport, dict[str, Any]]:
    """As for a fork, the account has the other run, its steps, and the settings that are others here."""
    file = find_checkpoint(path)[1].network_file() if path.is_dir() else path
    source: dict[str, Any] = {"file": str(file), "at_step": trainer.steps, "steps": None, "changed": {}}
    if run := run_holding(file):
        before, now = run.info.get("settings", {}), trainer.settings.model_dump(mode="json")
        source |= {"run": str(run.path), "steps": Checkpoint(file.parents[1]).extras["steps"]}
        source["changed"] = {key: [before[key], x] for key, x in now.items() if before.get(key, x) != x}
    with contextlib.ExitStack() as unpacked:
        if file.suffix.lower() == ".zip":
            _, file = unpacked.enter_context(policy_file.opened(file))
        report = load_model(trainer.policy, file, omit_keys=omit_keys, replace_prefix=replace_prefix)
    return report, source | {"left_out": list(report.kept)}
