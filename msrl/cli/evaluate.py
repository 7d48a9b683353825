"""`msrl eval`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.options import count
from msrl.cli.output import only_json, print_json, print_table, shell_path
from msrl.errors import UsageError

_COLUMNS = {
    "mean_return": ("mean return", "{:,.2f}"),
    "std_return": ("std", "{:,.2f}"),
    "ci95": ("95% interval", "{0[0]:,.2f} to {0[1]:,.2f}"),
    "mean_length": ("length", "{:,.1f}"),
    "wins": ("wins", "{:,}"),
    "losses": ("losses", "{:,}"),
    "draws": ("draws", "{:,}"),
    "win_rate": ("win rate", "{:.1%}"),
}


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A run's folder, RUN/best, or one checkpoint set.")
    ],
    episodes: Annotated[int, count(help="Episodes for each run.")] = 20,
    seed: Annotated[int, count(help="Chooses the episodes.")] = 0,
    best: options.Best = False,
    stats: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="rewards, winrate or none. [default: rewards]")
    ] = None,
    video: Annotated[bool, typer.Option("--video", help="Film the first episode into RUN/videos.")] = False,
    env: options.Env = None,
    engine: options.Engine = None,
    device: options.Device = "CPU",
    device_id: options.DeviceId = None,
    json: options.Json = False,
) -> None:
    """Score runs in Gymnasium's own environment. Several are compared on the same episodes."""
    from msrl.agent.stored import as_path, environment_title, find_set

    found = [find_set(as_path(run, "RUN"), best) for run in runs]
    titles = {environment_title(run) for run, _ in found}
    if len(titles) > 1 and env is None:
        raise UsageError(
            f"These runs are for {' and '.join(sorted(titles))}. Choose one environment with --env."
        )

    from msrl.agent.evaluator import Evaluator
    from msrl.agent.loading import load_policy

    reports = []
    with only_json(json):
        for given, (run, checkpoint) in zip(runs, found, strict=True):
            evaluator = Evaluator(episodes=episodes, seed=seed, stats=stats or "rewards")
            player = load_policy(checkpoint.path, env, engine=engine, device=device, device_id=device_id)
            result = evaluator.run(player)
            if video:
                result = dataclasses.replace(result, videos=player.deploy(True, seed=result.seeds[0]).videos)
            reports.append(
                {
                    "run": str(given),
                    "algorithm": run.info["algorithm"],
                    "env": env or run.info["environment"],
                    "checkpoint": checkpoint.path,
                    "steps": player.steps,
                    "episodes": episodes,
                    "seed": seed,
                    "mean_return": result.eval_value,
                    **result.stats,
                    "returns": result.returns,
                    "lengths": result.lengths,
                    "videos": result.videos,
                }
            )
    for report in reports[1:]:
        report["difference"] = _difference(report["returns"], reports[0]["returns"])
    if json:
        print_json(reports[0] if len(reports) == 1 else {"runs": reports})
    else:
        _show(reports)


def _difference(returns: list[float], first: list[float]) -> dict[str, Any]:
    """From the first run, episode by episode: pairs give a narrower interval than two means do."""
    from msrl.agent.statistics import STATISTICS

    stats = STATISTICS["rewards"]()([a - b for a, b in zip(returns, first, strict=True)], [0])
    return {"mean": stats["mean_return"], "ci95": stats["ci95"]}


def _show(reports: list[dict[str, Any]]) -> None:
    first = reports[0]
    columns = {"steps": ("steps", "{:,}"), "episodes": ("episodes", "{:,}")}
    columns |= {key: column for key, column in _COLUMNS.items() if first.get(key) is not None}
    rows = [
        [each["run"], *(form.format(each[key]) for key, (_, form) in columns.items())] for each in reports
    ]
    print_table(["run", *(title for title, _ in columns.values())], rows)
    for report in reports[1:]:
        mean, interval = report["difference"]["mean"], report["difference"]["ci95"]
        spread = f" (95% interval {interval[0]:+,.2f} to {interval[1]:+,.2f})" if interval else ""
        print(f"{report['run']} against {first['run']}, on the same episodes: {mean:+,.2f}{spread}")
    for file in (file for report in reports for file in report["videos"]):
        print(f"Video: {shell_path(file)}")
