"""The stored results, and the table and the chart that are made from them."""

import csv
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from filelock import FileLock

from benchmarks import pages
from benchmarks.learning.tasks import TASKS, Task
from msrl.algorithms import NAMES, OFFLINE

RESULTS = Path("algorithms/recipes/results.csv")  # shipped with the recipes, for `msrl list`
CURVES = Path("benchmarks/learning/curves.csv")
EVALUATIONS = Path("benchmarks/learning/evaluations.csv")
PAGE, CHART = Path("docs/results.md"), Path("docs/images/learning.png")


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def _replace_rows(path: Path, task: Task, rows: list[dict[str, Any]]) -> None:
    """Put `rows` in place of the task's earlier ones. Several measurements may run at once."""
    with FileLock(Path(tempfile.gettempdir(), "msrl-learning.lock")):
        others = [row for row in read(path) if (row["algorithm"], row["env"]) != task[:2]]
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(sorted(others + rows, key=lambda row: (row["env"], row["algorithm"])))


def save_scores(
    root: Path, task: Task, steps: int, scores: list[float], seconds: float | None = None, digits: int = 1
) -> None:
    result = {
        "algorithm": task.algorithm,
        "env": task.env,
        "steps": steps,
        "seeds": " ".join(map(str, task.seeds)),
        "returns": " ".join(f"{score:.{digits}f}" for score in scores),
        "median": f"{median(scores):.{digits}f}",
        "seconds": seconds and f"{seconds:.1f}",
        "target": task.target,
    }
    _replace_rows(root / RESULTS, task, [result])


def save(root: Path, task: Task, outcomes: list[Any]) -> None:
    pair = {"algorithm": task.algorithm, "env": task.env, "steps": outcomes[0].steps}
    seconds = median(outcome.seconds for outcome in outcomes)
    save_scores(root, task, outcomes[0].steps, [outcome.score for outcome in outcomes], seconds)
    if task.algorithm in OFFLINE:  # it has no training episodes
        return
    curves = [" ".join(f"{point:.0f}" for point in outcome.curve) for outcome in outcomes]
    _replace_rows(
        root / CURVES, task, [pair | {"seed": s, "curve": c} for s, c in zip(task.seeds, curves, strict=True)]
    )
    if outcomes[0].evaluations:
        rows = [_evaluations(task, s, each) for s, each in zip(task.seeds, outcomes, strict=True)]
        _replace_rows(root / EVALUATIONS, task, rows)


def _evaluations(task: Task, seed: int, outcome: Any) -> dict[str, Any]:
    steps, seconds, returns = zip(*outcome.evaluations, strict=True)
    return {
        "algorithm": task.algorithm,
        "env": task.env,
        "seed": seed,
        "steps": " ".join(map(str, steps)),
        "cpu_seconds": " ".join(f"{each:.1f}" for each in seconds),
        "returns": " ".join(f"{each:.0f}" for each in returns),
    }


def write_table(root: Path) -> None:
    measured = {(row["algorithm"], row["env"]): row for row in read(root / RESULTS)}
    lines = [
        "| Environment | Algorithm | Steps | Seeds | Returns | Median | Target | Seconds |",
        "|---" * 8 + "|",
    ]
    envs = list(dict.fromkeys(task.env for task in TASKS))
    for task in sorted(TASKS, key=lambda task: envs.index(task.env)):
        row = measured.get(task[:2])
        target = "" if task.target is None else f"{task.target:g}"
        cells = ["", "", "not run", "", target, ""]
        if row:
            target += " (missed)" * (task.target is not None and float(row["median"]) < task.target)
            returns = ", ".join(f"{float(value):.0f}" for value in row["returns"].split())
            seeds = row["seeds"].split()
            cells = [f"{int(row['steps']):,}", "-".join(dict.fromkeys([seeds[0], seeds[-1]])), returns]
            cells += [f"**{row['median']}**", target, f"{float(row['seconds']):.0f}"]
        lines.append("| " + " | ".join([task.env, task.algorithm, *cells]) + " |")
    pages.fill(root / PAGE, "\n".join(lines))


def draw(root: Path, envs: tuple[str, ...] = ("CartPole-v1", "LunarLander-v3", "HalfCheetah-v5")) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows, colours = (
        read(root / CURVES),
        {name: f"C{k}" for k, name in enumerate(NAMES)},
    )
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, env in zip(figure.subplots(1, len(envs)), envs, strict=True):
        for name in sorted({row["algorithm"] for row in rows if row["env"] == env}):
            runs = [row for row in rows if (row["algorithm"], row["env"]) == (name, env)]
            curves = np.array([row["curve"].split() for row in runs], float)
            steps = (np.arange(curves.shape[1]) + 1) / curves.shape[1] * int(runs[0]["steps"])
            axes.plot(steps, np.median(curves, 0), label=name, color=colours[name])
            axes.fill_between(
                steps, curves.min(0), curves.max(0), alpha=0.12, color=colours[name], linewidth=0
            )
        axes.set(title=env, xlabel="environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.supylabel("training return (median, range)", fontsize=10)
    figure.savefig(root / CHART, dpi=110)
