"""Keeping an agent and its run's folder in step, although the folder is locked only while it trains."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from msrl.agent.runs.changes import changed_settings, logged_changes
from msrl.agent.runs.origin import Origin
from msrl.agent.runs.run_envs import ENV_CHANGES, RunEnvs, env_changes
from msrl.agent.runs.stored import find_checkpoint, open_run
from msrl.agent.runs.stored_environment import require_same_task
from msrl.blocks import cluster
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.metrics import Row
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord, load_state
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.run import MetricsCallback

_COLUMNS = ("episodes_ended", "length", "updates")  # the fourth result of an Algorithm's episode


class Metrics(MetricsCallback):
    """Leaves return and length empty until an episode has ended: 0 is a perfect score in some tasks."""

    def __init__(self, record: RunRecord, is_eager: bool) -> None:
        super().__init__(record)
        self._is_eager = is_eager

    def _results(self, params: CallbackParam) -> Row:
        ended, length, updates = params.others
        if (loss := params.metrics.get("held_out_loss")) is not None:
            self.record.extras["held_out_loss"] = loss
        # Uncompiled, a learner names its values only at its first update.
        self.record.metrics.awaits_columns = self._is_eager and not updates
        total, length = (params.total_rewards, length) if length else (None, None)
        return params.loss, total, params.eval_result, ended, length, updates


class RunManager:
    """`identity` is what `RunFolder.create` takes to tell this run from another."""

    record_class = RunRecord

    def __init__(
        self, path: Path, trainer: Any, envs: RunEnvs, identity: dict[str, Any], save_buffer: bool
    ) -> None:
        self.run, self.trainer, self.save_buffer = RunFolder(path), trainer, save_buffer
        self.envs = envs
        self._identity = {**identity, "settings": trainer.settings.model_dump()}
        self._record: RunRecord | None = None
        self._left: Any = None  # the folder as the record left it
        self._held: int | None = 0  # the episode of the trainer's checkpoint; None after an error
        self._warm_starts: list[dict[str, Any]] = []  # since the last training
        self._changes: list[dict[str, Any]] = []  # by callbacks, since the last checkpoint

    def _create(self, **how: Any) -> RunFolder:
        """`may_change` has settings that change neither what is learnt, nor the state's layout."""
        may_change = ["env_workers", "tracker", *self.trainer.may_change]
        if self.trainer.msrl.eval_env.max_episode_steps or not RunFolder(self.run.path).best.names():
            may_change.append("eval_max_steps")  # otherwise it is part of the yardstick for `best`
        return RunFolder.create(self.run.path, **self._identity, may_change=may_change, **how)

    def claim(self, resume: bool, overwrite: bool) -> None:
        """Make the folder, or find that it may be used."""
        self.run = self._create(resume=resume, overwrite=overwrite, replace_untrained=True)
        self.run.close()

    def read(self) -> None:
        """Put the trainer at the newest checkpoint. Its buffer waits until it trains."""
        self._require_checkpoints()
        newest = self.run.checkpoints.newest(skip_parts=["buffer"])
        if newest:
            self.envs.restore(env_changes(newest))
            load_state(self.trainer, newest, buffer=False)
            self._held = newest.episode
        self.trainer.steering.adopt(changed_settings(self.run, self.trainer.steps))

    def change_settings(self, values: dict[str, Any]) -> None:
        """Between two trainings, the folder gets the change at once, for the step that the next begins at."""
        steering = self.trainer.steering
        if self.run.locked or cluster.rank():
            self._changes.append({"steps": self.trainer.steps, "set": values})
            steering.adopt(steering.changes | values)
            return
        with self.opened() as run:
            run.lock()
            newest = run.checkpoints.newest(skip_parts=["buffer"])
            steps = newest.extras["steps"] if newest else self.trainer.steps
            run.note(changes=[*logged_changes(run, steps), {"steps": steps, "set": values}])
        self.run.info = run.info
        steering.adopt(changed_settings(run, steps))

    def _note_changes(self) -> None:
        if self._changes and self.run.locked:
            self.run.note(changes=[*self.run.info["extras"].get("changes", ()), *self._changes])
        self._changes = []

    def _before_saving(self) -> dict[str, Any]:
        self._note_changes()
        return {ENV_CHANGES: self.envs.record()}

    def _go_back_to_changes_at(self, steps: int) -> None:
        if (kept := logged_changes(self.run, steps)) != self.run.info["extras"].get("changes", []):
            self.run.note(changes=kept)
        self._changes = []
        self.trainer.steering.adopt(changed_settings(self.run, steps))

    def opened(self) -> RunFolder:
        """The folder as it is now, which must still hold this run."""
        return open_run(self.run.path, self.run.id)

    def origin(self, buffer_was_freed: bool) -> Origin:
        """Where a fork would begin: where training would go on."""
        self._note_changes()
        run = self.opened()
        if self._held is None and not self.run.locked:  # an error left the trainer in the middle of a call
            return Origin.of_checkpoint(*find_checkpoint(run.path))
        holds_buffer = self.run.locked or (self._record is not None and not buffer_was_freed)
        if self._warm_starts:  # which run.json gets only at the next training
            run.info["extras"]["warm_starts"] = [
                *run.info["extras"].get("warm_starts", ()),
                *self._warm_starts,
            ]
        return Origin.of_trainer(run, self.trainer, holds_buffer, self.envs)

    def save_first_checkpoint(self) -> None:
        with self.training():
            pass

    def weights_loaded(self, source: dict[str, Any]) -> None:
        """The policy has weights from elsewhere, which the next training keeps, whatever else it restores."""
        self._warm_starts.append(source)
        self.trainer.networks_loaded()

    def require_same_task(self) -> None:
        """Before training, and on every worker."""
        self.envs.require()
        if self.run.info:
            require_same_task(self.run, self.trainer, self.envs.environment)

    @contextmanager
    def training(self) -> Iterator[RunRecord]:
        """Hold the lock. The trainer goes back to the folder's newest checkpoint if it is not there."""
        try:
            record = self._lock()
            self._record = self._held = None
            self.envs.settle()
            self._note_warm_starts()
            yield record
            self._note_warm_starts()  # by a callback
            self._record, self._held, self._left = record, record.episode, self._fingerprint()
            self.envs.settle()
        except BaseException:
            if self._held is None:  # what callbacks have set goes back with the checkpoint
                self.envs.settle()
            raise
        finally:
            self.run.close()

    def _note_warm_starts(self) -> None:
        if self._warm_starts:
            self.run.note(warm_starts=[*self.run.info["extras"].get("warm_starts", ()), *self._warm_starts])
            self._warm_starts = []

    def train(self, callbacks: list[Callback]) -> None:
        """Within `training`: run episodes until a callback stops them."""
        self.trainer.train(MAX_STEPS, callbacks)

    def announce(self, result: dict[str, Any]) -> None:
        """Tell the other workers, where there are any, how training ended."""

    def _require_checkpoints(self) -> None:
        """Without one, a run that has trained would go on with untrained weights."""
        if self.run.checkpoints.names():
            return
        if not self.run.is_untrained():
            raise CheckpointError(
                f"{self.run.path} has trained, but its checkpoints are gone, so it cannot go on. "
                "Start a run in another folder, where load_weights can take this one's best/, "
                "or replace it (--overwrite, overwrite=True)."
            )
        source = self.run.info["extras"].get("forked_from")
        if source and self.trainer.steps < source["steps"]:
            raise CheckpointError(
                f"{self.run.path} was cut off while being forked from {source['run']}. Fork it again."
            )

    def _require_own_folder(self) -> None:
        """A trainer that holds all its state can do without a folder. A new one takes any unused run."""
        is_new = not self.trainer.steps
        if RunFolder.is_at(self.run.path):
            if not (is_new and RunFolder.open(self.run.path).is_untrained()):
                self.opened()
        elif not is_new and self._record is None:
            raise CheckpointError(
                f"{self.run.path} was moved or deleted. Open it where it is with msrl.load."
            )

    def _lock(self) -> RunRecord:
        self._require_own_folder()
        if self._record is not None and RunFolder.is_at(self.run.path):
            self.run.lock()
            # The trainer holds all that a checkpoint does, so it can go on after they were deleted.
            untouched = self._fingerprint() in (self._left, (*self._left[:-1], []))
            if untouched and self._record.steps == self.trainer.steps:
                return self._record
            self.run.close()
        self.run = self._create(resume=True)
        self._require_checkpoints()
        steps, source = self.trainer.steps, self.run.info["extras"].get("forked_from")
        weights = [(p, p.asnumpy().copy()) for p in named_state(self.trainer.policy).values()]
        record = self.record_class(self.run, self.trainer, columns=_COLUMNS, save_buffer=self.save_buffer)
        record.gather = self._before_saving
        self._go_back_to_changes_at(self.trainer.steps)
        if record.restored is None:
            # A first checkpoint gives an error something to go back to, and keeps a warm start's weights.
            record.steps, record.seconds = steps, source["seconds"] if source else record.seconds
            record.save()
            return record
        if self.envs.restore(env_changes(record.restored)):
            self.trainer.state_loaded()
        in_step = record.episode == self._held and record.steps == steps
        changed = not all(np.array_equal(parameter.asnumpy(), value) for parameter, value in weights)
        if changed and (in_step or self._warm_starts):  # by the user, since they were read
            for parameter, value in weights:
                write(parameter, value)
            self.trainer.networks_loaded()
        if not in_step and self._held is not None:
            warnings.warn(
                f"The newest intact checkpoint in {self.run.path} is from step {record.steps:,}, and this "
                f"agent was at step {steps:,}. Going on from the checkpoint.",
                stacklevel=5,
            )
        return record

    def _fingerprint(self) -> Any:
        files = (self.run.config_path, self.run.metrics_path)
        stats = [file.stat() for file in files if file.exists()]
        return (
            [(s.st_size, s.st_mtime_ns) for s in stats],
            self.run.best.names(),
            self.run.checkpoints.names(),
        )
