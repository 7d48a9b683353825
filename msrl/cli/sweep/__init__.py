"""`msrl sweep`. Ray and MindSpore are imported only when it runs."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from msrl.blocks import extras
from msrl.cli import options
from msrl.cli.options import count
from msrl.cli.output import only_json, print_json
from msrl.config.names import shell_path, title_of
from msrl.engine.threads import available_cores
from msrl.errors import UsageError
from msrl.jobs import ray_pool
from msrl.jobs.pool import Pool, sigterm_as_exit


def command(
    algo: Annotated[str, typer.Argument(metavar="ALGO", help="A name from `msrl list`, or file.py:Class.")],
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or file.py:Class.")],
    more_seeds: Annotated[
        list[str] | None, typer.Argument(metavar="SEED", hidden=True)
    ] = None,  # --seeds 0 1 2
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The YAML search space. [default: only seeds vary]")
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="N|LIST", help="How many, or which: 5, or 0,1,7, or 10-14. [default: 3]"),
    ] = None,
    samples: Annotated[
        int | None, count(help="Random draws for each point of the grid. [default: 8]")
    ] = None,
    sample_seed: Annotated[int, count(help="Seed of those draws.")] = 0,
    steps: Annotated[int | None, count(help="Length of a full run; it sets total_steps.")] = None,
    rounds: Annotated[
        int, count(help="Each round doubles the steps, and poor configurations stop. 1 stops none.")
    ] = 3,
    keep: Annotated[float, typer.Option(metavar="X", help="The share that goes on after a round.")] = 0.5,
    score: Annotated[
        str, typer.Option(metavar="NAME", help="last (evaluation), or mean (of all: fast learning wins).")
    ] = "last",
    config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="YAML settings, on top of the recipe.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, for every run.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sweep's folder. [default: runs/sweep-ALGO-ENV]")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the sweep in the folder, or start it.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the sweep in the folder first.")
    ] = False,
    jobs: Annotated[int | None, count(help="Runs at once. [default: as many as the cores allow]")] = None,
    cores: Annotated[int, count(help="Cores for each run.")] = 1,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster's head. [default: this machine]")
    ] = None,
    recipe: options.Recipe = True,
    engine: options.Engine = None,
    device: options.Device = "CPU",
    json: options.Json = False,
) -> None:
    """Compare settings over several seeds.

    It ends with a table, a plot and best.yaml, which `msrl train --config` takes.
    """
    from msrl.agent import catalogue
    from msrl.agent.device import device_name
    from msrl.blocks.envs.ids import canonical_id
    from msrl.cli.sweep import report
    from msrl.config.yaml_file import parse_assignments, read_yaml
    from msrl.jobs.sweep.folder import SweepFolder
    from msrl.jobs.sweep.planning import Request, parse_seeds
    from msrl.jobs.sweep.space import Space

    extras.require("matplotlib", "plot", "A sweep")
    if more_seeds and seeds is None:
        raise UsageError(f"Unexpected argument {more_seeds[0]!r}. A search space goes after --space.")
    if resume and overwrite:
        raise UsageError("Choose between resuming a sweep and overwriting it.")
    assigned = parse_assignments(assignments or [])
    if steps is not None:
        assigned["total_steps"], assigned.origins["total_steps"] = steps, "--steps"
    request = Request(
        algorithm=algo if ":" in algo else catalogue.algorithm_name(algo),
        environment=canonical_id(env),
        seeds=parse_seeds(" ".join(["3" if seeds is None else seeds, *(more_seeds or [])])),
        space=Space.read(space),
        files=[read_yaml(file) for file in config or []],
        assigned=assigned,
        samples=samples,
        sample_seed=sample_seed,
        rounds=rounds,
        keep=keep,
        score=score.lower(),
        recipe=recipe,
    )
    if jobs == 0 or cores == 0:
        raise UsageError("--jobs and --cores must be at least 1.")
    device = device_name(device)
    if address is not None:
        ray_pool.check_reachable(address)

    from msrl.engine.choice import resolve_engine

    engine = resolve_engine(engine)
    if address is None:
        pool: Any = contextlib.nullcontext(_local_pool(jobs, cores, device, engine))
    else:
        pool = ray_pool.joined(address, jobs, cores, device)
    titles = (title_of(name) for name in (request.algorithm.lower(), request.environment))
    path = out or Path("runs", re.sub(r"[^\w.-]+", "-", "-".join(["sweep", *titles])))

    with only_json(json), SweepFolder(path) as folder:
        if folder.holds_sweep() and not overwrite:
            if not resume:
                raise UsageError(
                    f"{folder.path} already holds a sweep. Go on with it (--resume), replace it "
                    "(--overwrite), or choose another folder (--out)."
                )
            folder.open(request.identity())
        else:
            folder.create(request.identity(), request.plan(try_building=address is None), overwrite)
        if folder.halving.due():
            _run(folder, pool, engine, device)
        summary = report.write(folder)
    if json:
        print_json(summary)
    else:
        report.show(summary)


def _local_pool(jobs: int | None, cores: int, device: str, engine: str) -> Pool:
    """On cards, each run has one to itself."""
    from msrl.agent.device import card_count

    at_once, cards = jobs or max(available_cores() // cores, 1), card_count(device, engine)
    return Pool(min(at_once, cards or at_once), cores, numbers_slots=cards > 1)


def _run(folder: Any, pool: Any, engine: str, device: str) -> None:
    from msrl.jobs.sweep.rounds import Rounds

    try:
        with sigterm_as_exit(), pool as opened:
            Rounds(folder, opened, engine, device).run()
    except (KeyboardInterrupt, SystemExit):
        print(
            f"Stopped. Go on with: msrl sweep ... --out {shell_path(folder.path)} --resume", file=sys.stderr
        )
        raise
