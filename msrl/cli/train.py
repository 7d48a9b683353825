"""`msrl train`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from msrl.cli import options
from msrl.cli.options import count
from msrl.cli.output import only_json, print_json, shell_path
from msrl.errors import UsageError

if TYPE_CHECKING:
    from msrl.agent.agent import Agent, TrainResult


def command(
    algo: Annotated[
        str | None, typer.Argument(metavar="ALGO", help="A name from `msrl list`, or file.py:Class.")
    ] = None,
    env: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A Gymnasium id, or file.py:Class.")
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
) -> None:
    """Train an algorithm on an environment.

    Settings are the defaults, then the recipe if there is one, then --config, then --set.
    """
    from msrl.agent import catalogue
    from msrl.agent.device import device_name
    from msrl.blocks.envs.ids import canonical_id
    from msrl.blocks.storage.run_folder import RunFolder
    from msrl.blocks.yaml_file import parse_assignments, read_yaml

    # What can be refused without MindSpore is refused at once.
    if source is None and (algo is None or env is None):
        raise typer.BadParameter(
            f"Missing argument {'ENV' if algo else 'ALGO'}: msrl train ALGO ENV, or --from RUN."
        )
    algo = algo and (algo if ":" in algo else catalogue.algorithm_name(algo))
    env, eval_env, device = (
        env and canonical_id(env),
        eval_env and canonical_id(eval_env),
        device_name(device),
    )
    layers = [*map(read_yaml, config or []), parse_assignments(assignments or [])]
    if source is not None:
        _check_fork(source, algo, out, resume, overwrite)
        if resume and (begun := _begun(out)):  # the fork was made, and is a run like any other
            algo, env, source = begun["algorithm"], env or begun["environment"], None
            seed = begun["seed"] if seed is None else seed

    from msrl.agent import forking, loading, zoo
    from msrl.agent.first_update import FirstUpdateCheck
    from msrl.agent.runs.pacing import check_plan
    from msrl.blocks.cluster import failing_together

    def make_agent() -> "Agent":
        if source is not None:
            changes = forking.Changes(layers, env, eval_env, seed, model)
            return loading.fork_run(
                source, out, changes, (engine, device, device_id), overwrite or resume, save_buffer
            )
        more = {key: value for key, value in (("eval_env", eval_env), ("model", model)) if value is not None}
        return catalogue.agent_class(str(algo))(
            env,
            seed=seed or 0,
            exp_name=out,
            cfg=layers,
            engine=engine,
            device=device,
            device_id=device_id,
            resume=resume,
            overwrite=overwrite,
            save_buffer=save_buffer,
            recipe=recipe,
            **more,
        )

    check_plan(steps, target_return, eval_every, save_every)  # before --overwrite deletes anything
    with only_json(json), failing_together(), make_agent() as agent:
        algo, env = algo or agent.algorithm, env or agent._environment.name
        if source is not None:
            print(f"Starting from {shell_path(source)}, at step {agent.steps:,}.")
        elif not agent.steps and any(map(zoo.is_zoo, layers)):
            print("Starting from the Zoo's settings, with Stable-Baselines3's defaults and no recipe.")
        elif not agent.steps and recipe and catalogue.is_supported(env, algo):
            print(f"Starting from {algo}'s recipe for {env}; --no-recipe starts from its default settings.")
        elif not agent.steps and recipe:
            print(f"{algo} has no recipe for {env}: starting from its default settings.")
        try:
            result = agent.train(
                steps,
                [FirstUpdateCheck(agent.trainer)] if check else None,
                target_return=target_return,
                eval_every=eval_every,
                save_every=save_every,
            )
        except (KeyboardInterrupt, SystemExit):
            saved = RunFolder(agent.path).checkpoints.newest(skip_parts=["buffer"])
            print(
                f"Stopped; step {saved.extras['steps'] if saved else 0:,} is saved. "
                f"Go on with: msrl train ... --out {shell_path(agent.path)} --resume",
                file=sys.stderr,
            )
            raise
    if json:
        print_json({"algorithm": algo, "env": env, "seed": agent.seed, **dataclasses.asdict(result)})
    else:
        _summarize(result)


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


def _begun(out: str | None) -> dict[str, Any] | None:
    """The run.json of a run in `out` that has a checkpoint."""
    from msrl.blocks.storage.run_folder import RunFolder

    run = RunFolder(str(out))
    return RunFolder.open(run.path).info if run.checkpoints.names() or not run.is_untrained() else None


def _summarize(result: "TrainResult") -> None:
    line = "Reached the target return" if result.stop_reason == "target_return" else "Done"
    line += f": {result.steps:,} steps in {result.seconds:,.1f} s."
    if result.eval_return is not None and result.best_return is not None:
        earlier = "" if result.eval_steps == result.steps else f" (at step {result.eval_steps:,})"
        line += f" Last evaluation {result.eval_return:,.2f}{earlier}, best {result.best_return:,.2f}."
    print(line)
    print(f"Evaluate it with: msrl eval {shell_path(result.path)}")
