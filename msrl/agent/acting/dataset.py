"""Recording a policy's episodes as a Minari dataset."""

import copy
import itertools
import shutil
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from msrl.agent.acting.episodes import play, seeded_globals
from msrl.agent.acting.predictor import Predictor
from msrl.agent.runs.stored import as_path
from msrl.blocks import extras
from msrl.blocks.dataset_writer import DatasetWriter
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.random import seed_sequence
from msrl.blocks.storage.disk import partial_path, writing
from msrl.errors import UsageError, whole_number

_STEPS_IN_MEMORY = 1000


class _Recorder(gymnasium.Wrapper):
    """Remembers the episode since the last reset."""

    def __init__(self, env: gymnasium.Env, predictor: Predictor) -> None:
        super().__init__(env)
        self.predictor = predictor

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self.observations: list[Any] = []
        self.masks: list[np.ndarray] = []
        self.moves: list[tuple[Any, float, bool, bool]] = []
        self._see(observation, info)
        return observation, info

    def step(self, action: Any) -> Any:
        chosen = copy.deepcopy(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._see(observation, info)
        self.moves.append((chosen, float(np.asarray(reward).item()), bool(terminated), bool(truncated)))
        return observation, reward, terminated, truncated, info

    def _see(self, observation: Any, info: Any) -> None:
        self.observations.append(copy.deepcopy(observation))  # an environment may reuse its array
        spec = self.predictor.observation_spec
        if spec.mask_size:
            self.masks.append(spec.encode(observation, info.get(MASK_KEY))[-spec.mask_size :].astype(np.int8))

    def episode(self, seed: int) -> Any:
        from minari.data_collector import EpisodeBuffer

        actions, rewards, terminations, truncations = map(list, zip(*self.moves, strict=True))
        truncations[-1] = truncations[-1] or not terminations[-1]  # a step limit of ours cut it short
        return EpisodeBuffer(
            seed=seed,
            observations=self.observations,
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            infos={MASK_KEY: np.array(self.masks)} if self.masks else {},
        )


def _destination(predictor: Predictor, path: Any, dataset_id: str | None, kind: str) -> tuple[Path, str]:
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    if dataset_id is not None:
        try:
            parse_dataset_id(dataset_id)
        except (ValueError, TypeError):
            raise UsageError(
                f'dataset_id should look like "cartpole/dqn-v0", unlike {dataset_id!r}.'
            ) from None
    if path is not None:
        folder = as_path(path, "save_data_path")
    elif dataset_id is not None:
        folder = Path(get_dataset_path(dataset_id))
    else:
        folders = (predictor._own_folder() / "datasets" / f"{kind}-v{n}" for n in itertools.count())
        folder = next(each for each in folders if not each.exists())
        dataset_id = folder.name
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and a dataset replaces nothing. Choose a new or empty folder.")
    return folder, dataset_id or f"{kind}-v0"


def collect(
    predictor: Predictor,
    n_sample: Any,
    n_episode: Any,
    path: Any,
    dataset_id: str | None,
    seed: Any,
    deterministic: bool = True,
) -> Any:
    """See `TrainedPolicy.collect_data`. The dataset gets its name only when it is whole."""
    if predictor.agents:
        raise UsageError("collect_data writes a Minari dataset, which is for a single agent.")
    if (n_sample is None) == (n_episode is None):
        raise UsageError("collect_data needs either n_sample, a number of steps, or n_episode.")
    steps = None if n_sample is None else whole_number("n_sample", n_sample, least=1)
    episodes = None if n_episode is None else whole_number("n_episode", n_episode, least=1)
    rng = np.random.default_rng(seed_sequence(whole_number("seed", seed), "dataset"))
    minari = extras.require("minari", "data", "collect_data")
    extras.require("h5py", "data", "collect_data")
    kind = "greedy" if deterministic else "sampled"
    folder, dataset_id = _destination(predictor, path, dataset_id, kind)
    draft = partial_path(folder)
    try:
        with seeded_globals(seed), predictor.make_env() as env:
            storage = DatasetWriter(draft, env)
            recorder = _Recorder(env, predictor)
            waiting: list[Any] = []
            done_steps = done_episodes = stored_steps = 0
            while done_steps != steps and done_episodes != episodes:
                left = None if steps is None else steps - done_steps
                (episode,) = play(
                    predictor,
                    [recorder],
                    [int(rng.integers(2**31))],
                    limit=left,
                    deterministic=deterministic,
                    first=done_episodes,
                )
                waiting.append(recorder.episode(episode.seed))
                done_steps, done_episodes = done_steps + episode.length, done_episodes + 1
                if done_steps - stored_steps >= _STEPS_IN_MEMORY:
                    with writing(folder):
                        storage.add(waiting)
                    waiting, stored_steps = [], done_steps
        with writing(folder):
            storage.add(waiting)
            description = f"The {kind} policy of an msrl run, after {predictor.steps} steps of training."
            storage.describe(
                {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
            )
            draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return minari.MinariDataset(folder / "data")
