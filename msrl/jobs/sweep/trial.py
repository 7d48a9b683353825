"""What a worker does: take one run to the end of a round, from wherever its folder has it."""

import json
import math
import os
import traceback
import warnings
from pathlib import Path
from typing import Any

from msrl.blocks.migrations import predated_settings
from msrl.blocks.storage.disk import WriteError
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder, RunLockedError
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import MsrlError, UsageError


class _Marks(Callback):
    """Evaluates after each episode that reaches a mark, even on the way out: a resume does not come back."""

    def __init__(self, marks: list[int], trainer: Any) -> None:
        self.marks, self.trainer = marks, trainer

    def episode_end(self, params: CallbackParam) -> None:
        steps = self.trainer.steps
        if any(steps - params.steps < mark <= steps for mark in self.marks):
            params.eval_result = params.evaluate()


def run_trial(task: dict[str, Any], card: int | None = None) -> dict[str, Any]:
    """Gives "returns" at the marks, an "error" of this configuration, or an "obstacle" to the whole sweep."""
    if not Path(task["plan_file"]).exists():
        return {"obstacle": f"A node cannot see {task['plan_file']}. Put --out on storage that all share."}
    if json.loads(Path(task["plan_file"]).read_bytes()).get("id") != task.get("sweep_id"):
        return {
            "obstacle": f"{task['plan_file']} is another sweep's now. Resume this one where it was moved to."
        }
    if os.path.isdir(task["cwd"]):  # the user's modules and relative paths are found from there
        os.chdir(task["cwd"])
    outcome: dict[str, Any]
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = {"returns": _train(task, card)}
        except (WriteError, RunLockedError) as error:
            outcome = {"obstacle": str(error)}
        except MsrlError as error:
            outcome = {"error": str(error)}
        except Exception as error:
            line = f"{type(error).__name__}: {error}".splitlines()[0]
            outcome = {"error": line, "traceback": traceback.format_exc()}
    shown = [str(each.message) for each in caught if not issubclass(each.category, DeprecationWarning)]
    return {**outcome, "warnings": shown}


def _train(task: dict[str, Any], card: int | None) -> list[float]:
    from msrl.agent import catalogue

    marks, kind = task["marks"], catalogue.agent_class(task["algorithm"])
    # A plan has every setting that there was when its sweep began.
    planned = task["agent"]["cfg"]
    cfg = predated_settings(kind._trainer_class().Settings.model_fields, planned) | planned
    # People may keep files of their own where a run is yet to be made.
    is_made = RunFolder.is_at(Path(task["agent"]["exp_name"]))
    with kind(
        task["environment"],
        resume=is_made,
        overwrite=not is_made,
        **task["agent"] | {"cfg": cfg, "device_id": card},
    ) as agent:
        agent.train(marks[-1], _Marks(task["all_marks"], agent.trainer), eval_every=0, progress=False)
    table = read_metrics(agent.path / "metrics.csv")
    rows = list(zip(table["steps"], table["eval_return"], strict=True))
    returns = [next((value for steps, value in rows if steps >= mark), math.nan) for mark in marks]
    for mark in (mark for mark, value in zip(marks, returns, strict=True) if not math.isfinite(value)):
        raise UsageError(f"The evaluation at step {mark:,} gave no finite return.")
    return returns
