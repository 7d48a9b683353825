"""`msrl eval`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.options import count
from msrl.cli.output import only_json, print_json
from msrl.errors import UsageError


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="A run's folder, RUN/best, one checkpoint, or a folder of runs."
        ),
    ],
    episodes: Annotated[int, count(help="Episodes for each run.")] = 20,
    seed: Annotated[int, count(help="Chooses the episodes.")] = 0,
    best: options.Best = False,
    stats: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="rewards, winrate or none. [default: rewards]")
    ] = None,
    video: Annotated[bool, typer.Option("--video", help="Film the first episode into RUN/videos.")] = False,
    env: options.Env = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change env_kwargs.NAME or eval_max_steps."),
    ] = None,
    engine: options.Engine = None,
    device: options.Device = "CPU",
    device_id: options.DeviceId = None,
    json: options.Json = False,
    model: options.Model = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic/--stochastic", help="Take the greedy action, or sample one.")
    ] = True,
    trust: options.Trust = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="OPPONENT", help="In a game: another run, file.py:function or random."),
    ] = None,
) -> None:
    """Score runs in Gymnasium's own environment. Several play the same episodes, and seeds are summed up."""
    from msrl.agent.runs import studies
    from msrl.agent.runs.stored import environment_title, same_source
    from msrl.cli import comparison
    from msrl.config.yaml_file import parse_assignments

    paths, found = zip(*studies.find_policies(runs, best), strict=True)
    titles = {environment_title(run) for run, _ in found}
    if len(titles) > 1 and env is None:
        raise UsageError(
            f"These runs are for {' and '.join(sorted(titles))}. Choose one environment with --env."
        )
    cfg = parse_assignments(assignments or [])

    from msrl.agent.acting.evaluator import Evaluator, episode_seeds
    from msrl.agent.loading import load_policy
    from msrl.blocks.envs.agents.games import RANDOM, names_a_function, opponent_name, require_opponent

    reports: list[dict[str, Any]] = []
    placement: Any = {"engine": engine, "device": device, "device_id": device_id, "trust": trust}
    with only_json(json):
        opponent: Any = against and opponent_name(against)
        require_opponent(opponent or RANDOM)
        if opponent and opponent != RANDOM and not names_a_function(opponent):
            opponent = load_policy(opponent, env, best=best, cfg=cfg, **placement)
        for path, (run, checkpoint) in zip(paths, found, strict=True):
            evaluator = Evaluator(
                episodes=episodes,
                seed=seed,
                stats=stats or "rewards",
                deterministic=deterministic,
                opponent=opponent,
            )
            with load_policy(checkpoint.path, env, model, cfg=cfg, **placement) as trained:
                is_game = trained.agents is not None and trained.agents.takes_turns
                if is_game and opponent:  # in the film too
                    trained._policy_envs.choose_opponent(opponent, deterministic)
                # The film comes first, so that an environment that cannot render says so at once.
                videos = (
                    trained.deploy(
                        True, seed=episode_seeds(seed, evaluator.name, 1), deterministic=deterministic
                    ).videos
                    if video
                    else []
                )
                result = evaluator.run(trained)
            scored_in = trained._environment.for_evaluation
            reports.append(
                {
                    "run": str(path),
                    "algorithm": run.info["algorithm"],
                    "env": scored_in.name if scored_in else env or run.info["environment"],
                    "env_kwargs": {} if scored_in else trained.settings.env_kwargs,
                    "checkpoint": checkpoint.path,
                    "steps": trained.steps,
                    "episodes": episodes,
                    "seed": seed,
                    "deterministic": deterministic,
                    "mean_return": result.eval_value,
                    **result.stats,
                    "returns": result.returns,
                    "lengths": result.lengths,
                    "videos": videos,
                    **({"opponent": against or trained.settings.eval_opponent} if is_game else {}),
                }
            )
    games = max(len({*zip(report["returns"], report["lengths"], strict=True)}) for report in reports)
    if deterministic and games <= 2 < episodes and hasattr(opponent, "outputs_for"):
        warnings.warn(
            "Both play greedily, so these may be the same two games over and over. Add --stochastic.",
            stacklevel=1,
        )
    first, apart = reports[0], []
    for report in reports[1:]:
        if report.get("return_of") != first.get("return_of"):
            continue  # a mean over agents and a sum, as the table shows
        if same_source(report["env"], first["env"]) and report["env_kwargs"] == first["env_kwargs"]:
            report["difference"] = comparison.difference(report["returns"], first["returns"])
        else:
            apart.append(report["run"])
    if apart:
        warnings.warn(
            f"{', '.join(apart)} played in another environment than {first['run']}, "
            "so they are not compared. Give all the same one with --env, or --set env_kwargs.NAME=VALUE.",
            stacklevel=1,
        )
    groups = comparison.over_seeds([run for run, _ in found], reports)
    if json:
        print_json(first if list(paths) == runs[:1] == runs else {"runs": reports, "groups": groups})
    else:
        comparison.show(reports, groups)
