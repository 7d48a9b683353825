"""Reading a Minari dataset as the steps that an environment would have given. It imports no MindSpore."""

import contextlib
import copy
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from msrl.blocks import extras
from msrl.blocks.dataset_files import DatasetFiles
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.space_record import difference, in_order_of
from msrl.blocks.envs.spaces.leaves import leaf_size, leaves
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.parts import NO_BOUND
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.envs.spaces_only import SpacesOnly
from msrl.errors import MsrlError, UsageError, first_line

#: obs, next_obs, action, reward, terminated and first, with a row for each step.
Steps = dict[str, np.ndarray]
# An environment clips the noise that a policy adds to its actions. It goes so far, in widths of the range:
# up to half of the actions lie further out than the first, and up to a tenth further than the second.
_NEAR, _FAR = 0.05, 1.0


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


@contextlib.contextmanager
def _reading(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except EnvError as error:
        raise UsageError(f"The dataset {name}, in {what}: {error}") from None
    except MsrlError:
        raise
    except Exception as error:  # of Minari, h5py or pyarrow
        raise UsageError(f"The dataset {name} cannot be read, in {what}. {first_line(error)}") from error


def _other_sizes(own: Any, found: Any) -> str | None:
    """A table fixes only how many numbers there are. Their bounds and kinds are the environment's."""
    for role, space, columns in zip(("observation", "action"), own, found, strict=True):
        sizes = [{keys: leaf_size(leaf) for keys, leaf in leaves(each, role)} for each in (space, columns)]
        if sizes[0] != sizes[1]:
            return (
                f"the {role} must have an entry for each of the table's columns, under the same keys if any"
            )
    return None


def spaces_of(name: str, env: Any = None) -> SpacesOnly:
    """Those of `env` if there is one, or else the dataset's own. Its first episode shows any masks."""
    extras.require("minari", "data", "A dataset")
    given: Any = tuple(getattr(env, key, None) for key in ("observation_space", "action_space"))
    with _reading(name, "its description"):
        files = DatasetFiles(name, given)
        first = next(files.episodes([0])) if files.episode_lengths() else {}
    seen, actions = (_narrowed(files.observation_space), files.action_space) if env is None else given
    is_seen = isinstance(seen, Dict) and MASK_KEY in seen.spaces
    masks = "observation" if is_seen else "info" * (MASK_KEY in (first.get("infos") or ()))
    columns = tuple(files.columns.get("observation", ())) if isinstance(seen, Box) else ()
    return SpacesOnly(seen, actions, masks, are_inferred=files.are_inferred and env is None, columns=columns)


class _Clipping:
    """Counts, for each entry of the action, the steps that clipping would change."""

    def __init__(self, spec: ActionSpec, action_limit: Any) -> None:
        self.spec, self.limit = spec, action_limit if isinstance(action_limit, float) else np.inf
        width = spec.high.astype(float) - spec.low
        self.width = np.where((width > 0) & (width < NO_BOUND), width, 2.0)
        self.steps, self.counts = 0, np.zeros((3, len(width)), int)

    def clipped(self, action: np.ndarray) -> np.ndarray:
        """Actions [steps, entries] within the bounds, as the environment would have taken them."""
        spec, taken = self.spec, action.clip(self.spec.low, self.spec.high)
        excess = np.abs(action - taken) / self.width
        over_limit = (np.abs(taken) > self.limit * (1 + 2 * _NEAR)) & ~spec.is_choice
        self.steps += len(action)
        self.counts += np.sum([excess > _NEAR, excess > _FAR, over_limit], 1)
        return taken.astype(spec.dtype).reshape(len(action), *spec.shape)

    def fault(self) -> str | None:
        for entry, (outside, far, over_limit) in enumerate(self.counts.T / self.steps):
            if outside > 0.5 or far > 0.1:
                return (
                    f"In {outside:.0%} of its steps, entry {entry} of the action lies outside "
                    f"[{self.spec.low[entry]:g}, {self.spec.high[entry]:g}], and would be clipped. Is it in "
                    "other units? Store the actions as the environment took them, within its bounds."
                )
            if over_limit > 0.01:  # the environment took these as they are, so each would be learnt wrongly
                return (
                    f"In {over_limit:.0%} of its steps, entry {entry} of the action exceeds "
                    f"action_limit={self.limit:g}, and would be clipped. Raise that setting."
                )
        return None


class Dataset:
    """Making one reads only the dataset's description, and refuses it if its spaces are others."""

    #: Set it for a run that has learnt from this dataset before. That run goes on in spite of its faults.
    is_in_use = False

    def __init__(self, name: str, observations: ObservationSpec, actions: ActionSpec, settings: Any) -> None:
        extras.require("minari", "data", "A dataset")
        self.name, self.observations, self.actions = name, observations, actions
        self._action_limit = settings.action_limit
        own = observations.space, actions.space
        with _reading(name, "its description"):
            self.files = DatasetFiles(name, own)
        self.steps, self._spans = self.files.steps, list[tuple[int, int]]()
        found = self.files.observation_space, self.files.action_space
        faults = [
            _other_sizes(own, found)
            if self.files.are_inferred
            else difference(own, (seen, in_order_of(found[1], own[1])), settings)
            for seen in (found[0], _narrowed(found[0]))
        ]
        if all(faults):
            raise UsageError(
                f"The dataset {name} has {found[0]!r:.300} and {found[1]!r:.300}, but the environment has "
                f"{own[0]!r:.300} and {own[1]!r:.300}: {faults[0]}."
            )
        if self.files.columns.get("reward") == [] and "n_step" in type(settings).model_fields:
            raise UsageError(
                f"The dataset {name} was made without a column of rewards, so only BC can use it."
            )
        if not self.steps:
            raise UsageError(f"The dataset {name} has no steps.")

    def _starts(self) -> np.ndarray:
        """Where each episode begins among all steps, and where the last ends."""
        with _reading(self.name, "its list of episodes"):
            return np.cumsum([0, *self.files.episode_lengths()])

    def split(self, share: float) -> tuple["Dataset", "Dataset | None"]:
        """What is learnt from, and `share` of the episodes from all over. Of too few, the last steps."""
        if not share or self.steps < 2:
            return self, None
        starts = self._starts().clip(max=self.steps).tolist()
        spans = [span for span in itertools.pairwise(starts) if span[0] < span[1]]
        count = round(share * len(spans))
        held = {int((k + 0.5) * len(spans) / count) for k in range(count)}
        if not 0 < count < len(spans):
            cut = starts[-1] - max(int(share * starts[-1]), 1)
            spans, held = [(0, cut), (cut, starts[-1])], {1}
        parts = copy.copy(self), copy.copy(self)
        for is_held, part in enumerate(parts):
            part._spans = [span for k, span in enumerate(spans) if (k in held) == is_held]
            part.steps = sum(stop - start for start, stop in part._spans)
        return parts

    def _refuse(self, fault: str) -> None:
        text = f"The dataset {self.name} would be learnt wrongly. {fault}"
        if not self.is_in_use:
            raise UsageError(text)
        warnings.warn(f"{text} This run goes on as it began.", EnvWarning, stacklevel=1)

    def streams(self, count: int) -> list[Iterator[Steps]]:
        """The steps, cut into `count` equal lengths, each an episode at a time. A remainder is left out."""
        starts, declared = self._starts(), self.files.steps
        if starts[-1] > declared:
            self._refuse(f"It has {starts[-1]:,} steps: correct total_steps={declared} in metadata.json.")
        length = min(self.steps, int(starts[-1])) // count
        clipping = _Clipping(self.actions, self._action_limit)

        def stream(start: int) -> Iterator[Steps]:
            spans = self._spans or [(start, start + length)]  # a part of a split has one stream
            for steps in (steps for span in spans for steps in self._between(starts, *span)):
                steps["action"] = clipping.clipped(steps["action"])
                if clipping.steps == count * length and (fault := clipping.fault()):
                    self._refuse(fault)
                yield steps

        return [stream(k * length) for k in range(count)]

    def _between(self, starts: np.ndarray, start: int, stop: int) -> Iterator[Steps]:
        numbers = np.flatnonzero(
            (starts[1:] > np.maximum(start, starts[:-1])) & (starts[:-1] < stop)
        ).tolist()
        episodes = self.files.episodes(numbers)
        for number in numbers:
            with _reading(self.name, f"episode {number}"):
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
        if self.files.are_inferred and spec.space.shape is not None:
            given = np.reshape(given, (count, *spec.space.shape))
        if (encoded := spec.encode_array(given)) is not None:
            return encoded
        rows = [_row(given, t) for t in range(count)]
        masks = self._masks(episode.get("infos"), rows) if spec.mask_size else [None] * count
        return np.stack(list(map(spec.encode, rows, masks)))

    def _masks(self, infos: Any, observations: list[Any]) -> list[Any]:
        if isinstance(infos, Mapping) and MASK_KEY in infos:
            _require_rows(infos[MASK_KEY], len(observations), "action masks")
            return [_row(infos[MASK_KEY], t) for t in range(len(observations))]
        masks = list(map(self.observations.mask_in, observations))
        if masks[0] is None:
            self._refuse(
                f"The environment has masks, and an episode has no {MASK_KEY!r} in its infos, so forbidden "
                "actions would count as allowed. Store a mask with each observation, as collect_data does."
            )
        return masks

    def _actions(self, given: Any, obs: np.ndarray) -> np.ndarray:
        """As float64 [steps, entries], in the environment's units."""
        spec = self.actions
        action = spec.encode(given, len(obs))
        if not np.isfinite(action).all():
            raise EnvError("An action is NaN or infinite.")
        if not spec.are_choices(action):
            raise EnvError(f"An action lies outside {spec.space}.")
        if size := self.observations.mask_size:
            flags = action[:, spec.is_choice].astype(int) + np.cumsum((0, *spec.choices[:-1]))
            if not np.take_along_axis(obs[:, -size:], flags, 1).all():
                raise EnvError("An action is one that its mask forbids.")
        return action
