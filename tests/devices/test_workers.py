"""Two real msrun workers on 127.0.0.1. Starting a job takes seconds, so one job serves most tests."""

import contextlib
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import msrl
from msrl.blocks import cluster
from msrl.blocks.storage.metrics import read_metrics

JOB = Path(__file__).with_name("job.py")
LAUNCHER = Path(__file__).parents[2] / "scripts" / "run_workers.sh"
PATIENCE = 600
OWN = ("msrl.env.", "msrl.buffer.", "statistics.", ".random.", "shuffle.", "rewards.discounted", "call_loss")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def started(command, folder, n_children, **environment):
    """A process, and what it has started. None of them outlives the test."""
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = psutil.Popen(command, cwd=folder, env=os.environ | environment, stdout=out, stderr=err)
    family = {process}

    def is_complete():
        assert process.poll() is None, (folder / "err").read_text()
        family.update(process.children(recursive=True))
        return sum(map(is_alive, family)) > n_children and any(folder.rglob("run.json"))

    try:
        wait_until(is_complete)
        yield process, family
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Worker 1 is not a child of msrun, as on another host, so msrun does not kill worker 0 for its death."""
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    msrun = [sys.executable, "-m", "mindspore.parallel.cluster.run", "--master_addr=127.0.0.1"]
    msrun += [
        f"--master_port={port}",
        "--worker_num=2",
        "--local_worker_num=1",
        "--node_rank=0",
        "--join=True",
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shared = {"PATH": path, "MS_NODE_TIMEOUT": "8", "GLOG_v": "3"}
    # On this address a second msrun would start a second scheduler, so worker 1 gets what it would have set.
    second = {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": "1", "MS_WORKER_NUM": "2", "MS_TOPO_TIMEOUT": "600"}
    second |= {"MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": str(port), **shared}
    other = subprocess.Popen([sys.executable, JOB], cwd=folder, env=os.environ | second)
    try:
        with started([*msrun, str(JOB)], folder, 2, **shared) as (process, _):
            status = process.wait(PATIENCE)
    finally:
        other.kill()
        other.wait()
    log = (folder / "worker_0.log").read_text()
    assert (folder / "seen-0.pickle").exists(), log
    seen = [pickle.loads((folder / f"seen-{rank}.pickle").read_bytes()) for rank in (0, 1)]
    both = {key: (seen[0][key], seen[1][key]) for key in seen[0]}
    return SimpleNamespace(folder=folder, seen=both, status=status, log=log, run=both["result"][0].path)


def differing(first, second):
    return {key for key in first if first[key].tobytes() != second[key].tobytes()}


def assert_in_step(first, second):
    """All that is learnt is the same to the bit, and all that is drawn differs."""
    different = differing(first, second)
    assert {key for key in different if not any(part in key for part in OWN)} == set()
    assert {"msrl.env.obs", "msrl.actor.random.offset"} <= different
    assert first["msrl.actor.commander.updates"] > 0


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_gradients_and_statistics_are_those_of_the_joined_batch(job, engine, joined):
    first, second = (seen[engine] for seen in job.seen["gradient"])
    for mine, theirs, expected in zip(first, second, joined, strict=True):
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_array_equal(mine, theirs)
        np.testing.assert_allclose(mine, expected, rtol=1e-5, atol=1e-7)


@pytest.fixture(scope="module")
def joined():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(JOB.parent)
        return importlib.import_module(JOB.stem).gradient("native", slice(16))


def test_values_of_any_length_are_shared(job):
    assert job.seen["shared"] == (["ü" * 900, {"a": [1]}, None],) * 2


def test_a_trainer_keeps_a_users_model_in_step_and_stops_when_one_worker_asks(job):
    (episodes, first), (others_episodes, second) = job.seen["ppo"]
    assert episodes == others_episodes == 3
    assert_in_step(first, second)
    assert "shuffle.offset" in differing(first, second)
    assert [path.name for path in job.folder.glob("networks-*")] == ["networks-0"]


def test_agents_stay_in_step_although_their_episodes_differ(job):
    assert_in_step(*job.seen["straight"])
    assert job.seen["result"][0] == job.seen["result"][1]
    assert (job.seen["result"][0].steps, job.seen["result"][0].engine) == (640, "native")
    assert list((job.folder / "runs").iterdir()) == [job.run]


def test_the_log_counts_the_episodes_of_all_workers(job):
    metrics = read_metrics(job.run / "metrics.csv")
    ended, lengths = np.array(metrics["episodes_ended"][:5]), np.array(metrics["length"][:5])
    unfinished = sum(state["statistics.running_length"][0] for state in job.seen["straight"])
    assert metrics["steps"][:5] == [128, 256, 384, 512, 640]
    assert ended @ lengths == pytest.approx(2 * 640 - unfinished)


def test_a_resume_is_exact_on_every_worker(job):
    assert job.seen["resumed at"] == (384, 384)
    for straight, resumed in zip(job.seen["straight"], job.seen["resumed"], strict=True):
        assert differing(straight, resumed) == set()


def test_a_signal_to_one_worker_stops_both(job):
    assert job.seen["interrupted"] == ((143, 896),) * 2


def test_a_worker_without_saved_state_joins_in(job):
    (warnings, first), (_, second) = job.seen["without state"]
    assert any("Worker 1 has no state from episode 7" in warning for warning in warnings)
    assert first["msrl.buffer.size"] == second["msrl.buffer.size"] == 256
    assert first["msrl.actor.commander.steps"] == 896 + 256
    assert_in_step(first, second)


def test_workers_with_different_settings_are_refused(job):
    assert all("Worker 1 differs from worker 0 in its settings" in error for error in job.seen["unlike"])


def test_a_job_on_the_loopback_address_uses_no_other(job):
    assert job.seen["addresses"] == ({"127.0.0.1"},) * 2


def test_a_dead_worker_ends_the_job_and_leaves_a_checkpoint(job):
    assert job.status != 0
    assert "error: Another worker or the scheduler has died" in job.log
    with msrl.load(job.run) as agent:  # one process can take the run over
        assert agent.steps == 896 + 256 + 2 * 128
        assert agent.train(agent.steps + 10, eval_every=0, progress=False).steps == 896 + 4 * 128 + 10


def test_a_lone_worker_needs_no_back_end():
    cluster.join()
    assert (cluster.rank(), cluster.size(), cluster.worker_seed(7), cluster.share([1])) == (0, 1, 7, [1])
    assert cluster.gather([1, 2]).tolist() == [[1, 2]]


def launcher(*arguments):
    return ["bash", str(LAUNCHER), *arguments]


def test_the_launcher_saves_on_ctrl_c_and_leaves_no_process(tmp_path):
    command = launcher("A2C", "CartPole-v1", "--steps=1e9", "--eval-every=0", "--out", "my run")
    with started(command, tmp_path, 4, PYTHON=sys.executable) as (process, family):
        wait_until(lambda: "Engine: native" in (tmp_path / "out").read_text() or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        wait_until(lambda: not any(map(is_alive, family)))
    newest = [max((tmp_path / "my run" / sets).iterdir()) for sets in ("checkpoints", "workers/1")]
    first, second = (json.loads((path / "manifest.json").read_text())["episode"] for path in newest)
    assert first == second > 0
    assert "is saved" in (tmp_path / "out").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name an algorithm"),
        (["DQN", "CartPole-v1", "--workers=0"], "at least 1"),
        (["DQN", "CartPole-v1", "--hosts=2"], "several hosts need"),
        (["DQN", "CartPole-v1", "--device-id=1"], "needs --workers 1"),
        (["DQN", "CartPole-v1", "--port={taken}"], "already in use"),
    ],
)
def test_the_launcher_refuses_a_job_that_cannot_start(tmp_path, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = launcher(*(word.format(taken=server.getsockname()[1]) for word in arguments))
        environment = os.environ | {"PYTHON": sys.executable}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
