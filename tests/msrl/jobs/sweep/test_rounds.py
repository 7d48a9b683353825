"""Real sweeps: on this machine's pool, and on a Ray cluster that listens on 127.0.0.1 alone."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from msrl.cli import main

MSRL = [sys.executable, "-c", "import sys, msrl.cli; sys.exit(msrl.cli.main())"]

# `ray start` reaches for outside addresses, and so does Ray's API server, which has no switch.
HEAD = """
import os, shlex, sys, tempfile
from msrl.jobs.ray_pool import _SWITCHES
os.environ.update(_SWITCHES)
import ray
from ray._private.node import Node
assert Node.start_api_server and Node.start_monitor
Node.start_api_server = Node.start_monitor = lambda *_, **__: None
with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
    ray.init(
        address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=1, num_gpus=0,
        resources={"TPU": 0}, object_store_memory=80 * 2**20, _temp_dir=scratch, log_to_driver=False,
        runtime_env={"py_executable": shlex.quote(sys.executable)},
    )
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
    ray.shutdown()
"""

ENVIRONMENT = """
import os, pathlib, gymnasium, numpy as np

class Paying(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay):
        if not pay:
            raise ValueError("nothing to pay")
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if not pathlib.Path("crashed").exists():
            pathlib.Path("crashed").write_text(os.environ["MSRL_THREADS"])
            os._exit(1)
        return np.zeros(1, np.float32), float(self.pay), True, False, {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")  # 2.61's default; 2.60 would put a token into ~/.ray
    started, watchdogs = [], []

    def run(*command):
        process = psutil.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        started.append(process)
        watchdogs.append(threading.Timer(300, process.kill))  # a hang is a failure
        watchdogs[-1].start()
        return process

    yield run
    for watchdog in watchdogs:
        watchdog.cancel()
    for process in started:
        if process.poll() is None:
            process.terminate()
        process.wait(60)


def outlasting(processes):
    psutil.wait_procs(processes, timeout=10)
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def check_loopback_only(processes):
    hosts = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts


@pytest.mark.slow
def test_a_sweep_is_interrupted_and_resumes(start, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MSRL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MSRL_ENGINE", "native")
    Path("space.yaml").write_text("learning_rate: [0, 1e-3]\nlearning_rate_final: null\ntotal_steps: 8192\n")
    command = ["sweep", "PPO", "CartPole-v1", "--space", "space.yaml", "--seeds", "2", "--rounds", "2"]
    command += ["--jobs", "1", "--out", "my sweep"]

    first = start(*MSRL, *command)
    assert "seed 0" in next(line for line in first.stdout if line.startswith("  #"))
    processes = first.children(recursive=True)
    os.killpg(first.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
    assert first.wait(60) == 130
    assert not outlasting(processes)
    assert not Path("my sweep/best.yaml").exists()

    second = start(*MSRL, *command, "--resume")
    libraries, lines = None, []
    for line in second.stdout:
        lines.append(line)
        if line.startswith("  #1") and libraries is None:  # both configurations have run their first seed
            libraries, processes = set(tmp_path.glob("cache/native/*.so")), second.children(recursive=True)
    assert second.wait(60) == 0
    assert not outlasting(processes)
    assert not [line for line in lines if line.startswith("  #0") and "seed 0" in line]
    assert libraries and set(tmp_path.glob("cache/native/*.so")) == libraries

    assert main([*command, "--resume", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    rows = [(row["settings"], row["status"], row["steps"]) for row in summary["configurations"]]
    assert rows == [({"learning_rate": 1e-3}, "finished", 8192), ({"learning_rate": 0}, "stopped", 4096)]
    assert Path(summary["plot"]).read_bytes().startswith(b"\x89PNG")
    assert not list(Path("my sweep").rglob("*.pkl"))

    # The recipe, trained in one go, is the very run that the sweep made in two rounds.
    train = ["train", "PPO", "CartPole-v1", "--config", summary["recipe"], "--seed", "1", "--json"]
    assert main(train) == 0
    assert json.loads(capsys.readouterr().out)["eval_return"] == pytest.approx(summary["best"]["scores"][1])


def check_a_dead_worker_and_a_failing_configuration(start, python, *options):
    Path("paying.py").write_text(ENVIRONMENT)
    Path("space.yaml").write_text("env_kwargs.pay: {grid: [0, 7]}\ntotal_steps: 64\nn_envs: 1\n")
    command = ["sweep", "A2C", "paying.py:Paying", "--space", "space.yaml", "--seeds", "1", "--rounds", "1"]
    sweep = start(python, *MSRL[1:], *command, *options, "--json")
    best, failed = json.loads(sweep.stdout.read())["configurations"]
    assert sweep.wait(60) == 0
    assert (best["settings"], best["mean"]) == ({"env_kwargs.pay": 7}, 7)
    assert failed["status"] == "failed" and "nothing to pay" in failed["error"]
    assert Path("crashed").read_text() == "1"  # the run's threads


def test_a_sweep_outlives_a_dead_worker_and_a_failing_configuration(start):
    check_a_dead_worker_and_a_failing_configuration(start, sys.executable)


@pytest.mark.slow
def test_so_does_one_on_a_cluster_which_stays(start):
    Path("my python").symlink_to(sys.prefix)  # Ray starts its workers through a shell
    python = str(Path("my python").absolute() / Path(sys.executable).relative_to(sys.prefix))
    head = start(python, "-c", HEAD)
    address = head.stdout.readline().strip()
    assert address.startswith("127.0.0.1:")
    try:
        check_a_dead_worker_and_a_failing_configuration(start, python, "--address", address)
        check_loopback_only([head, *head.children(recursive=True)])
    finally:
        processes = head.children(recursive=True)
        head.stdin.close()
        head.wait(60)
        for process in outlasting(processes):
            process.kill()


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process(start):
    sweep = start(*MSRL, "sweep", "PPO", "CartPole-v1", "--steps", "1e9", "--jobs", "2")
    while len(list(Path().glob("runs/*/runs/0/*/run.json"))) < 2:
        assert sweep.poll() is None
        time.sleep(0.1)
    processes = sweep.children(recursive=True)
    sweep.kill()
    assert len(processes) >= 2 and not outlasting(processes)
