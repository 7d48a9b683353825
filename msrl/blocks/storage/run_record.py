"""A trainer's progress in a run's folder: saving it, and going on from it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.schema import Schema
from msrl.blocks.state import named_state
from msrl.blocks.storage.checkpoints import Checkpoint, Parts
from msrl.blocks.storage.disk import CheckpointError, warn
from msrl.blocks.storage.metrics import MetricsLog
from msrl.blocks.storage.run_folder import RunFolder
from msrl.errors import UsageError

BUFFER_PREFIX = "msrl.buffer."
_ENVIRONMENTS = "environments"
_CHECKPOINTS_KEPT = 2
COLUMNS = ("episode", "steps", "seconds", "loss", "return", "eval_return")


def state_parts(trainer: nn.Cell, buffer: bool) -> Parts:
    """All of a trainer's state, by the file of a checkpoint that holds it."""
    state = named_state(trainer)
    parts = {"state": {key: value for key, value in state.items() if not key.startswith(BUFFER_PREFIX)}}
    if buffer and len(parts["state"]) < len(state):
        parts["buffer"] = {key: value for key, value in state.items() if key not in parts["state"]}
    return parts


def saved_parts(trainer: nn.Cell, buffer: bool) -> Parts:
    """`state_parts`, with the state that compiled environments keep in Python's objects."""
    env, parts = _environments(trainer), dict(state_parts(trainer, buffer))
    if env is not None and (saved := env.saved_state()):
        parts[_ENVIRONMENTS] = {"json": Tensor(np.frombuffer(saved, np.uint8).copy())}
    return parts


def saved_environments(checkpoint: Checkpoint) -> bytes | None:
    return checkpoint.arrays(_ENVIRONMENTS)["json"].tobytes() if _ENVIRONMENTS in checkpoint.parts else None


def _environments(trainer: nn.Cell) -> EnvBatch | None:
    env = getattr(getattr(trainer, "msrl", None), "env", None)
    return env if isinstance(env, EnvBatch) else None


def added_fields(trainer: nn.Cell) -> list[str]:
    schema = getattr(getattr(trainer, "msrl", None), "schema", None)
    return list(map(str, schema.added)) if isinstance(schema, Schema) else []


def load_state(trainer: nn.Cell, checkpoint: Checkpoint, *, buffer: bool = True) -> None:
    """Put a trainer where a checkpoint was saved. It needs no lock; an evaluation passes `buffer=False`."""
    buffer = buffer and "buffer" in checkpoint.parts
    there, here = checkpoint.extras.get("fields"), added_fields(trainer)
    if buffer and there not in (None, here):  # two fields of one size would change places unnoticed
        raise CheckpointError(
            f"The steps in {checkpoint.path} have the fields ({'; '.join(there or ())}), and this trainer's "
            f"have ({'; '.join(here)}). Use the algorithm that it was saved with."
        )
    # Each evaluation starts afresh, so a run may go on with another environment for them.
    checkpoint.load(state_parts(trainer, buffer), optional=getattr(trainer, "evaluation_keys", ()))
    trainer.episodes_done = checkpoint.episode
    if (env := _environments(trainer)) is not None:
        env.restore_state(saved_environments(checkpoint), has_trained=checkpoint.episode > 0)
    if hasattr(trainer, "state_loaded"):
        trainer.state_loaded()


class RunRecord:
    """Joins a Trainer to a RunFolder, which it locks. Making one restores the newest intact checkpoint.

    The folder is then as it was when that was saved: later metrics are cut, and later best ones retired.
    `columns` are metrics beyond COLUMNS. `extras` is JSON of the caller's, kept with each checkpoint, and
    `gather` gives those of its entries that are to be read at the moment of saving.
    """

    def __init__(
        self, run: RunFolder, trainer: nn.Cell, *, columns: Sequence[str] = (), save_buffer: bool = True
    ) -> None:
        run.lock()
        self.run, self.trainer, self.save_buffer = run, trainer, save_buffer
        self.restored = run.checkpoints.newest()
        saved = self.restored.extras if self.restored else {}
        if self.restored:
            self._restore(self.restored)
        self.episode: int = trainer.episodes_done
        self.steps: int = saved.get("steps", 0)
        self.seconds: float = saved.get("seconds", 0.0)
        self.best_score: float | None = saved.get("best_score")
        self.extras: dict[str, Any] = dict(saved.get("extras", {}))
        self.gather: Callable[[], Mapping[str, Any]] = dict
        self._best: str | None = saved.get("best")
        self._saved = self._moment() if self.restored else None
        self.metrics = MetricsLog(run, run.id, (*COLUMNS, *columns), saved.get("metrics"), ["eval_return"])
        self._retire_later_checkpoints()
        if self._best is not None and self._best not in run.best.names():
            warn(f"{run.best.path / self._best} is gone, so the next evaluation becomes the best.")
            self._best = self.best_score = None

    def _restore(self, checkpoint: Checkpoint) -> None:
        load_state(self.trainer, checkpoint)

    def _moment(self) -> tuple[int, str | None, str]:
        return self.episode, self._best, json.dumps(self.extras)

    def _retire_later_checkpoints(self) -> None:
        checkpoints, best = self.run.checkpoints, self.run.best
        for name in checkpoints.names():
            if self.restored and int(name) > int(self.restored.path.name):
                warn(f"The damaged checkpoint is kept as {checkpoints.retire(name, 'damaged')}.")
        # These scores come from episodes that will run again. With host environments they may not recur.
        for name in best.names():
            if int(name) > int(self._best or 0):
                best.retire(name, "undone")

    def offer_best(self, score: float) -> None:
        """Keep the trainer's present state, without the buffer, if `score` beats the best so far."""
        if not math.isfinite(score) or (self.best_score is not None and score <= self.best_score):
            return
        self._check_locked()
        self._gather()
        extras = {"score": float(score), "steps": self.steps, "extras": self.extras}
        networks, parts = self.trainer.trainable_variables(), saved_parts(self.trainer, buffer=False)
        self._best = self.run.best.save(self.episode, networks, parts, extras).path.name
        self.best_score = float(score)
        self._prune_best()

    def _gather(self) -> None:
        self.extras.update(
            {key: value for key, value in self.gather().items() if value or key in self.extras}
        )

    def is_saved(self) -> bool:
        self._gather()
        return self._saved == self._moment()

    def save(self) -> None:
        """Add a checkpoint, unless the newest is up to date, and only then remove the oldest."""
        if self.is_saved():
            return
        self._check_locked()
        extras: Mapping[str, Any] = {
            "steps": self.steps,
            "seconds": self.seconds,
            "best": self._best,
            "best_score": self.best_score,
            "metrics": self.metrics.sync(),
            "fields": added_fields(self.trainer),
            "extras": self.extras,
        }
        checkpoints, parts = self.run.checkpoints, saved_parts(self.trainer, self.save_buffer)
        checkpoints.save(self.episode, self.trainer.trainable_variables(), parts, extras)
        self._saved = self._moment()
        checkpoints.remove(checkpoints.names()[:-_CHECKPOINTS_KEPT])
        self._prune_best()

    def _prune_best(self) -> None:
        """Keep the best checkpoint of now, and that of every checkpoint that a resume could go back to."""
        needed = {self._best, *(each.extras.get("best") for each in self.run.checkpoints.readable())}
        self.run.best.remove([name for name in self.run.best.names() if name not in needed])

    def _check_locked(self) -> None:
        if not self.run.locked:
            raise UsageError(f"{self.run.path} was closed. Make a new RunRecord to go on with it.")
