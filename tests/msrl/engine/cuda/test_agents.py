"""`device="GPU"` on the native engine, from Python and from the command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import msrl
from msrl.agent.device import engine_on
from msrl.blocks.state import named_state
from msrl.callbacks import Callback
from msrl.engine.jit import compiled_methods
from msrl.errors import UsageError

ROOT = Path(__file__).parents[4]
DQN = {"net_arch": [8], "learning_starts": 8, "buffer_size": 64, "batch_size": 8, "eval_episodes": 2}
DQN |= {"train_freq": 2, "gradient_steps": 1}
GPU = {"device": "GPU", "engine": "native"}


def state_of(agent):
    return {key: parameter.asnumpy().copy() for key, parameter in named_state(agent.trainer).items()}


def cards_of(agent):
    return {each.card for _, cell in agent.trainer.cells_and_names() for each in compiled_methods(cell)}


def assert_alike(found, expected):
    for key, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, rtol=1e-3, atol=1e-4, err_msg=key)
        else:
            np.testing.assert_array_equal(found[key], value, err_msg=key)


def test_a_run_moves_between_a_card_and_the_cpu():
    with msrl.DQNAgent("CartPole-v1", cfg=DQN, exp_name="still") as agent:
        for steps in (20, 40, 60):
            agent.train(steps, progress=False)
        expected = state_of(agent)
    with msrl.DQNAgent("CartPole-v1", cfg=DQN, exp_name="moved", **GPU) as agent:
        assert agent.train(20, progress=False).engine == "native"
        assert cards_of(agent) == {0}
    for steps, place, cards in ((40, {}, {None}), (60, GPU | {"device_id": 1}, {1})):
        with msrl.load("moved", **place) as agent:
            agent.train(steps, progress=False)
            assert cards_of(agent) == cards
            found = state_of(agent)
    assert_alike(found, expected)


def test_the_replay_buffer_stays_on_the_card_between_episodes(driver, monkeypatch):
    monkeypatch.setenv("MSRL_PROGRAM_CACHE", "off")  # compiling must leave nothing that holds a Parameter
    moved = []

    class Watch(Callback):
        def episode_end(self, params):
            moved.append(driver["uploaded"].value + driver["downloaded"].value)

    with msrl.DQNAgent("CartPole-v1", cfg=DQN | {"buffer_size": 100_000}, exp_name="run", **GPU) as agent:
        agent.train(120, callbacks=Watch(), eval_every=0, save_every=1000, progress=False)
    assert len(moved) > 2 and moved[-1] - moved[0] < 100_000


def test_a_gymnasium_environment_predictions_and_a_fork():
    settings = {"env_backend": "gymnasium", "net_arch": [8], "n_envs": 2, "n_steps": 8, "batch_size": 8}
    settings |= {"n_epochs": 1, "eval_episodes": 1}
    observations, found = np.float32([[0, 1, 0, -1], [0, -1, 0.1, 2]]), []
    for name, place in (("cpu", {}), ("card", GPU)):
        with msrl.PPOAgent("CartPole-v1", cfg=settings, exp_name=name, **place) as agent:
            agent.train(32, progress=False)
            found.append(
                (state_of(agent), agent.predict_batch(observations), agent.best.predict(observations[0]))
            )
            with agent.fork(f"{name} fork") as fork:
                assert fork.trainer.engine == agent.trainer.engine
    assert_alike(found[1][0], found[0][0])
    np.testing.assert_equal(found[1][1:], found[0][1:])


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (("GPU", 2, "native"), "no GPU 2: the driver finds 2"),
        (("Ascend", None, "cuda"), "for NVIDIA cards"),
        (("GPU", -1, "native"), "device_id must be a whole number"),
        (("GPU", None, "cuda:x"), "which is no engine"),
        (("GPU", 0, "cuda:1"), "name different cards"),
        (("cuda:0", None, None), "An NVIDIA card is the device GPU"),
    ],
)
def test_a_wrong_card_is_refused(place, words):
    with pytest.raises(UsageError, match=words):
        engine_on(*place)


def run(*command, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHON": sys.executable} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_script_takes_the_native_engine_where_mindspore_has_no_gpu():
    sets = [f"--set={key}={value}" for key, value in DQN.items()]
    done = run("bash", ROOT / "scripts/run_dqn.sh", "--device", "GPU", "--steps", "20", "--out", "run", *sets)
    assert done.returncode == 0, done.stderr
    if "MindSpore finds no GPU" not in done.stderr and "Engine: graph" in done.stdout:
        pytest.skip("MindSpore has a GPU here")
    assert done.stderr.count("MindSpore finds no GPU of its own here. Using the native engine on GPU 0") == 2


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")
@pytest.mark.parametrize("engine", ["native", "auto"])
def test_a_missing_driver_is_one_line_and_leaves_no_folder(engine):
    arguments = ["train", "DQN", "CartPole-v1", "--device", "GPU", "--engine", engine, "--out", "run"]
    done = run(sys.executable, "-m", "msrl", *arguments, MSRL_EMULATE_GPU="0")
    (line,) = done.stderr.splitlines()
    assert done.returncode != 0 and "There is no NVIDIA driver" in line and not Path("run").exists()
    assert ("CUDA 11 with cuDNN 8" in line) == (engine == "auto")


def test_a_log_line_and_a_checkpoint_send_nothing_to_the_card_again(driver):
    class Traffic(Callback):
        order = 3

        def __init__(self):
            self.counts = []

        def episode_end(self, params):
            self.counts.append([driver[name].value for name in ("uploaded", "downloaded", "downloads")])

    cfg = DQN | {"buffer_size": 4096}
    for save_every, traffic in ((10**6, logging := Traffic()), (1, saving := Traffic())):
        with msrl.DQNAgent("CartPole-v1", cfg=cfg, **GPU) as agent:
            agent.train(90, [traffic], eval_every=0, save_every=save_every, progress=False)
    for uploaded, _, downloads in np.diff(logging.counts, axis=0)[1:]:
        assert (uploaded, downloads) == (0, 2)  # the small Parameters, and the log's sums
    for uploaded, downloaded, _ in np.diff(saving.counts, axis=0)[1:]:
        assert uploaded == 0 and downloaded > 4096 * 4
    assert min(len(logging.counts), len(saving.counts)) >= 3
