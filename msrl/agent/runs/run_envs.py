"""A run's two groups of environments, and the changes to them that its checkpoints hold."""

from collections.abc import Mapping
from typing import Any

from msrl.agent.runs.env_group import EnvGroup
from msrl.agent.runs.naming import Environment
from msrl.blocks.envs.host.layers import is_instance
from msrl.blocks.storage.checkpoints import Checkpoint

ENV_CHANGES = "env_changes"  # their key in a RunRecord's `extras`


def env_changes(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return dict(checkpoint.extras.get("extras", {}).get(ENV_CHANGES, {}))


class RunEnvs:
    def __init__(self, trainer: Any, environment: Environment) -> None:
        given, refusal = environment.for_evaluation, None
        if given is not None and given.source is None:
            refusal = (
                f"This run is evaluated in an environment that it cannot name ({given.title}). Give it "
                "again as eval_env=. On the command line, that is --eval-env to train and --env to evaluate."
            )
        self.environment = environment
        self.training = EnvGroup(trainer.msrl.env, "envs")
        self.evaluation = EnvGroup(trainer.msrl.eval_env, "eval_envs", refusal)
        self._groups = {"envs": self.training, "eval_envs": self.evaluation}

    def record(self) -> dict[str, Any]:
        if self.environment.for_evaluation is None and is_instance(self.environment.source):
            # Training changes the user's instance itself, and a later evaluation begins as a copy of that.
            self.evaluation.pin((self.training.record() or {}).get("values", ()))
        return {name: record for name, group in self._groups.items() if (record := group.record())}

    def restore(self, record: Mapping[str, Any]) -> bool:
        """Returns whether the training environments changed, so that their episodes must begin anew."""
        self.evaluation.restore(record.get("eval_envs"))
        return self.training.restore(record.get("envs"))

    def settle(self) -> None:
        for group in self._groups.values():
            group.settle()

    def require(self) -> None:
        for group in self._groups.values():
            group.require()
