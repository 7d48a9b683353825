"""Writing episodes in Minari's layout, so that Minari reads back exactly what the environment gave.

Its own writer turns uint8 arrays into JPEG, even those that are no images. The releases that can turn that
off need NumPy 2, which MindSpore cannot use.
"""

import dataclasses
import io
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Text, Tuple

from msrl.blocks.storage.disk import writing


class DatasetWriter:
    def __init__(self, folder: Path, env: Any) -> None:
        """`env` has the spaces, and perhaps a spec."""
        from minari.dataset.minari_storage import MinariStorage

        self.spaces = {"observations": env.observation_space, "actions": env.action_space}
        spec = getattr(env, "spec", None)
        if spec and any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
            spec = None  # it would not make this environment again
        try:
            spec and spec.to_json()
        except (TypeError, ValueError):
            spec = None
        with writing(folder):
            folder.mkdir(parents=True)
            observations, actions = map(_declared, self.spaces.values())
            self.storage = MinariStorage.new(folder / "data", observations, actions, spec, "hdf5")

    def add(self, episodes: list[Any]) -> None:
        """Each is an EpisodeBuffer, whose observations and actions are lists of members of their spaces."""
        import h5py

        first = self.storage.total_episodes
        self.storage.update_episodes(
            dataclasses.replace(each, observations=None, actions=None) for each in episodes
        )
        with h5py.File(self.storage.data_path / "main_data.hdf5", "a") as file:
            for number, episode in enumerate(episodes, first):
                for name, space in self.spaces.items():
                    _write(file[f"episode_{number}"], name, space, getattr(episode, name))

    def describe(self, metadata: dict[str, Any]) -> None:
        self.storage.update_metadata(metadata | {"dataset_size": self.storage.get_size()})


def _is_decoded(space: Space) -> bool:
    """Whether Minari's reader takes each member for an image file."""
    from minari.dataset.minari_storage import is_image_space

    return is_image_space(space)


def _declared(space: Any) -> Space:
    """No image file has the shape [H, W, 1] or [H, W, 5], so such a space is declared in a wider dtype."""
    if isinstance(space, Dict):
        return Dict([(key, _declared(child)) for key, child in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_declared, space))
    has_no_file = _is_decoded(space) and space.shape[2:] not in ((), (2,), (3,), (4,))
    return Box(0, 255, space.shape, np.int16) if has_no_file else space


def _write(group: Any, name: str, space: Any, values: list[Any]) -> None:
    """The space's nesting is outside, and time inside."""
    import h5py

    if isinstance(space, Dict | Tuple):
        inner = group.create_group(name)
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            label = str(key) if isinstance(space, Dict) else f"_index_{key}"
            _write(inner, label, child, [value[key] for value in values])
        return
    if isinstance(space, Text):
        group.create_dataset(name, data=values, dtype=h5py.string_dtype())
        return
    array = np.array(values, space.dtype).reshape((len(values), *(space.shape or ())))
    if not _is_decoded(_declared(space)):
        group.create_dataset(name, data=array, compression="gzip" if array.dtype == np.uint8 else None)
        return
    files = group.create_dataset(name, (len(array),), h5py.vlen_dtype(np.uint8))
    for index, frame in enumerate(array):
        files[index] = _png(frame)


def _png(frame: np.ndarray) -> np.ndarray:
    from PIL import Image

    content = io.BytesIO()
    Image.fromarray(frame).save(content, format="PNG", compress_level=1)
    return np.frombuffer(content.getvalue(), np.uint8)
