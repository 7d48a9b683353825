"""Reading a Minari dataset as the steps that an environment would have given. It imports no MindSpore."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from msrl.blocks import extras
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.masks import MASK_KEY
from msrl.blocks.envs.space_record import difference, in_order_of
from msrl.blocks.envs.spaces import ActionSpec, ObservationSpec
from msrl.errors import MsrlError, UsageError, first_line

#: obs, next_obs, action, reward, terminated and first, with a row for each step.
Steps = dict[str, np.ndarray]
_ENOUGH_ACTIONS = 100  # to say what most of them are like


def dataset_name(given: Any) -> Any:
    """What the setting keeps: a Minari id as it is, and a path or a MinariDataset as an absolute path."""
    if hasattr(given, "episode_indices"):
        if list(given.episode_indices) != list(range(given.storage.total_episodes)):
            raise ValueError("should be a stored dataset, and no filtered or split view of one")
        given = (
            Path(given.storage.data_path).parent
            if given.storage.data_path.name == "data"
            else given.storage.data_path
        )
    if not isinstance(given, str | os.PathLike):
        return given
    if not (text := os.fspath(given)):
        raise ValueError("should be a Minari id or a path")
    path = os.path.expanduser(text)
    return os.path.realpath(path) if os.path.exists(path) else text


def _folder(name: str) -> Path:
    """The one that has metadata.json."""
    from minari.storage import get_dataset_path

    given = Path(name)
    is_path = os.path.exists(name) or given.is_absolute()
    place = (given.parent if os.path.isfile(name) else given) if is_path else Path(get_dataset_path(name))
    for folder in (place / "data", place):
        if os.path.isfile(folder / "metadata.json"):
            return folder
    if is_path:
        raise UsageError(f"There is no Minari dataset in {name}: it has no data/metadata.json.")
    raise UsageError(
        f"There is no dataset {name!r}, as a folder or in Minari's store ({place}). "
        "`minari list local` shows those that are there, and `minari download ID` fetches one."
    )


def _narrowed(space: Any) -> Space:
    """`collect_data` declares as int16 those images that no image file can hold."""
    if isinstance(space, Dict):
        return Dict([(key, _narrowed(child)) for key, child in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_narrowed, space))
    is_widened = (
        space.dtype == np.int16 and len(space.shape) > 2 and space == Box(0, 255, space.shape, np.int16)
    )
    return Box(0, 255, space.shape, np.uint8) if is_widened else space


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items()}
    return tuple(_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def _require_rows(batch: Any, count: int, what: str) -> None:
    if isinstance(batch, Mapping | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            _require_rows(part, count, what)
    elif len(batch) != count:
        raise EnvError(f"It has {len(batch)} {what} for {count - 1} steps, and needs {count}.")


class Dataset:
    """Making one reads only the dataset's description, and refuses it if its spaces are others."""

    def __init__(self, name: str, observations: ObservationSpec, actions: ActionSpec, settings: Any) -> None:
        extras.require("minari", "data", "A dataset")
        from minari.dataset.minari_storage import MinariStorage

        self.name, self.observations, self.actions = name, observations, actions
        self._entries = self._far_outside = 0  # of the actions read so far
        with self._reading("its description"):
            self.storage = MinariStorage.read(_folder(name))
            self.steps = int(self.storage.total_steps)
        own = observations.space, actions.space
        found = self.storage.observation_space, self.storage.action_space
        faults = [
            difference(own, (seen, in_order_of(found[1], own[1])), settings)
            for seen in (found[0], _narrowed(found[0]))
        ]
        if all(faults):
            raise UsageError(
                f"The dataset {name} has {found[0]!r:.300} and {found[1]!r:.300}, but the environment has "
                f"{own[0]!r:.300} and {own[1]!r:.300}: {faults[0]}."
            )
        if not self.steps:
            raise UsageError(f"The dataset {name} has no steps.")

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except EnvError as error:
            raise UsageError(f"The dataset {self.name}, in {what}: {error}") from None
        except MsrlError:
            raise
        except Exception as error:  # of Minari, h5py or pyarrow
            raise UsageError(
                f"The dataset {self.name} cannot be read, in {what}. {first_line(error)}"
            ) from error

    def streams(self, count: int) -> list[Iterator[Steps]]:
        """The steps, cut into `count` equal lengths, each an episode at a time. A remainder is left out."""
        with self._reading("its list of episodes"):
            found = self.storage.get_episode_metadata(range(self.storage.total_episodes))
            starts = np.cumsum([0, *(each["total_steps"] for each in found)])
        length = min(self.steps, int(starts[-1])) // count
        return [self._between(starts, k * length, (k + 1) * length) for k in range(count)]

    def _between(self, starts: np.ndarray, start: int, stop: int) -> Iterator[Steps]:
        numbers = np.flatnonzero(
            (starts[1:] > np.maximum(start, starts[:-1])) & (starts[:-1] < stop)
        ).tolist()
        episodes = iter(self.storage.get_episodes(numbers))
        for number in numbers:
            with self._reading(f"episode {number}"):
                steps = self._steps(next(episodes), int(starts[number + 1] - starts[number]))
            kept = slice(max(start - starts[number], 0), stop - starts[number])
            steps = {key: values[kept] for key, values in steps.items()}
            steps["first"][0] = True
            yield steps

    def _steps(self, episode: dict[str, Any], count: int) -> Steps:
        """A truncated episode is not terminal: its last observation keeps its value."""
        reward = np.asarray(episode["rewards"], np.float32).reshape(count)
        terminated, truncated = (
            np.asarray(episode[key], bool).reshape(count) for key in ("terminations", "truncations")
        )
        if not np.isfinite(reward).all():
            raise EnvError("A reward is NaN or infinite.")
        if (terminated | truncated)[:-1].any():
            raise EnvError("It goes on after a step that is marked as its end. Store each episode by itself.")
        obs = self._observations(episode, count + 1)
        action = self._actions(episode["actions"], obs[:-1])
        first = np.zeros(count, bool)
        return {
            "obs": obs[:-1],
            "next_obs": obs[1:],
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "first": first,
        }

    def _observations(self, episode: dict[str, Any], count: int) -> np.ndarray:
        spec, given = self.observations, episode["observations"]
        _require_rows(given, count, "observations")
        if (encoded := spec.encode_array(given)) is not None:
            return encoded
        masks = self._masks(episode) if spec.mask_size else None
        if masks is not None:
            _require_rows(masks, count, "action masks")
        rows = range(count)
        return np.stack(
            [spec.encode(_row(given, t), None if masks is None else _row(masks, t)) for t in rows]
        )

    def _masks(self, episode: dict[str, Any]) -> Any:
        in_observation = self.observations.mask_source == "observation"
        for place in (episode.get("infos"), episode["observations"] if in_observation else None):
            if isinstance(place, Mapping) and MASK_KEY in place:
                return place[MASK_KEY]
        warnings.warn(
            f"The environment has masks, and the dataset {self.name} has no {MASK_KEY!r} in its infos. "
            "So every action counts as allowed there.",
            EnvWarning,
            stacklevel=1,
        )
        return None

    def _actions(self, given: Any, obs: np.ndarray) -> np.ndarray:
        """In the environment's units, and within its bounds, as it would have taken them."""
        spec = self.actions
        action = spec.encode(given, len(obs))
        if not np.isfinite(action).all():
            raise EnvError("An action is NaN or infinite.")
        chosen = action[:, spec.is_choice]
        if ((chosen != np.rint(chosen)) | (chosen < 0) | (chosen >= spec.choices)).any():
            raise EnvError(f"An action lies outside {spec.space}.")
        if size := self.observations.mask_size:
            flags = chosen.astype(int) + np.cumsum((0, *spec.choices[:-1]))
            if not np.take_along_axis(obs[:, -size:], flags, 1).all():
                raise EnvError("An action is one that its mask forbids.")
        self._entries += action.size
        self._far_outside += int(
            (np.maximum(spec.low - action, action - spec.high) > spec.high - spec.low).sum()
        )
        if self._entries >= _ENOUGH_ACTIONS and self._far_outside > self._entries / 2:
            warnings.warn(
                f"Most actions of the dataset {self.name} lie far outside {spec.space}, and are clipped. "
                "Are they in other units?",
                EnvWarning,
                stacklevel=1,
            )
        return action.clip(spec.low, spec.high).astype(spec.dtype).reshape(len(obs), *spec.shape)
