"""What `agent.set` has changed in a run. run.json lists each change with the step that it was made at."""

from typing import Any

from msrl.blocks.storage.disk import DamagedError
from msrl.blocks.storage.run_folder import RunFolder


def logged_changes(run: RunFolder, steps: int) -> list[dict[str, Any]]:
    """Those up to `steps`. Later ones belong to training that a resume does again."""
    try:
        found = [{"steps": x["steps"], "set": dict(x["set"])} for x in run.info["extras"].get("changes", ())]
        return [each for each in found if each["steps"] <= steps]
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{run.path / 'run.json'} is damaged: its changes cannot be read.") from error


def changed_settings(run: RunFolder, steps: int) -> dict[str, Any]:
    """A layer to go on top of the run's config.yaml."""
    return {name: value for each in logged_changes(run, steps) for name, value in each["set"].items()}
