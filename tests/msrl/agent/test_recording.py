import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import minari
import numpy as np
import pytest

import msrl


def frames_of(file):
    reader = imageio_ffmpeg.read_frames(str(file))
    about = next(reader)
    return about, [np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in reader]


def test_a_video_shows_each_step_of_the_seeded_episode(doorman, doors):
    result = doorman.deploy(enable_save_replay=True, replay_save_path="-录 像", seed=[7, 8])
    assert sorted(Path("-录 像").absolute().iterdir()) == result.videos
    assert result.returns == doorman.deploy(seed=[7, 8]).returns
    env = doors()
    env.reset(seed=8)
    expected = [env.paying]
    for _ in range(result.lengths[1]):
        env.step(10 + env.paying)
        expected.append(env.paying)
    about, frames = frames_of(result.videos[1])
    assert (about["fps"], about["size"]) == (5, (48, 34))
    assert [frame.mean((0, 1)).argmax() for frame in frames] == expected


def test_a_compiled_task_is_filmed_in_gymnasium(unbroken):
    result = unbroken.deploy(True, "videos")
    _, frames = frames_of(result.videos[0])
    assert len(frames) == result.lengths[0] + 1 and frames[0].std() > 10


def test_what_cannot_be_filmed_says_so_and_leaves_nothing(doorman, doors, monkeypatch):
    monkeypatch.delattr(doors, "render")
    with pytest.raises(ValueError, match="Doors cannot be filmed"):
        doorman.deploy(True, "videos")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ValueError, match=r"pip install .*imageio-ffmpeg"):
        doorman.deploy(True, "videos")
    assert not list(Path().iterdir())


def test_a_dataset_replays_in_its_environment(doorman, doors):
    dataset = doorman.collect_data(n_episode=5, save_data_path="数据 1")
    assert dataset.total_episodes == 5
    env = doors()
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(5)), strict=True):
        observation, info = env.reset(seed=int(about["seed"]))
        for t, action in enumerate(episode.actions):
            assert (episode.observations[t] == observation).all()
            assert (episode.infos["action_mask"][t] == info["action_mask"]).all()
            observation, reward, terminated, _, info = env.step(action)
            assert (reward, terminated) == (episode.rewards[t], episode.terminations[t])
        assert terminated and (episode.observations[-1] == observation).all()
    with pytest.raises(ValueError, match="replaces nothing"):
        doorman.collect_data(n_episode=1, save_data_path="数据 1")
    for arguments in (
        {},
        {"n_sample": 1, "n_episode": 1},
        {"n_sample": 0},
        {"n_sample": 1, "dataset_id": "a b"},
    ):
        with pytest.raises(ValueError):
            doorman.collect_data(**arguments)


def test_a_dataset_by_steps_is_exact_and_minari_finds_it(unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    unbroken.collect_data(n_sample=1203, dataset_id="cartpole/dqn-v0")
    dataset = minari.load_dataset("cartpole/dqn-v0")
    assert dataset.total_steps == sum(len(episode) for episode in dataset) == 1203
    assert all(episode.terminations[-1] or episode.truncations[-1] for episode in dataset)
    assert dataset.recover_environment().spec.id == "CartPole-v1"


def test_nested_observations_and_default_folders():
    agent = msrl.DQNAgent("Blackjack-v1")
    first, second = agent.collect_data(n_sample=9), agent.collect_data(n_episode=2)
    assert (first.id, second.id) == ("greedy-v0", "greedy-v1")
    assert [len(part) for part in first[0].observations] == [len(first[0]) + 1] * 3


def test_a_dataset_reads_back_the_very_bytes():
    shapes = [(128,), (7, 7, 3), (40, 40), (40, 40, 3), (40, 40, 1), (4, 40, 40), (32, 32, 5), (2, 40, 40, 3)]
    space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 255, shape, np.uint8) for shape in shapes])
    given = [space.sample() for _ in range(3)]

    class Noise(gymnasium.Env):
        observation_space, action_space = space, gymnasium.spaces.Box(0, 255, (2, 2), np.uint8)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return given[0], {}

        def step(self, action):
            self.time += 1
            return given[self.time], 1.0, self.time == 2, False, {}

    agent = msrl.PGAgent(env=Noise, cfg={"net_arch": [], "action_limit": None})
    dataset = agent.collect_data(n_episode=2)
    for place, found in enumerate(dataset[1].observations):
        assert found.dtype == np.uint8 and np.array_equal(found, [each[place] for each in given])
    assert np.array_equal(dataset[1].actions[0], agent.predict(given[0]))
    assert dataset.observation_space[3] == space[3]
