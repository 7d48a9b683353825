"""`msrl train --seeds`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from scipy import stats

from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli import main
from msrl.cli.seeds import parse_seeds

ROOT = Path(__file__).parents[3]
TRAIN = [sys.executable, "-m", "msrl", "train"]
DQN = [
    "DQN",
    "CartPole-v1",
    "--no-recipe",
    "--set=net_arch=[8]",
    "--set=total_steps=6000",
    "--save-every=500",
]
FAILING = """
import gymnasium

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        raise KeyError("no licence")
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    variables = {"PYTHONPATH": str(ROOT), "MSRL_CACHE_DIR": cache, "MSRL_PROGRAM_CACHE": "on"}
    return {"env": os.environ | variables, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def state(folder):
    newest = RunFolder.open(folder).checkpoints.newest()
    return [(newest.path / name).read_bytes() for name in ("state.bin", "buffer.bin")]


def saved_steps(folder):
    newest = RunFolder(folder).checkpoints.newest(skip_parts=["buffer"]) if folder.exists() else None
    return newest.extras["steps"] if newest else 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_runs_go_on_after_a_signal_and_end_as_lone_ones(number, options, tmp_path):
    command = [*TRAIN, *DQN, "--seeds", "3-4,9", "--jobs=2", "--out", str(tmp_path / "my runs"), "--resume"]
    with subprocess.Popen(command, **options) as parent:
        while not (tmp_path / "my runs/seed3/checkpoints/000002").exists():
            assert parent.poll() is None, parent.stderr.read()
            time.sleep(0.005)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(number)
        parent.communicate(timeout=120)
    assert parent.returncode == (143 if number == signal.SIGTERM else -9)
    alive = psutil.wait_procs(children, 5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert saved_steps(tmp_path / "my runs/seed9") < 6000

    report = json.loads(subprocess.run([*command, "--json"], **options, check=True).stdout)
    scores = [run["final_return"] for run in report["runs"]]
    assert [(run["seed"], run["steps"]) for run in report["runs"]] == [(3, 6000), (4, 6000), (9, 6000)]
    interval = stats.t.interval(0.95, 2, sum(scores) / 3, stats.sem(scores))
    assert report["ci95"] == pytest.approx(interval) and report["failed"] == []

    lone = [*TRAIN, *DQN, "--seed=3", "--out", str(tmp_path / "lone")]
    subprocess.run(lone, **options | {"env": options["env"] | {"MSRL_THREADS": "1"}}, check=True)
    assert state(tmp_path / "lone") == state(tmp_path / "my runs/seed3") != state(tmp_path / "my runs/seed4")
    assert main(["train", *DQN, "--seeds=8-9", "--out", str(tmp_path / "my runs")]) == 1
    assert not (tmp_path / "my runs/seed8").exists()


def test_an_error_is_shown_once_and_starts_no_more_runs(options, tmp_path):
    (tmp_path / "env.py").write_text(FAILING)
    done = subprocess.run([*TRAIN, "PPO", "env.py:Env", "--seeds=0-99", "--jobs=1"], cwd=tmp_path, **options)
    assert done.returncode == 1 and "Seed 0 failed, and the last 99 did not start: Traceback" in done.stderr
    assert done.stderr.count("KeyError: 'no licence'") == 1


def test_seeds_are_numbers_and_ranges():
    assert parse_seeds(" 7, 0 - 2,1,5–6") == [7, 0, 1, 2, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seeds=5"], "a count or a seed"),
        (["--seeds=3-1"], "count up"),
        (["--seeds=0-99999999999"], "at most"),
        (["--seeds=0..3"], "such as 0-15"),
        (["--seeds=0-1", "--seed=1"], "either"),
        (["--seeds=0-1", "--jobs=0"], "at least 1"),
        (["--jobs=2"], "needs those"),
    ],
)
def test_a_mistake_is_refused_at_once(arguments, cause, capsys):
    assert main(["train", *DQN, *arguments]) == 1 and cause in capsys.readouterr().err
