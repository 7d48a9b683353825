"""The setting `dataset`: finding it when a trainer is built, and reading it when training begins."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from msrl.blocks.dataset import Dataset, dataset_name
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer
from msrl.blocks.optimizers import Target
from msrl.blocks.settings import Settings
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


def fill_buffer(trainer: Any, dataset: Dataset, rewards: RewardNormalizer | None = None) -> int:
    """Normalisers that have seen nothing begin with the dataset's statistics. Returns its checksum."""
    from msrl.blocks.buffers.feed import Feed  # SciPy takes a while to import

    feed, msrl = Feed(dataset, trainer.settings), trainer.msrl
    feed.into(msrl.buffer, trainer.policy, trainer.engine)
    begun = [each.moments.begin_with(*feed.observations.result()) for each in normalizers_in(msrl)]
    if any(begun):
        trainer.networks_loaded()
    if rewards is not None:
        rewards.moments.begin_with(*feed.returns.result())
    return feed.checksum
