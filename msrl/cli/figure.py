"""Drawing curves: a panel for each environment and column."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from msrl.blocks import extras
from msrl.blocks.storage.disk import writing
from msrl.errors import UsageError

_FORMATS = (".png", ".svg", ".pdf")
_X_TITLES = {"steps": "Environment steps", "seconds": "Seconds", "episode": "Episodes (compiled calls)"}
# In the order of an overview: results, then losses, the policy, the values and the optimiser.
_Y_TITLES = {
    "return": "Return in training",
    "eval_return": "Return in evaluation",
    "length": "Episode length",
    "success_rate": "Success rate",
    "loss": "Loss",
    "policy_loss": "Policy loss",
    "actor_loss": "Actor loss",
    "value_loss": "Value loss",
    "critic_loss": "Critic loss",
    "entropy": "Entropy",
    "action_std": "Action standard deviation",
    "epsilon": "Epsilon",
    "ent_coef": "Entropy coefficient",
    "ent_coef_loss": "Entropy coefficient's loss",
    "approx_kl": "Approximate KL",
    "clip_fraction": "Clip fraction",
    "explained_variance": "Explained variance",
    "q_value": "Q value",
    "td_error": "Absolute TD error",
    "advantage": "Advantage",
    "conservative_loss": "Conservative penalty",
    "grad_norm": "Gradient norm",
    "actor_grad_norm": "Actor's gradient norm",
    "learning_rate": "Learning rate",
}
_LOGARITHMIC = ("loss", "value_loss", "critic_loss", "td_error", "grad_norm", "actor_grad_norm", "ent_coef")
_BANDS = {"iqm": "interquartile mean and 95% bootstrap interval", "mean": "mean and its 95% interval"}
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE = {"font.size": 9, "pdf.fonttype": 42, "text.parse_math": False}  # journals refuse Type 3 fonts


@dataclass(frozen=True)
class Curve:
    env: str
    label: str
    runs: list[Path]
    x: np.ndarray
    mean: np.ndarray  # of all the runs, or of their middle half
    band: np.ndarray | None  # half the width of `interval`
    extent: tuple[float, float]  # the lowest and the highest point of any of the runs
    metric: str = "return"
    interval: np.ndarray | None = None  # [2, points]: the ends at 95%, or two runs themselves; None for one


def check_name(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise UsageError(f"A plot's file ends in {', '.join(_FORMATS)}, unlike {file}.")


def draw(curves: list[Curve], file: Path, x: str, statistic: str, overview: bool) -> Path:
    matplotlib = extras.require("matplotlib", "plot", "A plot")
    known = list(dict.fromkeys([*(_Y_TITLES if overview else ()), *(curve.metric for curve in curves)]))
    panels: dict[tuple[str, str], list[Curve]] = {}
    for curve in sorted(curves, key=lambda curve: (curve.env, known.index(curve.metric))):
        panels.setdefault((curve.env, curve.metric), []).append(curve)
    file = file.expanduser().absolute()
    with matplotlib.rc_context(_STYLE):
        figure = _figure(panels, _X_TITLES.get(x, x), statistic)
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(file)
    return file


def _name(curve: Curve) -> str:
    """Without its number of runs, which may differ between panels."""
    return curve.label.removesuffix(f" ({len(curve.runs)} runs)")


def _figure(panels: dict[tuple[str, str], list[Curve]], x_title: str, statistic: str) -> Any:
    from matplotlib.figure import Figure

    curves = [curve for panel in panels.values() for curve in panel]
    names, envs = list(dict.fromkeys(map(_name, curves))), {curve.env for curve in curves}
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    width, height = {1: (4.8, 3.2), 2: (3.6, 2.7)}.get(columns, (2.75, 2.0))  # three fit across a page
    labels = list(dict.fromkeys(textwrap.fill(curve.label, 65) for curve in curves))
    across = max(min(int(width * columns * 13 / (max(map(len, labels)) + 8)), len(labels)), 1)
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / across)
    size = width * columns, height * rows + 0.5 + 0.18 * legend_lines
    figure, lines = Figure(figsize=size, dpi=200, layout="constrained"), {}
    for index, ((env, metric), panel) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for curve in panel:
            lines[textwrap.fill(curve.label, 65)] = _line(axes, curve, names.index(_name(curve)))
        _scale(axes, panel, max(curve.x[-1] for curve in curves if curve.env == env))
        axes.set(ylabel=_Y_TITLES.get(metric, metric), title=env if len(envs) > 1 or len(panels) == 1 else "")
        if index >= len(panels) - columns:
            axes.set_xlabel(x_title)
    if len(envs) == 1 and len(panels) > 1:
        figure.suptitle(curves[0].env)
    counts = {min(len(curve.runs), 3) for curve in curves}
    bands = [_BANDS[statistic]] * (3 in counts) + ["mean and the range of two runs"] * (2 in counts)
    title = "Lines and bands: " * bool(bands) + ",\nor ".join(bands)
    figure.legend(
        lines.values(),
        lines,
        loc="outside lower center",
        ncols=across,
        title=title,
        title_fontsize=8,
        frameon=False,
    )
    return figure


def _line(axes: Any, curve: Curve, number: int) -> Any:
    dashes, colour = divmod(number, len(_COLOURS))
    style = {"color": _COLOURS[colour], "linestyle": ("-", "--", ":", "-.")[dashes % 4], "linewidth": 1.3}
    (line,) = axes.plot(curve.x, curve.mean, marker="o" if len(curve.x) < 5 else None, markersize=4, **style)
    if curve.interval is not None:
        axes.fill_between(curve.x, *curve.interval, color=style["color"], alpha=0.2, linewidth=0)
    return line


def _scale(axes: Any, curves: list[Curve], end: float) -> None:
    from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

    low, high = min(curve.extent[0] for curve in curves), max(curve.extent[1] for curve in curves)
    if curves[0].metric in _LOGARITHMIC and 0 < 100 * low < high:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.minorticks_off()
    elif high - low < 1e-6 * abs(high):  # a constant, but for rounding
        axes.set_ylim(*sorted((0.5 * high, 1.5 * high)))
    elif low < high:  # Student's band of a few runs can be many times as wide, and would flatten the curves
        low = max(low, -1.0) if curves[0].metric == "explained_variance" and high > 0 else low
        axes.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))
    axes.set_xlim(0, 1.02 * end or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if end >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
