"""What `msrl eval` makes of its scores: differences between runs, summaries over seeds, and tables."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from msrl.agent.acting.statistics import interval
from msrl.agent.runs.studies import groups_of
from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli.output import print_table
from msrl.config.names import shell_path

Report = dict[str, Any]

_COLUMNS = {
    "steps": ("steps", "{:,}"),
    "episodes": ("episodes", "{:,}"),
    "median_return": ("median", "{:,.2f}"),
    "mean_return": ("mean return", "{:,.2f}"),
    "return_of": ("of the agents", "{}"),
    "std_return": ("std", "{:,.2f}"),
    "ci95": ("95% interval", "{0[0]:,.2f} to {0[1]:,.2f}"),
    "mean_length": ("length", "{:,.1f}"),
    "wins": ("wins", "{:,}"),
    "losses": ("losses", "{:,}"),
    "draws": ("draws", "{:,}"),
    "win_rate": ("win rate", "{:.1%}"),
    "loss_rate": ("loss rate", "{:.1%}"),
    "win_rate_first": ("wins as first", "{:.1%}"),
    "win_rate_second": ("as second", "{:.1%}"),
}


def mean_and_interval(values: list[float]) -> tuple[float, list[float] | None]:
    return float(np.mean(values)), interval(values)


def difference(returns: list[float], first: list[float]) -> Report:
    """From the first run, episode by episode: pairs give a narrower interval than two means do."""
    mean, ci95 = mean_and_interval([a - b for a, b in zip(returns, first, strict=True)])
    return {"mean": mean, "ci95": ci95}


def over_seeds(runs: Sequence[RunFolder], reports: Sequence[Report]) -> list[Report]:
    """A summary of each group of runs that differ only in their seed. A seed's first run stands for it."""
    summaries = []
    for group in groups_of(runs):
        by_seed = {runs[place].info["seed"]: reports[place] for place in reversed(group.members)}
        seeds = sorted(by_seed)
        scores = [by_seed[seed]["mean_return"] for seed in seeds]
        mean, ci95 = mean_and_interval(scores)
        summaries.append(
            {
                "label": group.label,
                "seeds": seeds,
                "runs": [by_seed[seed]["run"] for seed in seeds],
                "median_return": median(scores),
                "mean_return": mean,
                "ci95": ci95,
            }
        )
    return summaries


def _print_rows(heading: str, names: list[str], rows: Sequence[Report]) -> None:
    columns = {key: each for key, each in _COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    cells = [
        ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in columns.items()]
        for row in rows
    ]
    lines = [[name, *row] for name, row in zip(names, cells, strict=True)]
    print_table([heading, *(title for title, _ in columns.values())], lines)


def show(reports: Sequence[Report], groups: Sequence[Report]) -> None:
    """With several seeds, it is groups that are compared: a gap between two runs may be luck."""
    _print_rows("run", [report["run"] for report in reports], reports)
    for opponent in dict.fromkeys(report["opponent"] for report in reports if "opponent" in report):
        print(f"Against {opponent}. A win counts 1, and a loss -1.")
    if any(len(group["seeds"]) > 1 for group in groups):
        print()
        names = [
            f"{each['label']} ({len(each['seeds'])} seed{'s' * (len(each['seeds']) > 1)})" for each in groups
        ]
        _print_rows("over seeds", names, groups)
    else:
        for report in (report for report in reports if "difference" in report):
            mean, ci95 = report["difference"]["mean"], report["difference"]["ci95"]
            spread = f" (95% interval {ci95[0]:+,.2f} to {ci95[1]:+,.2f})" if ci95 else ""
            print(f"{report['run']} against {reports[0]['run']}, on the same episodes: {mean:+,.2f}{spread}")
    for file in (file for report in reports for file in report["videos"]):
        print(f"Video: {shell_path(file)}")
