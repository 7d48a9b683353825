"""The offline loop: learn from a dataset alone. A step is an update, and an environment only evaluates."""

from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import Field

from msrl.algorithms.base import Algorithm
from msrl.algorithms.parts import Setup
from msrl.algorithms.settings import AlgorithmSettings, CriticLayerSettings
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.dataset import Dataset
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.migrations import stored_run
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real, Widths
from msrl.blocks.state import clear, increase, snapshot, write, zeros
from msrl.engine.jit import jit
from msrl.errors import UsageError
from msrl.trainer.collector import Counts, Report
from msrl.trainer.datasets import DatasetSettings, fill_buffer, fill_rows, open_dataset
from msrl.trainer.handler import MSRL

_UPDATES_IN_CALL = 250
_MOST_HELD_OUT_ROWS = 1024  # that are scored after each call


class OfflineSettings(DatasetSettings, AlgorithmSettings):
    replays: ClassVar[bool] = True
    n_envs: Count = Field(1, ge=1, le=1, description="No environment is stepped, except in an evaluation")
    batch_size: Count = Field(256, ge=1, le=1 << 20, description="Transitions in an update")
    net_arch: Widths = Field((128, 128), description="Widths of the hidden layers")
    normalize_observations: bool = Field(
        True, description="Standardise observations by the dataset's statistics"
    )
    held_out: Real = Field(
        0.0, ge=0, le=0.5, description="Share of episodes that are only scored; 0.1 without an environment"
    )

    @classmethod
    def _implied(cls, layer: Any) -> dict[str, Any]:
        return {"normalize_observations": False} if layer.get("scale_observations") in (True, "true") else {}

    def defaults_for(self, env: Any, model: Any) -> dict[str, Any]:
        return {} if env.can_play else {"held_out": 0.1}

    def rows_in_update(self) -> int:
        return self.batch_size


class OfflineValueSettings(CriticLayerSettings, OfflineSettings):
    normalize_rewards: bool = Field(True, description="Scale rewards by the spread of the dataset's returns")
    n_step: Count = Field(1, ge=1, le=1024, description="Rewards summed before bootstrapping")
    tau: Real = Field(0.005, gt=0, le=1, description="Share of the way that a target network moves")


class HeldOut(ReplayBuffer):
    """The steps that are not learnt from. `scored` are the rows that stand for them."""

    def __init__(self, env: EnvBatch, dataset: Dataset, random: RandomStream, **how: Any) -> None:
        count = min(dataset.steps, _MOST_HELD_OUT_ROWS)
        super().__init__(env, dataset.steps, count, random, **how)
        self.dataset = dataset
        self.scored = Tensor(np.random.default_rng(0).permutation(dataset.steps)[:count], ms.int32)


class DatasetBuffer(ReplayBuffer):
    """No checkpoint holds it: each process reads the dataset when it begins to train.

    A stored policy can be used where its dataset is not, so the error of that waits in `failure`.
    """

    is_unstored = True

    def __init__(self, env: EnvBatch, setup: Setup) -> None:
        s, dataset, held, failure = setup.settings, None, None, None
        how: Any = {"gamma": s.gamma, "n_step": s.n_step}
        try:
            dataset, held = open_dataset(env, s).split(s.held_out)
            what = f"The dataset {s.dataset}, with {dataset.steps:,} steps,"
            super().__init__(env, dataset.steps, s.batch_size, setup.random("replay"), what=what, **how)
        except UsageError as error:
            if stored_run.get() is None:
                raise
            failure = error
            super().__init__(env, 1, s.batch_size, setup.random("replay"), **how)
        self.dataset, self.failure = dataset, failure
        self.held_out = held and HeldOut(env, held, setup.random("held out"), **how)


class OfflineTrainer(Algorithm):
    """A call is a few hundred updates. It reports no episodes."""

    phases = ()
    may_change = ("dataset",)  # it may have moved; its checksum tells whether it is the same

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        if setup.settings.dataset is None:
            raise UsageError(
                f"{cls.__name__.removesuffix('Trainer')} learns from a dataset. "
                "Give its Minari id or its path, as dataset= or --dataset."
            )
        return DatasetBuffer(env, setup)

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        super().__init__(msrl, engine)
        self.sampling = msrl.buffer.random
        self.checksum = zeros((2,), np.int32)  # the dataset's steps, and their CRC
        self._read_checksum: list[int] | None = None

    def _episode_from_python(self) -> Report:
        self._read_dataset()
        return self._compiled_episode()

    def _read_dataset(self) -> None:
        buffer, stored = self.msrl.buffer, self.checksum.asnumpy().tolist()
        if buffer.failure:
            raise UsageError(f"{buffer.failure} If the dataset has moved, resume with dataset= or --dataset.")
        # A trainer that went back to its first checkpoint has lost the dataset's statistics too.
        if self._read_checksum is None or not any(stored):
            buffer.free_memory()
            buffer.dataset.is_in_use = any(stored)
            self._read_checksum = [buffer.dataset.steps, fill_buffer(self, buffer.dataset) >> 1]
            if (held := buffer.held_out) is not None:
                held.free_memory()
                held.dataset.is_in_use = any(stored)
                fill_rows(self, held.dataset, held)
        if any(stored) and stored != self._read_checksum:
            raise UsageError(
                f"The dataset {self.settings.dataset} has other steps than this run began with. "
                "To go on with these, fork the run, and give the fork the dataset under another name."
            )
        if not any(stored):
            write(self.checksum, self._read_checksum)

    @jit
    def _compiled_episode(self) -> Report:
        commander = self.msrl.actor.commander
        clear(self.call_steps)
        self.update_log.begin()
        while ops.logical_and(self.call_steps < _UPDATES_IN_CALL, commander.steps < self.step_limit):
            commander.count_steps(1)
            scheduled = commander()
            self.learn_from(self.draw_batch(scheduled), scheduled)
            increase(self.call_steps, 1)
        self.update_log.note({"learning_rate": commander()["learning_rate"]})
        if self.msrl.buffer.held_out is not None:
            self.update_log.note(self._held_out_values(self.msrl.buffer.held_out))
        none = ops.zeros((), ms.float32)
        counts = Counts(none, none, snapshot(commander.updates))
        return Report(self.finish(), none, snapshot(self.call_steps), counts)

    def _held_out_values(self, held: HeldOut) -> Fields:
        """The error of a discrete action is 0 or 1. That of a continuous one counts in half its range."""
        batch, learner = self._scaled(held.read(held.scored)), self.msrl.learner
        greedy, logged = self.policy.greedy(batch["obs"]), batch["action"]
        error = ops.abs(greedy - logged) if self.policy.has_units else (greedy != logged).astype(ms.float32)
        loss = learner.held_out_loss(batch) if hasattr(learner, "held_out_loss") else error
        return {"held_out_loss": loss, "held_out_action_error": error}

    def draw_batch(self, scheduled: Fields) -> Fields:
        return self._scaled(self.msrl.replay_buffer_sample())

    def _scaled(self, batch: Fields) -> Fields:
        moments = self.learning_rewards.moments
        # The dataset's scale is known from the start, so a rare, large reward needs no clipping.
        return batch if moments is None else batch | {"reward": batch["reward"] * moments.factor}

    def drop_episodes(self) -> None:
        """None is under way."""

    def settings_changed(self, names: list[str]) -> None:
        if {"dataset", "held_out"} & set(names):
            write(self.checksum, [0, 0])

    def networks_loaded(self) -> None:
        self.msrl.learner.match_targets()
