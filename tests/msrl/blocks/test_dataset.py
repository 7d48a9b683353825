"""A dataset is only ever read, and one that would be learnt wrongly is refused."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from PIL import EpsImagePlugin, Image

from msrl.algorithms.bc import BCSettings
from msrl.blocks.dataset import Dataset
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.errors import UsageError
from tests.datasets import random_dataset, store
from tests.fixtures import write_minari_0_6 as minari_0_6

ROOMS, LEVERS, SCREEN = Discrete(4), Box(-1, 1, (3,)), Box(0, 255, (32, 32), np.uint8)


def read(name, observations=ROOMS, actions=LEVERS, *, limit="auto", streams=1, is_in_use=False, **spec):
    settings = SimpleNamespace(action_limit=limit, scale_observations=False, float_images=None)
    dataset = Dataset(str(name), ObservationSpec.of(observations, **spec), ActionSpec.of(actions), settings)
    dataset.is_in_use = is_in_use
    episodes = [episode for stream in dataset.streams(streams) for episode in stream]
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def describe(folder, without=(), **changes):
    file = folder / "data" / "metadata.json"
    metadata = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in metadata.items() if key not in without}))


@pytest.mark.parametrize("without", [(), ("action_space",), ("observation_space", "action_space")])
def test_nothing_that_it_names_is_imported_or_called(without, tmp_path, monkeypatch):
    mark, folder = tmp_path / "mark", random_dataset(tmp_path / "data", ROOMS, LEVERS)
    (tmp_path / "named_module.py").write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    wrappers = (WrapperSpec("Named", "named_module:Wrapper", {}),)
    spec = EnvSpec("Named-v0", "named_module:make", additional_wrappers=wrappers).to_json()
    describe(folder, without, env_spec=spec, eval_env_spec=spec, requirements=["named_module"])
    assert read(folder)["action"].shape == (8, 3)
    with pytest.raises(UsageError, match="The dataset"):
        read(folder, actions=Box(-1, 1, (2,)))
    describe(folder, data_format="named_module")
    with pytest.raises(UsageError, match="not one of hdf5"):
        read(folder)
    assert not mark.exists()


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_no_other_file_is_read(kind, tmp_path):
    folder, other = random_dataset(tmp_path / "data", ROOMS, LEVERS), str(tmp_path / "other")
    with h5py.File(other, "w") as file:
        file["rewards"] = np.ones(8)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        episode = file["episode_0"]
        del episode["rewards"]
        if kind == "link":
            episode["rewards"] = h5py.ExternalLink(other, "rewards")
        elif kind == "storage":
            episode.create_dataset("rewards", (8,), np.uint8, external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((8,), float)
            layout[:] = h5py.VirtualSource(other, "rewards", (8,))
            episode.create_virtual_dataset("rewards", layout)
    with pytest.raises(UsageError, match="/episode_0/rewards lies in another file"):
        read(folder)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_images_are_decoded_and_nothing_is_written(data_format, tmp_path):
    space, frames = Dict(screen=SCREEN), np.repeat(np.uint8([0, 128, 255]), 32 * 32).reshape(3, 32, 32)
    episode = {"screen": frames}, np.zeros((2, 3), np.float32), [0.0, 0.0], True
    folder = store(tmp_path, space, LEVERS, [episode], data_format)
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    modes = {path: path.stat().st_mode for path in before}
    try:
        for path, mode in modes.items():
            path.chmod(mode & 0o555)
        assert read(folder, space)["next_obs"].mean(1).tolist() == [128, 255]
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_a_frame_is_never_postscript(tmp_path, monkeypatch):
    calls, frame = [], io.BytesIO()
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *arguments: calls.append(arguments))
    Image.new("L", (32, 32)).save(frame, "EPS")
    folder = random_dataset(tmp_path, SCREEN, LEVERS, steps=1)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = np.tile(np.frombuffer(frame.getvalue(), np.uint8), (2, 1))
    with pytest.raises(UsageError, match="cannot be read, in episode 0"):
        read(folder, SCREEN)
    assert not calls


def test_a_mistyped_id_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    with pytest.raises(UsageError, match="There is no dataset"):
        read("door/absent-v0")
    assert not (tmp_path / "store").exists()


def with_actions(folder, actions, space=LEVERS):
    halves = np.array_split(np.float32(actions), 2)
    return store(
        folder, ROOMS, space, [(np.zeros(len(a) + 1, int), a, np.zeros(len(a)), True) for a in halves]
    )


EVEN = np.linspace([-1] * 3, [1] * 3, 200)


@pytest.mark.parametrize(
    ("actions", "space", "limit", "fault"),
    [
        (EVEN * [1, 1, 3], LEVERS, "auto", r"entry 2 of the action lies outside \[-1, 1\]"),
        (EVEN[:4] * 57, LEVERS, "auto", "In 100% of its steps"),
        (np.vstack([EVEN[::4] * 57, EVEN]), LEVERS, "auto", "other units"),
        (EVEN - 1, Box(0, np.inf, (3,)), "auto", r"outside \[0, inf\]"),
        (EVEN * [1, 1.5, 1], Box(-100, 100, (3,)), 1.0, "entry 1 of the action exceeds action_limit=1"),
    ],
)
def test_actions_that_clipping_would_change_are_refused(actions, space, limit, fault, tmp_path):
    folder = with_actions(tmp_path, actions, space)
    with pytest.raises(UsageError, match=fault):
        read(folder, ROOMS, space, limit=limit, streams=3)
    with pytest.warns(EnvWarning, match="goes on as it began"):
        assert len(read(folder, ROOMS, space, limit=limit, is_in_use=True)["action"]) == len(actions)


def test_noise_beyond_the_bounds_is_clipped_as_the_environment_did(tmp_path):
    noise = np.random.default_rng(0).normal(size=(1000, 3))
    actions = np.float32([0, 1, 1.00001] + noise * [1, 0.3, 0])
    np.testing.assert_array_equal(read(with_actions(tmp_path, actions))["action"], actions.clip(-1, 1))


def test_no_steps_are_dropped_for_a_wrong_total(tmp_path):
    describe(random_dataset(tmp_path, ROOMS, LEVERS), total_steps=5)
    with pytest.raises(UsageError, match="It has 8 steps"):
        read(tmp_path)


def test_an_environment_with_masks_needs_them_in_each_episode(tmp_path):
    episode = np.zeros(3, int), np.ones(2, int), np.zeros(2), False
    masks = {"action_mask": np.int8([[0, 1], [1, 1], [1, 0]])}
    folder = store(tmp_path, ROOMS, Discrete(2), [(*episode, masks), episode])
    with pytest.raises(UsageError, match="no 'action_mask' in its infos"):
        read(folder, ROOMS, Discrete(2), mask_size=2)
    with pytest.warns(EnvWarning, match="goes on as it began"):
        steps = read(folder, ROOMS, Discrete(2), mask_size=2, is_in_use=True)
    assert steps["next_obs"][:, 4:].tolist() == [[1, 1], [1, 0], [1, 1], [1, 1]]


def test_of_stacked_masks_the_newest_counts(tmp_path):
    space, stacks = Dict(action_mask=MultiBinary([2, 2])), np.int8([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    folder = store(tmp_path, space, Discrete(2), [({"action_mask": stacks}, np.ones(1, int), [0.0], False)])
    steps = read(folder, space, Discrete(2), mask_size=2, mask_source="observation")
    assert [steps[key][0, -2:].tolist() for key in ("obs", "next_obs")] == [[0, 1], [1, 0]]


@pytest.mark.parametrize("kind", minari_0_6.KINDS)
def test_what_minari_0_6_wrote(kind):
    folder = Path(minari_0_6.__file__).with_name("minari-0.6") / f"{kind}-v0"
    spec, actions = ObservationSpec.of(minari_0_6.SPACE), ActionSpec.of(Discrete(2))
    (stream,) = Dataset(str(folder), spec, actions, BCSettings()).streams(1)
    (steps,) = stream
    assert np.array_equal(steps["next_obs"], [spec.encode(each) for each in minari_0_6.SEEN[1:]])
    assert steps["action"].tolist() == [1, 0] and steps["terminated"].tolist() == [False, True]
