"""The setting `dataset`: finding it when a trainer is built, and reading it when training begins."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from msrl.blocks.dataset import Dataset, dataset_name
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.migrations import stored_run
from msrl.blocks.normalizers import ObservationNormalizer
from msrl.blocks.optimizers import Target
from msrl.blocks.settings import Settings
from msrl.errors import UsageError
from msrl.trainer.handler import MSRL


class DatasetSettings(Settings):
    dataset: Annotated[str | None, BeforeValidator(dataset_name)] = Field(
        None, description="A Minari id or path, whose steps fill the buffer"
    )


def open_dataset(env: EnvBatch, settings: Any) -> Dataset:
    return Dataset(settings.dataset, env.observation_spec, env.action_spec, settings)


def normalizers_in(msrl: MSRL) -> tuple[ObservationNormalizer, ...]:
    """Those of the networks that learn. A target's statistics follow its source's, as its weights do."""
    if not msrl.settings.normalize_observations:
        return ()
    cells = [cell for _, cell in msrl.cells_and_names()]
    copies = {id(each) for cell in cells if isinstance(cell, Target) for _, each in cell.cells_and_names()}
    return tuple(cell for cell in cells if isinstance(cell, ObservationNormalizer) and id(cell) not in copies)


def fill_rows(trainer: Any, dataset: Dataset, buffer: Any) -> Any:
    """Returns the Prefill."""
    from msrl.blocks.buffers.prefill import Prefill  # SciPy takes a while to import

    prefill = Prefill(dataset, trainer.settings)
    prefill.into(buffer, trainer.policy, trainer.learning_rewards, trainer.engine)
    return prefill


def fill_buffer(trainer: Any, dataset: Dataset) -> int:
    """Normalisers that have seen nothing begin with the dataset's statistics. Returns its checksum."""
    msrl, rewards = trainer.msrl, trainer.learning_rewards
    prefill = fill_rows(trainer, dataset, msrl.buffer)
    begun = [each.moments.begin_with(*prefill.observations.result()) for each in normalizers_in(msrl)]
    if any(begun):
        trainer.networks_loaded()
    if rewards.moments is not None:
        rewards.moments.begin_with(*prefill.returns.result())
    return prefill.checksum


class FirstSteps:
    """The dataset, if there is one, that an off-policy run's buffer begins with."""

    def __init__(self, msrl: MSRL) -> None:
        self.exists = isinstance(msrl.settings, DatasetSettings) and bool(msrl.settings.dataset)
        if self.exists and stored_run.get() is None:  # a stored run may never need it again
            self._open(msrl)

    def _open(self, msrl: Any) -> Dataset:
        s = msrl.settings
        if added := " and ".join(field.name for field in msrl.schema.added):
            raise UsageError(f"This algorithm stores {added} with each step, and a dataset has none.")
        dataset = open_dataset(msrl.env, s)
        if not s.n_envs <= dataset.steps <= s.buffer_size:
            raise UsageError(
                f"The dataset {s.dataset} has {dataset.steps:,} steps, and the buffer takes from "
                f"n_envs={s.n_envs:,} to buffer_size={s.buffer_size:,}. Change those settings."
            )
        return dataset

    def fill_if_empty(self, trainer: Any) -> None:
        if self.exists and not trainer.msrl.buffer.size.asnumpy():
            self.fill(trainer, is_in_use=trainer.steps > 0)

    def fill(self, trainer: Any, is_in_use: bool = False) -> None:
        if not self.exists:
            return
        dataset = self._open(trainer.msrl)
        dataset.is_in_use = is_in_use
        fill_buffer(trainer, dataset)
        # Otherwise the dataset's last episode would run on into the one under way.
        if not trainer.msrl.env.first.asnumpy().all():
            trainer.drop_episodes()
