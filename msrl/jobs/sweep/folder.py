"""A sweep's folder: its plan in sweep.json, its scores so far in scores.json, and its runs."""

import dataclasses
import json
import reprlib
import uuid
from pathlib import Path
from typing import Any

import msrl
from msrl.agent.runs import trust
from msrl.blocks.migrations import renamed
from msrl.blocks.storage.disk import DamagedError, read_versioned, remove_if_empty, replace_content, writing
from msrl.blocks.storage.folder import Folder
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError
from msrl.jobs.sweep.halving import Plan, SuccessiveHalving

#: Raise it when an older release would misread sweep.json or scores.json.
FORMAT = 1
_PLAN, _SCORES = "sweep.json", "scores.json"
_REPORT = ("results.csv", "best.yaml", "sweep.png")


class SweepFolder(Folder):
    """`create` and `open` take the lock, and set `halving` and `id`. Only the lock's holder writes here."""

    halving: SuccessiveHalving
    id: str | None

    @property
    def plan_file(self) -> Path:
        return self.path / _PLAN

    @property
    def _scores_file(self) -> Path:
        return self.path / _SCORES

    def run_path(self, configuration: int, seed: int | None = None) -> Path:
        runs = self.path / "runs" / str(configuration)
        return runs if seed is None else runs / f"seed-{seed}"

    def holds_sweep(self) -> bool:
        """Raises if the folder holds anything else."""
        with writing(self.path):
            if self.plan_file.exists():
                read_versioned(self.plan_file, FORMAT)
                return True
            if names := sorted(file.name for file in self.path.glob("[!.]*")):
                raise UsageError(
                    f"{self.path} is no sweep's folder and is not empty (it holds {', '.join(names[:3])}). "
                    "Choose a new or empty folder."
                )
        return False

    def create(self, request: dict[str, Any], plan: Plan, overwrite: bool = False) -> None:
        self._take()
        if self.holds_sweep() and not overwrite:
            raise UsageError(f"Another sweep has just been made in {self.path}. Choose another folder.")
        if self.plan_file.exists():
            self._delete(read_versioned(self.plan_file, FORMAT).get("plan", {}))
        self.id = uuid.uuid4().hex[:16]
        content = {
            "id": self.id,
            "msrl": msrl.__version__,
            "request": request,
            "plan": dataclasses.asdict(plan),
        }
        replace_content(self.anchor / _PLAN, json.dumps({"format": FORMAT, **content}, indent=1) + "\n")
        self.halving = SuccessiveHalving(plan)

    def _delete(self, plan: dict[str, Any]) -> None:
        """What the sweep of this plan wrote, and nothing else."""
        with writing(self.anchor):
            for index, configuration in enumerate(plan.get("configurations", ())):
                runs = self.anchor / "runs" / str(index)
                for seed in map(int, plan["seeds"]):
                    (runs / f"seed-{seed}-error.txt").unlink(missing_ok=True)
                    _delete_run(runs / f"seed-{seed}", seed, configuration.get("settings", {}))
                remove_if_empty(runs)
            remove_if_empty(self.anchor / "runs")
            for name in (_SCORES, *_REPORT):
                (self.anchor / name).unlink(missing_ok=True)

    def open(self, request: dict[str, Any]) -> None:
        """The stored plan holds, even if a recipe or a default has changed since."""
        self._take()
        stored = read_versioned(self.plan_file, FORMAT)
        try:
            self.halving, asked = (
                SuccessiveHalving(Plan(**renamed(stored["plan"], "environment"))),
                renamed(stored["request"], "ENV"),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"{self.plan_file} is damaged: {error!r}.") from None
        if clashes := list(_differences(asked, json.loads(json.dumps(request)))):
            raise UsageError(
                f"{self.path} holds another sweep: {'; '.join(clashes[:3])}. "
                "Use its values, or choose another folder."
            )
        self.id, plan = stored.get("id"), self.halving.plan
        trust.remember(trust.names_in(request))
        names = trust.untrusted(trust.names_in(plan.configurations))
        names += [
            name for name in (plan.algorithm, plan.environment) if name not in (asked["ALGO"], asked["ENV"])
        ]
        if names:
            raise trust.UntrustedError(
                f"{self.plan_file} names code that this command does not: {', '.join(map(repr, names))}. "
                "Start the sweep in another folder."
            )
        if self._scores_file.exists():
            try:
                scores = read_versioned(self._scores_file, FORMAT)
                for run in scores["runs"]:
                    self.halving.returns[run["configuration"], run["seed"]] = list(map(float, run["returns"]))
                self.halving.failures = {each["configuration"]: each["error"] for each in scores["failures"]}
            except (DamagedError, KeyError, TypeError, ValueError) as error:
                raise DamagedError(
                    f"{self._scores_file} is damaged. Delete it and resume: the runs have the scores too."
                ) from error

    def save_scores(self) -> None:
        halving = self.halving
        content = {
            "format": FORMAT,
            "steps": halving.plan.marks,
            "runs": [
                {"configuration": c, "seed": s, "returns": r} for (c, s), r in sorted(halving.returns.items())
            ],
            "failures": [{"configuration": c, "error": text} for c, text in sorted(halving.failures.items())],
        }
        replace_content(self.anchor / _SCORES, json.dumps(content) + "\n")

    def _take(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        if not self.try_lock():
            raise UsageError(f"{self.path} is in use by a sweep that is running.")


def _delete_run(path: Path, seed: int, settings: dict[str, Any]) -> None:
    """Unless it is another run, which was moved there. A link goes without its target."""
    if path.is_symlink():
        path.unlink()
    elif RunFolder.is_at(path):
        with RunFolder.open(path) as run:
            own = run.info.get("settings") or run.settings()
            if run.info["seed"] != seed or any(own.get(key, ...) != x for key, x in settings.items()):
                return
            run.lock()
            run.delete()
            (run.anchor / ".lock").unlink(missing_ok=True)
        remove_if_empty(path)


def _differences(old: Any, new: Any, name: str = "") -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key, ...), new.get(key, ...), f"{name} {key}".strip())
    elif old != new:
        there, here = ("not given" if value is ... else reprlib.repr(value) for value in (old, new))
        yield f"{name} is {there} there and {here} here"
