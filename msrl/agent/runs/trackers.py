"""Copies a run's metrics to Weights & Biases or MLflow. Their own variables say where to."""

import os
import time
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from msrl.blocks import extras
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import UsageError, first_line

_PROJECT = "msrl"  # unless the client's variables name another


class _Wandb:
    """Logs to the program's own `wandb.run` if there is one, as in a sweep, and then leaves it open."""

    def __init__(self, wandb: Any, run: RunFolder, config: Mapping[str, Any]) -> None:
        self.is_own = wandb.run is None
        self.run = wandb.run or wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.path.name),
            id=run.id,
            resume="allow",
        )
        self.run.config.update(dict(config), allow_val_change=True)
        self.run.define_metric("*", step_metric="steps")  # its own step could not go back for a resume

    def log(self, steps: int, values: Mapping[str, float]) -> None:
        self.run.log({"steps": steps, **values})

    def finish(self, has_failed: bool) -> None:
        if self.is_own:
            self.run.finish(exit_code=int(has_failed))


class _Mlflow:
    """Logs to the program's own active run if there is one, and then leaves it open."""

    def __init__(self, mlflow: Any, run: RunFolder, config: Mapping[str, Any]) -> None:
        self.entities, self.client, active = mlflow.entities, mlflow.MlflowClient(), mlflow.active_run()
        self.is_own, found = active is None, active or self._own_run(run)
        self.id = found.info.run_id
        new = [self.entities.Param(key, str(x)) for key, x in config.items() if key not in found.data.params]
        self.client.log_batch(self.id, params=new)

    def _own_run(self, run: RunFolder) -> Any:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self.client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self.client.create_experiment(name)
        for earlier in self.client.search_runs([experiment], f"tags.msrl_id = '{run.id}'"):
            self.client.update_run(earlier.info.run_id, status="RUNNING")
            return earlier
        return self.client.create_run(experiment, tags={"msrl_id": run.id}, run_name=run.path.name)

    def log(self, steps: int, values: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            self.id, [self.entities.Metric(key, x, now, steps) for key, x in values.items()]
        )

    def finish(self, has_failed: bool) -> None:
        if self.is_own:
            self.client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


def client_for(name: str) -> Any:
    return extras.require(name, name, f"tracker={name}")


class Tracking(Callback):
    """Sends the points that TensorBoard gets. A resumed run goes on in the same run of the tracker's."""

    def __init__(self, record: RunRecord, name: str) -> None:
        self.record, self.name = record, name
        self._tracker: Any = None

    def begin(self, params: CallbackParam) -> None:
        run, client = self.record.run, client_for(self.name)
        config = {key: run.info[key] for key in ("algorithm", "environment", "seed")}
        config |= self.record.trainer.settings.model_dump(mode="json")
        try:
            self._tracker = {"wandb": _Wandb, "mlflow": _Mlflow}[self.name](client, run, config)
        except Exception as error:
            raise UsageError(f"tracker={self.name} cannot begin: {first_line(error)}") from error
        self.record.metrics.listener = lambda *point: self._tell("log", *point)

    def _tell(self, method: str, *arguments: Any) -> None:
        """A tracker that fails must not end the training, whose metrics are in the run's folder."""
        try:
            getattr(self._tracker, method)(*arguments)
        except Exception as error:
            self.record.metrics.listener = None
            text = f"{self.name} failed, and gets no more of this training: {first_line(error)}"
            warnings.warn(text, stacklevel=1)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.record.metrics.listener = None
        if self._tracker:
            self._tell("finish", isinstance(error, Exception))
