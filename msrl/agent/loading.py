"""Opening a run's folder again."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from msrl.agent import catalogue, forking
from msrl.agent.agent import Agent
from msrl.agent.runs.naming import Environment
from msrl.agent.runs.origin import Origin
from msrl.agent.runs.run_envs import env_changes
from msrl.agent.runs.stored import as_path, environment_title, find_checkpoint, same_source, stored_settings
from msrl.agent.runs.stored_environment import eval_env_difference, stored_spaces, with_stored_eval_env
from msrl.agent.runs.trust import require_for_run
from msrl.agent.trained_policy import PathLike, TrainedPolicy
from msrl.blocks.migrations import building_for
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
    """Only the policy of a run's folder, of its `best/`, or of one checkpoint: no buffer, no workers.

    Loading is strict but for `omit_keys` and `replace_prefix`; a warning lists what they left out.
    `cfg` changes where the policy plays: `env_kwargs`, by key, and `eval_max_steps`. It is scored in the
    run's evaluation environment, unless `eval_env`, `env` or `env_kwargs` says where.
    `trust` is as for `load`.
    """
    run, found = find_checkpoint(as_path(path, "A run's folder"), best)
    is_as_it_was = env is None and "env_kwargs" not in (cfg or {})
    require_for_run(run, trust, environment=env, model=model, eval_env=eval_env if is_as_it_was else True)
    agent_class, environment, model = _what_it_needs(run, env, model)
    for key in (key for key in cfg or {} if key not in _PLAYING):
        raise UsageError(
            f"A trained policy keeps its settings. Only {' and '.join(_PLAYING)} can change, not {key}."
        )
    stored = stored_settings(run, agent_class._trainer_class())
    window = stored.get("burn_in", 0) + (stored.get("sequence_length") or 0) if stored.get("recurrent") else 0
    small = {"n_envs": 1, "env_workers": 0, "buffer_size": _SMALL_BUFFER + window}
    layers = [stored, cfg, {key: value for key, value in small.items() if key in stored}]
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
        trainer = agent_class._build(environment, layers, run.info["seed"], model, engine, device, device_id)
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
    old = Environment(name, name, environment_title(run))
    if changes.eval_env is None and same_source(environment.name, name):
        old = with_stored_eval_env(run, old)
    origin, changes = Origin.of_checkpoint(run, found), dataclasses.replace(changes, model=model)
    agent: Agent = forking.start(agent_class, origin, old, path, changes, placement, overwrite, save_buffer)
    return agent


def _what_it_needs(run: RunFolder, env: Any, model: Any) -> tuple[type[Agent], Environment, Any]:
    info = run.info
    if ":" not in info["algorithm"] and info["algorithm"] not in catalogue.supported_algo:
        raise UsageError(
            f"{run.path} was trained with {info['algorithm']}, which is not built in. "
            "Call msrl.register_algorithm for it first."
        )
    if env is None and info["environment"] is None:
        raise UsageError(
            f"{run.path} cannot name its environment ({environment_title(run)}). "
            "Give it again: msrl.load(path, env=...), or --env file.py:Class on the command line."
        )
    model = info["extras"].get("model") if model is None else model
    if model is None and (roles := info["extras"].get("models")):
        raise UsageError(
            f"{run.path} was trained with your own model ({', '.join(roles)}). "
            "Give a new one of the same shape: msrl.load(path, model=...), or --model file.py:factory."
        )
    environment = Environment.of(info["environment"] if env is None else env, None)
    return catalogue.agent_class(info["algorithm"]), environment, model
