"""Starting a new run from all of an old one's state."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from msrl.agent.runs.changes import changed_settings
from msrl.agent.runs.naming import Environment, default_folder
from msrl.agent.runs.origin import Origin
from msrl.agent.runs.stored import as_path, same_source, stored_settings
from msrl.agent.runs.stored_environment import environment_record, stored_spaces
from msrl.blocks import cluster
from msrl.blocks.migrations import building_for
from msrl.config import zoo
from msrl.config.settings_warnings import schedules_under_way
from msrl.errors import UsageError, whole_number


@dataclass(frozen=True)
class Changes:
    """What the user gave for the new run. None keeps the old one's, but `model` is always new Cells."""

    cfg: Any
    env: Any
    eval_env: Any
    seed: int | None
    model: Any


def start(
    agent_class: Any,
    origin: Origin,
    old: Environment,
    path: Any,
    changes: Changes,
    placement: tuple[str | None, str, int | None],
    overwrite: bool,
    save_buffer: bool,
) -> Any:
    """The new run's agent, with its first checkpoint saved. `placement` is the engine, device and card."""
    if cluster.size() > 1:
        raise UsageError("A fork begins in one process. Several workers cannot share one.")
    folder = None if path is None else as_path(path, "A fork's folder")
    if folder and folder.resolve() == origin.run.path.resolve():
        raise UsageError(f"A fork needs a folder of its own: {folder} is the run that it comes from.")
    seed = origin.run.info["seed"] if changes.seed is None else whole_number("seed", changes.seed)
    environment, same_env = _environment(old, changes)
    trainer_class = agent_class._trainer_class()
    stored = stored_settings(origin.run, trainer_class), changed_settings(origin.run, origin.steps)
    before = trainer_class.Settings.resolve(*stored).model_dump()
    layers = zoo.read_layers(changes.cfg, trainer_class.Settings, environment)
    section = zoo.section_in(layers)
    # Arguments for one environment would mean nothing to another.
    base = before if same_env or old.name is None else before | {"env_kwargs": {}}
    built_for = stored_spaces(origin.run)
    built_for = replace(built_for, predates_checks=built_for.predates_checks and same_env)
    with building_for(built_for):
        trainer = agent_class._build(
            environment,
            [base, section.defaults if section else None, *layers],
            seed,
            changes.model,
            *placement,
        )
    try:
        origin.give_to(trainer, before, same_env)
        now = trainer.settings.model_dump()
        for text in schedules_under_way(before, now, origin.steps):
            warnings.warn(text, stacklevel=3)
        source: dict[str, Any] = {
            "run": str(origin.run.path),
            "steps": origin.steps,
            "seconds": origin.seconds,
        }
        source |= {} if same_env else {"environment": old.title}
        source |= {
            key: x for key, x in origin.run.info["extras"].items() if key in ("forked_from", "warm_starts")
        }
        source["changed"] = {key: [before[key], value] for key, value in now.items() if value != before[key]}
        extras = (
            environment_record(trainer, environment) | trainer.given_model.record() | {"forked_from": source}
        )
        extras |= built_for.for_a_fork()
        identity = {"algorithm": agent_class.algorithm, "environment": environment.name, "seed": seed}
        folder = (
            folder or default_folder(agent_class.algorithm, environment.title, seed, resume=False).absolute()
        )
        agent = agent_class.__new__(agent_class)
        agent._attach(trainer, environment, folder, identity | {"extras": extras}, save_buffer)
        _carry_env_changes(agent, origin, same_env, changes.eval_env is None, before["env_kwargs"])
        agent._manager.claim(resume=False, overwrite=overwrite)
        agent._manager.save_first_checkpoint()
    except BaseException:
        trainer.close()
        raise
    return agent


def _carry_env_changes(
    agent: Any, origin: Origin, same_env: bool, same_eval_env: bool, old_arguments: dict[str, Any]
) -> None:
    """What was set on an environment stays with it, unless the fork gives it an argument of that name."""
    arguments = agent.settings.env_kwargs
    new = {name for name, value in arguments.items() if old_arguments.get(name) != value}
    carried = {
        group: record | {"values": {name: x for name, x in record["values"].items() if name not in new}}
        for group, record in origin.env_changes.items()
        if same_env and (group == "envs" or same_eval_env)
    }
    if agent._manager.envs.restore(carried):
        agent.trainer.state_loaded()


def _environment(old: Environment, changes: Changes) -> tuple[Environment, bool]:
    """The new run's, and whether it is the old one. An evaluation environment stays only with that."""
    new = old if changes.env is None else Environment.of(changes.env, None)
    is_same = new.source is old.source or (new.name is not None and same_source(new.name, old.name))
    new = replace(new, title=old.title, for_evaluation=old.for_evaluation) if is_same else new
    return new if changes.eval_env is None else new.evaluated_in(changes.eval_env), is_same
