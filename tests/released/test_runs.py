"""Runs that the release stored open, act as they did, and train on to the weights that they reached there."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import msrl
from tests.released import cases
from tests.released.reopening import EXPECTED, act_and_train_on, assert_close
from tests.released.store import ROOT


def python(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def fresh_process():
    """Late in a long-lived process, MindSpore has failed on one of these graphs: see docs/engine.md."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", cases.CASES)
def test_a_run_acts_as_it_did_and_trains_on(name, tmp_path, fresh_process):
    fresh_process.submit(act_and_train_on, name, tmp_path).result()


def test_a_run_of_two_workers(tmp_path):
    folder, expected = (
        shutil.copytree(cases.RELEASE / "two-workers", tmp_path / "run"),
        EXPECTED["two-workers"],
    )
    assert_close(cases.behaviour(msrl.load_policy(folder)), expected["outputs"], 1e-5)
    launcher = ROOT / "scripts" / "run_workers.py"
    python(launcher, *cases.TWO_WORKERS, "--out", "run", "--steps", "512", "--resume", folder=tmp_path)
    assert_close(cases.weights(msrl.load_policy(folder)), expected["weights"], 1e-3)


def test_a_sweep_that_lacks_its_last_round(tmp_path):
    folder = shutil.copytree(cases.RELEASE / "sweep", tmp_path / "sweep")
    scores = json.loads((folder / "scores.json").read_text())
    for run in scores["runs"]:
        del run["returns"][8:]
    (folder / "scores.json").write_text(json.dumps(scores))
    shutil.rmtree(folder / "runs" / "0" / "seed-0" / "checkpoints" / "000003")
    (tmp_path / "space.yaml").write_text(cases.SPACE)
    rows = json.loads(python("-m", "msrl", *cases.SWEEP, "--resume", "--json", folder=tmp_path))
    for row, expected in zip(rows["configurations"], EXPECTED["sweep"]["rows"], strict=True):
        assert {key: row[key] for key in expected} == expected | {"scores": pytest.approx(expected["scores"])}
    assert msrl.load_policy(folder / "runs" / "0" / "seed-0").steps == 1024
