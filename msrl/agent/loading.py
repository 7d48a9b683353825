"""Opening a run's folder again, or a policy's file."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msrl.agent import catalogue, forking, policy_file
from msrl.agent.agent import Agent
from msrl.agent.runs.changes import changed_settings
from msrl.agent.runs.naming import Environment
from msrl.agent.runs.no_simulator import stored_stand_in
from msrl.agent.runs.origin import Origin
from msrl.agent.runs.run_envs import env_changes
from msrl.agent.runs.stored import as_path, environment_title, find_checkpoint, same_source, stored_settings
from msrl.agent.runs.stored_environment import eval_env_difference, stored_spaces, with_stored_eval_env
from msrl.agent.runs.trust import require_for_file, require_for_run
from msrl.agent.trained_policy import PathLike, TrainedPolicy
from msrl.blocks.migrations import building_for, predated_settings
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.network_file import load_model
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError

_SMALL_BUFFER = 2048  # above the largest n_step
_PLAYING = ("env_kwargs", "eval_max_steps")


def load(
    path: PathLike,
    env: Any = None,
    model: Any = None,
    *,
    engine: str | None = None,
    device: str = "CPU",
    device_id: int | None = None,
    save_buffer: bool = True,
    eval_env: Any = None,
    trust: bool = False,
) -> Agent:
    """The agent of a run's folder, at its newest intact checkpoint. Nothing is written until it trains.

    A run holds no code, so an `env`, an `eval_env` or a `model` that has no name must be given again. Code
    that it names, and that the user has never given on this machine, is imported only with `trust`.
    """
    run = RunFolder.open(as_path(path, "A run's folder"))
    require_for_run(run, trust, environment=env, model=model, eval_env=eval_env)
    agent_class, environment, model = _what_it_needs(run, env, model)
    seed, stored = run.info["seed"], stored_settings(run, agent_class._trainer_class())
    environment = with_stored_eval_env(run, environment.evaluated_in(eval_env))
    with building_for(stored_spaces(run)):
        trainer = agent_class._build(environment, [stored], seed, model, engine, device, device_id)
    agent = agent_class.__new__(agent_class)
    identity = {key: run.info[key] for key in ("algorithm", "environment", "seed", "extras")}
    try:
        agent._attach(trainer, environment, run.path, identity, save_buffer)
        agent._manager.read()
        if not (agent.steps or _is_warm(run.info["extras"])):
            raise CheckpointError(
                f"{run.path} has no trained checkpoint yet. To begin its training, make the agent again with "
                "resume=True, or give --resume."
            )
    except BaseException:
        trainer.close()
        raise
    return agent


def _is_warm(extras: Mapping[str, Any]) -> bool:
    """Whether the run, or one that it was forked from, took weights from elsewhere."""
    return "warm_starts" in extras or ("forked_from" in extras and _is_warm(extras["forked_from"]))


def load_policy(
    path: PathLike,
    env: Any = None,
    model: Any = None,
    *,
    best: bool = False,
    cfg: Mapping[str, Any] | None = None,
    omit_keys: str | Iterable[str] = (),
    replace_prefix: Mapping[str, str] | None = None,
    engine: str | None = None,
    device: str = "CPU",
    device_id: int | None = None,
    eval_env: Any = None,
    trust: bool = False,
) -> TrainedPolicy:
    """Only the policy of a saved `.zip` file, a run's folder, its `best/` or one checkpoint.

    Loading is strict but for `omit_keys` and `replace_prefix`; a warning lists what they left out.
    `cfg` changes where the policy plays: `env_kwargs`, by key, and `eval_max_steps`. It is scored in the
    run's evaluation environment, unless `eval_env`, `env` or `env_kwargs` says where.
    `trust` is as for `load`.
    """
    for key in (key for key in cfg or {} if key not in _PLAYING):
        raise UsageError(
            f"A trained policy keeps its settings. Only {' and '.join(_PLAYING)} can change, not {key}."
        )
    place = as_path(path, "A policy's file or a run's folder")
    if place.suffix.lower() == ".zip" and not place.is_dir():
        if best or omit_keys or replace_prefix:
            raise UsageError("best, omit_keys and replace_prefix are for a run's folder, and not for a file.")
        where = env if eval_env is None else eval_env
        return _from_file(place, where, model, cfg, (engine, device, device_id), trust)
    run, found = find_checkpoint(place, best)
    is_as_it_was = env is None and "env_kwargs" not in (cfg or {})
    require_for_run(run, trust, environment=env, model=model, eval_env=eval_env if is_as_it_was else True)
    agent_class, environment, model = _what_it_needs(run, env, model)
    stored = stored_settings(run, agent_class._trainer_class())
    stored.update(changed_settings(run, found.extras["steps"]))
    layers = [stored, cfg, _without_training(stored)]
    environment = environment.evaluated_in(eval_env)
    if is_as_it_was:
        environment = with_stored_eval_env(run, environment)
    elif env is None and eval_env is None and (title := run.info["extras"].get("eval_env_title")):
        warnings.warn(
            f"env_kwargs are the training environment's, so it plays there, not in {title}.", stacklevel=2
        )
    # Leaving keys out is a way to move a policy to other spaces on purpose.
    built_for = stored_spaces(run)
    with building_for(dataclasses.replace(built_for, spaces=None) if omit_keys else built_for):
        built_on = stored_stand_in(run) or environment
        trainer = agent_class._build(built_on, layers, run.info["seed"], model, engine, device, device_id)
    trainer.steering.write_inputs(found.extras["steps"])
    with contextlib.ExitStack() as release:
        release.callback(trainer.close)
        report = load_model(
            trainer.policy, found.network_file(), omit_keys=omit_keys, replace_prefix=replace_prefix
        )
        trained = TrainedPolicy(trainer, trainer.policy, environment, run.path, found.extras["steps"])
        trained._run_id, changes = run.id, env_changes(found) if is_as_it_was else {}
        if eval_env_difference(run, trainer, environment):
            changes = {key: value for key, value in changes.items() if key != "eval_envs"}
        trained._policy_envs.envs.restore(changes)
        if trainer.settings.exclusive:  # its one environment stays, for the policy to play in
            trained._release = weakref.finalize(trained, release.pop_all().close)
    if report.kept or report.unused:
        warnings.warn(str(report), stacklevel=2)
    trained.settings = type(trainer.settings).resolve(stored, cfg)
    return trained


def _without_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A layer of settings that leaves out the workers, and nearly all environments and rows of the buffer."""
    window = stored.get("burn_in", 0) + (stored.get("sequence_length") or 0) if stored.get("recurrent") else 0
    small = {"n_envs": 1, "env_workers": 0, "buffer_size": _SMALL_BUFFER + window}
    return {key: value for key, value in small.items() if key in stored}


def _from_file(file: Path, env: Any, model: Any, cfg: Any, placement: Any, trust: bool) -> TrainedPolicy:
    """It is built for its spaces alone. `env` is only where it plays."""
    with policy_file.opened(file) as (saved, weights):
        name, roles = saved.lineage.algorithm, saved.lineage.models
        require_for_file(file, name, saved.settings, trust)
        agent_class = _agent_class(file, name)
        if model is None and "policy" in roles:
            raise _needs_model(file, roles)
        fields = agent_class._trainer_class().Settings.model_fields
        stored = predated_settings(fields, saved.settings) | saved.settings
        # Hindsight would need the environment, and an offline trainer a dataset's name. Neither is used.
        unused = {"her": False, "dataset": None if agent_class._trainer_class().phases else str(file)}
        layers = [stored, cfg, _without_training(stored), {k: x for k, x in unused.items() if k in fields}]
        stand_in = Environment(saved.spaces, None, saved.environment)
        with building_for(saved.lineage.built_for):
            trainer = agent_class._build(stand_in, layers, 0, model, *placement)
        trainer.steering.write_inputs(saved.steps)
        load_model(trainer.policy, weights)
    environment = stand_in if env is None else Environment.of(env, None)
    trained = TrainedPolicy(trainer, trainer.policy, environment, file, saved.steps)
    trained.settings = type(trainer.settings).resolve(stored, cfg)
    return trained


def fork_run(
    source: PathLike,
    path: PathLike | None,
    changes: forking.Changes,
    placement: tuple[str | None, str, int | None],
    overwrite: bool,
    save_buffer: bool,
    trust: bool = False,
) -> Agent:
    """Like `Agent.fork`, from a run's folder, its `best/` or one checkpoint. The old run is never built."""
    run, found = find_checkpoint(as_path(source, "--from"))
    require_for_run(run, trust, environment=changes.env, model=changes.model, eval_env=changes.eval_env)
    agent_class, environment, model = _what_it_needs(run, changes.env, changes.model)
    name = run.info["environment"]
    old = stored_stand_in(run) or Environment(name, name, environment_title(run))
    if changes.eval_env is None and same_source(environment.name, name):
        old = with_stored_eval_env(run, old)
    origin, changes = Origin.of_checkpoint(run, found), dataclasses.replace(changes, model=model)
    agent: Agent = forking.start(agent_class, origin, old, path, changes, placement, overwrite, save_buffer)
    return agent


def _what_it_needs(run: RunFolder, env: Any, model: Any) -> tuple[type[Agent], Environment, Any]:
    info = run.info
    stand_in = stored_stand_in(run) if env is None else None
    if env is None and info["environment"] is None and not stand_in:
        raise UsageError(
            f"{run.path} cannot name its environment ({environment_title(run)}). "
            "Give it again: msrl.load(path, env=...), or --env file.py:Class on the command line."
        )
    model = info["extras"].get("model") if model is None else model
    if model is None and (roles := info["extras"].get("models")):
        raise _needs_model(run.path, roles)
    environment = stand_in or Environment.of(info["environment"] if env is None else env, None)
    return _agent_class(run.path, info["algorithm"]), environment, model


def _agent_class(path: Path, algorithm: str) -> type[Agent]:
    if ":" not in algorithm and algorithm not in catalogue.supported_algo:
        raise UsageError(
            f"{path} was trained with {algorithm}, which is not built in. "
            "Call msrl.register_algorithm for it first."
        )
    return catalogue.agent_class(algorithm)


def _needs_model(path: Path, roles: list[str]) -> UsageError:
    return UsageError(
        f"{path} was trained with your own model ({', '.join(roles)}). "
        "Give a new one of the same shape: msrl.load(path, model=...), the same in load_policy, "
        "or --model file.py:factory."
    )
