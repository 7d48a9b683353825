"""Small Minari datasets for tests."""

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage


def store(folder, observations, actions, episodes, data_format="hdf5"):
    """With Minari's own writer. An episode is observations, actions, rewards, and whether it terminates."""
    folder.mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", observations, actions, None, data_format)
    storage.update_episodes(
        EpisodeBuffer(
            observations=obs,
            actions=action,
            rewards=list(reward),
            terminations=[False] * (len(reward) - 1) + [bool(ends)],
            truncations=[False] * (len(reward) - 1) + [not ends],
            infos=infos[0] if infos else {},
        )
        for obs, action, reward, ends, *infos in episodes
    )
    storage.update_metadata({"dataset_id": "test-v0", "minari_version": minari.__version__})
    return folder


def random_dataset(folder, observations, actions, steps=8):
    obs, action = (np.array([space.sample() for _ in range(steps + 1)]) for space in (observations, actions))
    return store(folder, observations, actions, [(obs, action[:steps], np.ones(steps), True)])
