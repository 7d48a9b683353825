"""Learning curves from runs' folders. It imports no MindSpore."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from msrl.agent.acting.statistics import half_width
from msrl.blocks import extras
from msrl.blocks.storage.disk import warn, writing
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli.studies import find_runs, groups_of
from msrl.errors import UsageError, suggestion

_POINTS = 100
_X_TITLES = {"steps": "Environment steps", "seconds": "Seconds", "episode": "Episodes (compiled calls)"}
_Y_TITLES = {
    "return": "Return in training",
    "eval_return": "Return in evaluation",
    "length": "Episode length",
}
_BANDS = {3: "its 95% interval", 2: "the range of two runs"}
_FORMATS = (".png", ".svg", ".pdf")

Series = tuple[np.ndarray, np.ndarray]
Table = dict[str, list[float]]


@dataclass(frozen=True)
class Curve:
    env: str
    label: str
    runs: list[Path]
    x: np.ndarray
    mean: np.ndarray
    band: np.ndarray | None  # half the mean's 95% interval, or half the range of two runs; None for one
    extent: tuple[float, float]  # the lowest and the highest point of any of the runs


@dataclass(frozen=True, eq=False)
class _Run:
    folder: RunFolder
    series: Series
    returns: np.ndarray

    def repeats(self, longer: "_Run") -> bool:
        same_seed = self.folder.info["seed"] == longer.folder.info["seed"]
        return same_seed and np.array_equal(self.returns, longer.returns[: len(self.returns)], equal_nan=True)


def _series(run: RunFolder, table: Table, metric: str, x: str) -> Series | None:
    """The metric, with its rows averaged into at most _POINTS stretches."""
    if not table:
        return None
    for unknown in (name for name in (metric, x) if name not in table):
        raise UsageError(f"{run.metrics_path} has no column {unknown!r}. {suggestion(unknown, table)}")
    xs, ys = np.array(table[x]), np.array(table[metric])
    weights = np.ones_like(xs)
    if metric in ("return", "length") and "episodes_ended" in table:
        weights = np.array(table["episodes_ended"])  # a row in which none ended only repeats the last
    kept = np.isfinite(xs) & np.isfinite(ys) & (weights > 0)
    xs, ys, weights = xs[kept], ys[kept], weights[kept]
    if len(xs) <= _POINTS:
        return (xs, ys) if len(xs) else None
    totals = [np.histogram(xs, _POINTS, weights=each)[0] for each in (weights, weights * xs, weights * ys)]
    filled = totals[0] > 0
    return totals[1][filled] / totals[0][filled], totals[2][filled] / totals[0][filled]


def combine(series: Sequence[Series]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The mean of several runs and its band, as far as the shortest goes: no run is extrapolated."""
    if len(series) == 1:
        return *series[0], None
    start, stop = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    grid = np.linspace(min(start, stop), stop, _POINTS if start < stop else 1)
    values = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    # Student's interval of two runs is 13 times as wide as their range, and would fill the panel.
    return grid, values.mean(axis=0), half_width(values) if len(series) > 2 else np.ptp(values, axis=0) / 2


def curves_of(runs: Sequence[RunFolder], metric: str = "return", x: str = "steps") -> list[Curve]:
    """One for each environment, algorithm and table of settings. A label says which settings differ."""
    drawn, empty = [], []
    for run in runs:
        table = read_metrics(run.metrics_path) if run.metrics_path.exists() else {}
        if (series := _series(run, table, metric, x)) is None:
            empty.append(str(run.path))
        else:
            drawn.append(_Run(run, series, np.array(table.get("return", ()))))
    if not drawn:
        raise UsageError(f"There is no {metric} to draw yet in {', '.join(empty)}.")
    if empty:
        warn(f"Left out, with no {metric} yet: {', '.join(empty)}.")
    curves = []
    for group in groups_of([each.folder for each in drawn]):
        members = _without_repeats([drawn[place] for place in group.members])
        paths, all_series = [each.folder.path for each in members], [each.series for each in members]
        label = group.label + (f" ({len(paths)} runs)" if len(paths) > 1 else "")
        ends = [xs[-1] for xs, _ in all_series]
        if min(ends) < 0.8 * max(ends):
            warn(f"{label} is drawn as far as its shortest run goes: {paths[int(np.argmin(ends))]}.")
        points = np.concatenate([ys for _, ys in all_series])
        curves.append(Curve(group.env, label, paths, *combine(all_series), (points.min(), points.max())))
    return curves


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
    paths: Sequence[Path], file: Path, metric: str = "return", x: str = "steps"
) -> tuple[Path, list[Curve]]:
    """Draw a panel for each environment into `file`."""
    if file.suffix.lower() not in _FORMATS:
        raise UsageError(f"A plot's file ends in {', '.join(_FORMATS)}, unlike {file}.")
    curves = curves_of(find_runs(paths), metric, x)
    extras.require("matplotlib", "plot", "A plot")
    from matplotlib.figure import Figure

    envs = list(dict.fromkeys(curve.env for curve in curves))
    columns = min(len(envs), 3)
    rows = -(-len(envs) // columns)
    figure = Figure(figsize=(6.4 * columns, 4.4 * rows), dpi=150, layout="constrained")
    for index, env in enumerate(envs, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw(axes, [curve for curve in curves if curve.env == env])
        axes.set(title=_literal(env), xlabel=_X_TITLES.get(x, x), ylabel=_Y_TITLES.get(metric, metric))
    file = file.expanduser().absolute()
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    return file, curves


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib reads mathematics between dollar signs


def _draw(axes: Any, curves: list[Curve]) -> None:
    from matplotlib.ticker import EngFormatter

    for index, curve in enumerate(curves):
        (line,) = axes.plot(
            curve.x,
            curve.mean,
            label=textwrap.fill(_literal(curve.label), 70),
            linestyle=("-", "--", ":")[index // 10 % 3],  # there are ten colours
            marker="o" if len(curve.x) < 5 else None,
        )
        if curve.band is not None:
            low, high = curve.mean - curve.band, curve.mean + curve.band
            axes.fill_between(curve.x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
    counts = sorted({min(len(curve.runs), 3) for curve in curves} & _BANDS.keys(), reverse=True)
    title = ", or ".join(_BANDS[count] for count in counts)
    axes.legend(fontsize="small", title=title and f"mean and {title}", title_fontsize="small")
    axes.set_xlim(left=0)
    low, high = min(curve.extent[0] for curve in curves), max(curve.extent[1] for curve in curves)
    if low < high:  # the band of a few runs can be many times as wide, and would flatten the curves
        axes.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))
    if axes.get_xlim()[1] >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
