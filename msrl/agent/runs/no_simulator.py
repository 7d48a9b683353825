"""Runs that learn from logs, and have no environment."""

from pathlib import Path
from typing import Any

import gymnasium

from msrl.agent.runs.naming import Environment
from msrl.blocks.dataset import spaces_of
from msrl.blocks.envs.spaces_only import SpacesOnly
from msrl.blocks.storage.disk import DamagedError
from msrl.blocks.storage.run_folder import RunFolder

KEY = "spaces_only"  # in run.json's `extras`


def stored_stand_in(run: RunFolder) -> Environment | None:
    """None for a run that has an environment."""
    if KEY not in (extras := run.info["extras"]):
        return None
    try:
        return Environment(SpacesOnly.of_record(extras[KEY]), None, extras["environment_title"])
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise DamagedError(f"{run.path / 'run.json'} is damaged: its spaces cannot be read.") from error


def stand_in(env: Any, dataset: str | None, resumed: Path | None) -> Environment | None:
    """For an offline algorithm that was given no `env`, or one with spaces and no `step`. Otherwise None."""
    if (
        env is not None
        and getattr(env if isinstance(env, type) else type(env), "step", None) is not gymnasium.Env.step
    ):
        return None
    if resumed and RunFolder.is_at(resumed):
        return stored_stand_in(RunFolder.open(resumed))
    if dataset is None:
        return None
    made = env() if isinstance(env, type) else env
    return Environment(spaces_of(dataset, made), None, Path(dataset).name)
