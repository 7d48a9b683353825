"""What run.json says of a run's environments: their spaces, and which one it is evaluated in."""

import contextlib
from dataclasses import replace
from typing import Any

from msrl.agent.runs import no_simulator
from msrl.agent.runs.naming import Environment
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.space_record import from_json, to_json
from msrl.blocks.migrations import StoredRun
from msrl.blocks.storage.disk import DamagedError
from msrl.blocks.storage.run_folder import RunFolder
from msrl.config.names import title_of
from msrl.errors import MsrlError, UsageError


def environment_record(trainer: Any, environment: Environment) -> dict[str, Any]:
    """For run.json's `extras`."""
    observations, actions = map(to_json, trainer.msrl.env.policy_spaces())
    record: dict[str, Any] = {"environment_title": environment.title, "task": _task(trainer.msrl.env)}
    record["spaces"] = {"observation": observations, "action": actions}
    if not trainer.msrl.env.can_play:
        record[no_simulator.KEY] = trainer.msrl.env.spaces.record()
    if given := environment.for_evaluation:
        record |= {"eval_env": given.name, "eval_env_title": given.title}
        record |= {} if given.source is None else {"eval_task": _task(trainer.msrl.eval_env)}
    return record


def _task(batch: EnvBatch) -> dict[str, Any]:
    """What tells an environment from others with its spaces, as far as that can be seen from here."""
    task: dict[str, Any] = {"max_episode_steps": batch.max_episode_steps and int(batch.max_episode_steps)}
    if not batch.can_play:
        return task
    if batch.compiled:
        return task | {"name": batch.rules.env_name}
    task |= {"name": batch.runner.name} if hasattr(batch.runner, "name") else {}
    with contextlib.suppress(MsrlError):
        given = getattr(batch.apply("get", "spec", (), {})[0], "kwargs", {})
        plain = {key: value for key, value in given.items() if type(value) in (bool, int, float, str)}
        task["arguments"] = {key: repr(value) for key, value in plain.items() if key != "render_mode"}
    return task


def stored_spaces(run: RunFolder) -> StoredRun:
    record = run.info["extras"].get("spaces")
    try:
        return StoredRun.of(
            run.info, record and (from_json(record["observation"]), from_json(record["action"]))
        )
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise DamagedError(f"{run.path / 'run.json'} is damaged: its spaces cannot be read.") from error


def with_stored_eval_env(run: RunFolder, environment: Environment) -> Environment:
    """`environment`, evaluated where the run was, unless the user has given another place."""
    name, title = map(run.info["extras"].get, ("eval_env", "eval_env_title"))
    if environment.for_evaluation is not None or (name is None and title is None):
        return environment
    if name is None:
        return replace(environment, for_evaluation=Environment(None, None, title))
    return environment.evaluated_in(name)


def require_same_task(run: RunFolder, trainer: Any, environment: Environment) -> None:
    """Before the run trains on. In another environment, its scores and its best would no longer compare."""
    task = run.info["extras"].get("task")
    faults = {
        "env": _difference(run.info["environment"], task, environment, trainer.msrl.env),
        "eval_env": eval_env_difference(run, trainer, environment),
    }
    for argument in filter(faults.get, faults):
        raise UsageError(
            f"{run.path} began with another {argument}: {faults[argument]}. Give the one that it began with, "
            f"or go on in a fork: agent.fork(path, {argument}=...), or msrl train --from RUN."
        )


def eval_env_difference(run: RunFolder, trainer: Any, environment: Environment) -> str | None:
    extras, given = run.info["extras"], environment.for_evaluation
    if given is None or given.source is None:
        return None
    if "eval_env_title" not in extras:
        return f"it has none, and here it is {given.title}"
    return _difference(extras.get("eval_env"), extras.get("eval_task"), given, trainer.msrl.eval_env)


def _difference(name: str | None, task: Any, environment: Environment, batch: EnvBatch) -> str | None:
    """A name may move to another module or file. What has no name is known by what it makes."""
    if name is not None and name == environment.name:
        return None
    if name and environment.name and title_of(name) != title_of(environment.name):
        return f"it is {name} there and {environment.name} here"
    for key, value in _task(batch).items():
        if task and task.get(key, value) != value:
            return f"its {key} is {task[key]!r} there and {value!r} here"
    return None
