"""Curves from runs' folders: one for each group of runs that differ only in their seed. No MindSpore here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from msrl.agent.acting.statistics import half_width, interquartile_mean
from msrl.agent.runs.studies import find_runs, groups_of
from msrl.algorithms import OFFLINE
from msrl.blocks.storage.disk import warn
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli import figure
from msrl.cli.figure import Curve
from msrl.errors import UsageError, suggestion

STATISTICS = ("iqm", "mean")
_POINTS = 100
_COUNTERS = ("episode", "steps", "seconds", "episodes_ended", "updates")

Series = tuple[np.ndarray, np.ndarray]
Table = dict[str, list[float]]
Metrics = str | Sequence[str] | None  # None for every column that has a value


@dataclass(frozen=True, eq=False)
class _Run:
    folder: RunFolder
    table: Table

    @property
    def returns(self) -> list[float]:
        return self.table.get("return", [])

    def repeats(self, longer: "_Run") -> bool:
        same_seed = self.folder.info["seed"] == longer.folder.info["seed"]
        return same_seed and np.array_equal(self.returns, longer.returns[: len(self.returns)], equal_nan=True)


def _weights(table: Table, metric: str) -> np.ndarray | float:
    """How much each row says. One where no episode ended repeats the last; with no update, loss is 0."""
    if metric in ("return", "length", "success_rate") or metric.startswith("info/"):
        return np.array(table.get("episodes_ended", 1.0))
    if metric == "loss" and "updates" in table:
        return np.diff(table["updates"], prepend=0) > 0
    return 1.0


def _series(table: Table, metric: str, x: str) -> Series | None:
    """The metric, with its rows averaged into at most _POINTS stretches."""
    if metric not in table or x not in table:
        return None
    xs, ys = np.array(table[x]), np.array(table[metric])
    weights = np.ones_like(xs) * _weights(table, metric)
    kept = np.isfinite(xs) & np.isfinite(ys) & (weights > 0)
    xs, ys, weights = xs[kept], ys[kept], weights[kept]
    if len(xs) <= _POINTS:
        return (xs, ys) if len(xs) else None
    totals = [np.histogram(xs, _POINTS, weights=each)[0] for each in (weights, weights * xs, weights * ys)]
    filled = totals[0] > 0
    return totals[1][filled] / totals[0][filled], totals[2][filled] / totals[0][filled]


def _summary(series: Sequence[Series], statistic: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The centre of several runs and its interval, as far as the shortest goes: no run is extrapolated."""
    if len(series) == 1:
        return *series[0], None
    start, stop = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    grid = np.linspace(min(start, stop), stop, _POINTS if start < stop else 1)
    values = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    mean = values.mean(axis=0)
    if len(series) == 2:  # Student's interval would be 13 times as wide as their range
        return grid, mean, np.sort(values, axis=0)
    if statistic == "iqm":
        return grid, *interquartile_mean(values)
    return grid, mean, mean + np.outer([-1, 1], half_width(values))


def _half(interval: np.ndarray | None) -> np.ndarray | None:
    return None if interval is None else np.ptp(interval, axis=0) / 2


def combine(series: Sequence[Series]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The mean of several runs, and half the width of its interval."""
    grid, mean, interval = _summary(series, "mean")
    return grid, mean, _half(interval)


def _are_offline(runs: Sequence[RunFolder]) -> bool:
    return all(run.info["algorithm"] in OFFLINE and run.settings().get("dataset") for run in runs)


def curves_of(
    runs: Sequence[RunFolder], metric: Metrics = "return", x: str = "steps", statistic: str = "mean"
) -> list[Curve]:
    """One for each metric, environment, algorithm and table of settings. A label says what differs."""
    metrics = [metric] if isinstance(metric, str) else metric
    if statistic not in STATISTICS:
        raise UsageError(f"There is no statistic {statistic!r}. {suggestion(statistic, STATISTICS)}")
    read = [_Run(run, read_metrics(run.metrics_path) if run.metrics_path.exists() else {}) for run in runs]
    columns = list(dict.fromkeys(name for run in read for name in run.table))
    for unknown in (name for name in (*(metrics or ()), x) if columns and name not in columns):
        where = f"{runs[0].metrics_path} has no" if len(runs) == 1 else "None of these runs has a"
        raise UsageError(f"{where} column {unknown!r}. {suggestion(unknown, columns)}")
    if metrics == ["return"] and _are_offline(runs):  # they have no episodes in training
        metrics = ["held_out_loss" if all("spaces_only" in x.info["extras"] for x in runs) else "eval_return"]
    names = metrics or [name for name in columns if name not in _COUNTERS]
    series = {run: {name: s for name in names if (s := _series(run.table, name, x))} for run in read}
    for name in metrics or [""]:
        empty = [str(run.folder.path) for run in read if not (name in series[run] if name else series[run])]
        if len(empty) == len(read):
            raise UsageError(f"There is no {name or 'value'} to draw yet in {', '.join(empty)}.")
        if empty:
            warn(f"Left out, with no {name or 'value'} yet: {', '.join(empty)}.")
    drawn, curves = [run for run in read if series[run]], []
    for group in groups_of([run.folder for run in drawn]):
        members = _without_repeats([drawn[place] for place in group.members])
        _warn_of_a_short_run(group.label, members, x)
        for name in names:
            if found := {run.folder.path: series[run][name] for run in members if name in series[run]}:
                label = group.label + (f" ({len(found)} runs)" if len(found) > 1 else "")
                points = np.concatenate([ys for _, ys in found.values()])
                grid, mean, interval = _summary(list(found.values()), statistic)
                line = grid, mean, _half(interval), (points.min(), points.max())
                curves.append(Curve(group.env, label, list(found), *line, name, interval))
    return curves


def _warn_of_a_short_run(label: str, runs: list[_Run], x: str) -> None:
    ends = [np.nanmax(run.table[x]) for run in runs]
    if min(ends) < 0.8 * max(ends):
        warn(f"{label} is drawn as far as its shortest run goes: {runs[int(np.argmin(ends))].folder.path}.")


def _without_repeats(runs: list[_Run]) -> list[_Run]:
    """A seed that was run twice gave the same returns twice, and would make the band too narrow."""
    kept: list[_Run] = []
    for run in sorted(runs, key=lambda run: -len(run.returns)):
        if twin := next((other for other in kept if run.repeats(other)), None):
            warn(f"Left out {run.folder.path}, which repeats {twin.folder.path} with the same seed.")
        else:
            kept.append(run)
    return [run for run in runs if run in kept]


def plot(
    paths: Sequence[Path], file: Path, metric: Metrics = "return", x: str = "steps", statistic: str = "mean"
) -> tuple[Path, list[Curve]]:
    """Draw a panel for each environment and metric into `file`."""
    figure.check_name(file)
    curves = curves_of(runs := find_runs(paths), metric, x, statistic)
    title = "Updates" if x == "steps" and _are_offline(runs) else x
    return figure.draw(curves, file, title, statistic, overview=metric is None), curves
