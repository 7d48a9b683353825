"""`msrl train`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from msrl.algorithms import OFFLINE
from msrl.cli import options
from msrl.cli.options import count
from msrl.cli.output import only_json, print_json
from msrl.config.names import shell_path
from msrl.errors import UsageError
from msrl.jobs.training import Job, Plan

if TYPE_CHECKING:
    from msrl.agent.agent import TrainResult


def command(
    algo: Annotated[
        str | None, typer.Argument(metavar="ALGO", help="A name from `msrl list`, or file.py:Class.")
    ] = None,
    env: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A Gymnasium id, or file.py:Class. Optional offline.")
    ] = None,
    steps: Annotated[
        int | None, count(help="Stop at this many environment steps in all. [default: total_steps]")
    ] = None,
    seed: Annotated[
        int | None, count(help="Seed of the weights, the exploration and the episodes. [default: 0]")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run's folder. [default: a new one in ./runs]")
    ] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="YAML settings, on top of the recipe; or a Zoo file."),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, on top of --config.")
    ] = None,
    recipe: options.Recipe = True,
    target_return: Annotated[
        float | None, typer.Option(metavar="X", help="Stop at an evaluation with this mean return.")
    ] = None,
    patience: Annotated[int | None, count(help="Stop after this many evaluations with no gain.")] = None,
    eval_every: Annotated[
        int | None, count(help="Steps between evaluations; 0 for none. [default: total_steps/20]")
    ] = None,
    save_every: Annotated[int | None, count(help="Steps between checkpoints. [default: 15 seconds]")] = None,
    save_buffer: Annotated[bool, typer.Option(help="Keep the replay buffer, for an exact resume.")] = True,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in the folder, or start it.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the run in the folder first.")
    ] = False,
    engine: options.Engine = None,
    device: options.Device = "CPU",
    device_id: options.DeviceId = None,
    json: options.Json = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Compare the first update with eager mode, and stop if they differ."),
    ] = False,
    eval_env: Annotated[
        str | None, typer.Option(metavar="ENV", help="Evaluate in this environment: a test set, say.")
    ] = None,
    model: options.Model = None,
    source: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="RUN", help="Fork this run: begin with its state, settings, ALGO and ENV."
        ),
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="Train a run for each, such as 0-15 or 1,3,5, in DIR/seed0 and so on."
        ),
    ] = None,
    jobs: Annotated[int | None, count(help="How many of --seeds train at once. [default: the cores]")] = None,
    dataset: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A Minari id or path, to learn from or to fill the buffer."),
    ] = None,
    trust: options.Trust = False,
) -> None:
    """Train an algorithm on an environment.

    Settings are the defaults, then the recipe if there is one, then --config, then --set.
    """
    from msrl.agent import catalogue
    from msrl.agent.device import device_name
    from msrl.blocks.envs.ids import canonical_id
    from msrl.blocks.storage.run_folder import RunFolder
    from msrl.config.yaml_file import parse_assignments, read_yaml

    # What can be refused without MindSpore is refused at once.
    if source is None and (algo is None or (env is None and not _is_offline(algo))):
        raise typer.BadParameter(
            f"Missing argument {'ENV' if algo else 'ALGO'}: msrl train ALGO ENV, or --from RUN."
        )
    algo = algo and (algo if ":" in algo else catalogue.algorithm_name(algo))
    env, eval_env, device = (
        env and canonical_id(env),
        eval_env and canonical_id(eval_env),
        device_name(device),
    )
    layers: list[Any] = [*map(read_yaml, config or []), parse_assignments(assignments or [])]
    layers += [] if dataset is None else [{"dataset": dataset}]
    if source is not None:
        _check_fork(source, algo, out, resume, overwrite)
    plan = Plan(steps, target_return, eval_every, save_every, patience)
    job = Job(
        *(algo, env, seed, out, layers, plan, (engine, device, device_id)),
        recipe=recipe,
        resume=resume,
        overwrite=overwrite,
        save_buffer=save_buffer,
        check=check,
        eval_env=eval_env,
        model=model,
        source=source,
        trust=trust,
    )
    if seeds is not None:
        from msrl.cli.seeds import train_seeds

        return train_seeds(job, seeds, jobs, json)
    if jobs is not None:
        raise UsageError("--jobs says how many of --seeds train at once, so it needs those.")
    job = job.continued()

    from msrl.blocks.cluster import failing_together

    with only_json(json), failing_together(), job.agent() as agent:
        if beginning := job.beginning(agent):
            print(beginning)
        try:
            result = job.train(agent)
        except (KeyboardInterrupt, SystemExit):
            saved = RunFolder(agent.path).checkpoints.newest(skip_parts=["buffer"])
            print(
                f"Stopped; step {saved.extras['steps'] if saved else 0:,} is saved. "
                f"Go on with: msrl train ... --out {shell_path(agent.path)} --resume",
                file=sys.stderr,
            )
            raise
    if json:
        print_json(job.report(agent, result))
    else:
        _summarize(result, agent.trainer.msrl.eval_env.can_play)


def _is_offline(algo: str) -> bool:
    """Whether it may be, for an algorithm of the user's."""
    return ":" in algo or algo.upper() in OFFLINE


def _check_fork(source: Path, algo: str | None, out: str | None, resume: bool, overwrite: bool) -> None:
    from msrl.agent.runs.stored import find_checkpoint, same_source
    from msrl.blocks.envs.ids import canonical_id

    run, _ = find_checkpoint(source.expanduser().absolute())
    if algo and not same_source(canonical_id(algo) if ":" in algo else algo, run.info["algorithm"]):
        raise UsageError(
            f"{run.path} was trained with {run.info['algorithm']}, and a fork keeps that, not {algo}."
        )
    if resume and (overwrite or out is None):
        raise UsageError("With --from, --resume needs --out, and goes without --overwrite.")


def _summarize(result: "TrainResult", can_play: bool) -> None:
    reasons = {"target_return": "Reached the target return", "patience": "Stopped for lack of gain"}
    line = reasons.get(result.stop_reason, "Done")
    line += f": {result.steps:,} steps in {result.seconds:,.1f} s."
    if result.eval_return is not None and result.best_return is not None:
        earlier = "" if result.eval_steps == result.steps else f" (at step {result.eval_steps:,})"
        line += f" Last evaluation {result.eval_return:,.2f}{earlier}, best {result.best_return:,.2f}."
    if result.held_out_loss is not None:
        line += f" Loss on the held-out episodes {result.held_out_loss:,.4g}."
    print(line)
    print(f"Evaluate it with: msrl eval {shell_path(result.path)}" + " --env ENV" * (not can_play))
