"""What run.json says of a run's environments: their spaces, and which one it is evaluated in."""

import warnings
from typing import Any

from msrl.agent.runs.naming import Environment
from msrl.agent.runs.stored import same_source
from msrl.blocks.bounds import is_wide
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.space_record import StoredRun, from_json, in_order_of, to_json
from msrl.blocks.storage.disk import DamagedError
from msrl.blocks.storage.run_folder import RunFolder


def environment_record(trainer: Any, environment: Environment) -> dict[str, Any]:
    """For run.json's `extras`."""
    observations, actions = map(to_json, trainer.msrl.env.policy_spaces())
    record: dict[str, Any] = {"environment_title": environment.title}
    record["spaces"] = {"observation": observations, "action": actions}
    if given := environment.for_evaluation:
        record |= {"eval_env": given.name, "eval_env_title": given.title}
    return record


def stored_spaces(run: RunFolder) -> StoredRun:
    record = run.info["extras"].get("spaces")
    try:
        return StoredRun(record and (from_json(record["observation"]), from_json(record["action"])))
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise DamagedError(f"{run.path / 'run.json'} is damaged: its spaces cannot be read.") from error


def with_stored_eval_env(run: RunFolder, environment: Environment) -> Environment:
    """`environment`, evaluated where the run was, unless the user has given another place."""
    extras, given = run.info["extras"], environment.for_evaluation
    name, title = extras.get("eval_env"), extras.get("eval_env_title")
    if given is None and name is not None:
        return environment.evaluated_in(name)
    if given is None and title is not None:
        _warn(
            f"{run.path} was evaluated in an environment that it cannot name ({title}). Give it again as "
            "eval_env=, or scores will be those of the training environment."
        )
    elif given is not None and (title is None or (name and given.name and not same_source(name, given.name))):
        _warn(
            f"{run.path} was evaluated in {title or 'its training environment'}. Its earlier scores, and its "
            f"best, do not compare with those in {given.title}."
        )
    return environment


def warn_of_other_meaning(run: RunFolder, trainer: Any) -> None:
    """For a warm start, whose weights would meet the parts of a Dict in other places, or other units."""
    own = trainer.msrl.env.policy_spaces()
    for there, here in zip(stored_spaces(run).spaces or own, own, strict=True):
        if to_json(in_order_of(here, there)) != to_json(here):
            _warn(f"{run.path} was trained with {there}, and here the keys come in another order: {here}.")
    actions, old, new = (
        trainer.msrl.env.action_spec,
        run.settings().get("action_limit"),
        trainer.settings.action_limit,
    )
    if (
        actions.kind in ("continuous", "mixed")
        and old != new
        and (is_wide(actions.low, actions.high).any() or {old, new} != {None, "auto"})
    ):
        _warn(f"{run.path} was trained with action_limit={old}, and here it is {new}. Actions may differ.")


def _warn(text: str) -> None:
    warnings.warn(text, EnvWarning, stacklevel=4)
