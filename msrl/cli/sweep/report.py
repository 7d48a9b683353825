"""What a sweep ends with: a table, results.csv, best.yaml and a plot."""

import csv
import io
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from msrl.agent.acting.statistics import half_width
from msrl.blocks.storage.disk import replace_content
from msrl.cli.output import print_table
from msrl.config.names import shell_path, title_of
from msrl.config.yaml_file import to_yaml
from msrl.errors import UsageError
from msrl.jobs.sweep.folder import SweepFolder
from msrl.jobs.sweep.halving import Standing, SuccessiveHalving, as_text, label

_SHOWN_ROWS = 30


def _interval(values: Any) -> list[float] | None:
    if len(values) < 2:
        return None
    mean, half = float(np.mean(values)), float(half_width(values))
    return [mean - half, mean + half]


def _row(folder: SweepFolder, standing: Standing) -> dict[str, Any]:
    halving, (index, length, status) = folder.halving, standing
    scores = [] if status == "failed" else halving.scores(index, length)
    return {
        "id": index,
        "status": status,
        "steps": halving.plan.marks[length - 1] if scores else None,
        "mean": float(np.mean(scores)) if scores else None,
        "ci95": _interval(scores),
        "scores": scores,
        "settings": halving.plan.configurations[index]["varied"],
        "error": halving.failures[index] if status == "failed" else None,
        "path": folder.run_path(index),
    }


def _rivals(rows: list[dict[str, Any]]) -> list[int]:
    """The finishers whose gap to the best, seed by seed, has 0 in its interval."""
    others = [row for row in rows[1:] if row["status"] == "finished"]
    gaps = {row["id"]: _interval(np.subtract(rows[0]["scores"], row["scores"])) for row in others}
    return [index for index, gap in gaps.items() if gap is None or gap[0] <= 0]


def write(folder: SweepFolder) -> dict[str, Any]:
    """Write the files of a sweep that is over, and return what `--json` prints."""
    from msrl.cli.sweep.figure import draw

    halving, plan, standings = folder.halving, folder.halving.plan, folder.halving.standings()
    rows = [_row(folder, standing) for standing in standings]
    if rows[0]["status"] != "finished":
        latest = max((each for each in standings if each.status == "failed"), key=lambda each: each.length)
        reason = halving.failures[latest.configuration]
        for each in (each for each in standings if each.status == "failed" and each.length == latest.length):
            del halving.failures[each.configuration]
        folder.save_scores()
        raise UsageError(
            f"Every configuration that was still running failed. #{latest.configuration}: {reason} "
            "Once that is mended, --resume tries them again."
        )
    summary = {
        "algorithm": plan.algorithm,
        "env": plan.environment,
        "seeds": plan.seeds,
        "score": plan.score,
        "path": folder.path,
        "table": folder.path / "results.csv",
        "plot": folder.path / "sweep.png",
        "recipe": folder.path / "best.yaml",
        "best": rows[0],
        "not_told_from_best": _rivals(rows),
        "configurations": rows,
    }
    replace_content(folder.anchor / "results.csv", _csv(rows, plan.seeds))
    replace_content(folder.anchor / "best.yaml", _recipe(halving, rows[0]))
    labels = [label(row["id"], row["settings"]) for row in rows]
    draw(halving, standings, labels, folder.anchor / "sweep.png")
    return summary


def _csv(rows: list[dict[str, Any]], seeds: list[int]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    head = ["id", "status", "steps", "mean", "ci95_low", "ci95_high"]
    writer.writerow([*head, *rows[0]["settings"], *(f"seed_{seed}" for seed in seeds), "error"])
    for row in rows:
        interval, scores = row["ci95"] or [None, None], row["scores"] or [None] * len(seeds)
        settings = map(as_text, row["settings"].values())
        writer.writerow([*(row[key] for key in head[:4]), *interval, *settings, *scores, row["error"]])
    return text.getvalue()


def _recipe(halving: SuccessiveHalving, best: dict[str, Any]) -> str:
    """Every setting, so that it gives the same run whatever becomes of the defaults."""
    plan = halving.plan
    settings = plan.configurations[best["id"]]["settings"]
    varied = {key: settings[key] for key in (name.partition(".")[0] for name in best["settings"])}
    titles = " on ".join(title_of(name) for name in (plan.algorithm, plan.environment))
    score = f"{best['mean']:.2f}" + (f" (95% interval {_span(best['ci95'])})" if best["ci95"] else "")
    text = f"# {titles}: {score} over seeds {', '.join(map(str, plan.seeds))}.\n"
    if varied:
        text += f"# Chosen among {len(plan.configurations)} configurations:\n{to_yaml(varied)}\n"
        text += "# The same in all of them:\n"
    return text + to_yaml({key: value for key, value in settings.items() if key not in varied})


def _span(interval: list[float] | None) -> str:
    return "{:,.2f} to {:,.2f}".format(*interval) if interval else "-"


def show(summary: dict[str, Any]) -> None:
    rows, best = summary["configurations"], summary["best"]
    names = list(best["settings"])
    cells = [
        [
            str(row["id"]),
            *map(as_text, row["settings"].values()),
            row["status"],
            *((f"{row['steps']:,}", f"{row['mean']:,.2f}") if row["scores"] else ("-", "-")),
            _span(row["ci95"]),
        ]
        for row in rows[:_SHOWN_ROWS]
    ]
    what = "The last evaluation" if summary["score"] == "last" else "The mean of all evaluations"
    seeds = len(summary["seeds"])
    print(f"\n{what}, over {seeds} seed{'s' * (seeds > 1)}:")
    print_table(["#", *names, "status", "steps", "mean", "95% interval"], cells, len(names) + 2)
    if len(rows) > _SHOWN_ROWS:
        print(f"... and {len(rows) - _SHOWN_ROWS:,} more.")
    for row in [row for row in rows if row["error"]][:3]:
        print(f"#{row['id']} failed. {row['error']}")
    if rivals := summary["not_told_from_best"]:
        listed = ", ".join(f"#{index}" for index in rivals[:10]) + (", ..." if len(rivals) > 10 else "")
        print(f"These seeds do not tell #{best['id']} from {listed}.")
    path: Path = summary["path"]
    print(f"\nWrote results.csv, sweep.png and best.yaml in {shell_path(path)}")
    names = [shlex.quote(summary[key]) for key in ("algorithm", "env")]
    print(f"Train the best with: msrl train {' '.join(names)} --config {shell_path(summary['recipe'])}")
