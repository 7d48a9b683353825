"""Runs that a release stored open, act as they did, and train on to the weights that they reached there."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import msrl
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.metrics import read_metrics
from tests.former_defaults import as_before
from tests.released import cases
from tests.released.store import ROOT

EXPECTED = {
    name: measured
    for release in cases.RELEASES
    for name, measured in json.loads((cases.FIXTURES / release / "expected.json").read_text()).items()
}
FIRST = cases.FIXTURES / "format-1"


def assert_close(found, expected, tolerance):
    assert found.keys() >= expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=tolerance, atol=tolerance, err_msg=key)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def python(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("error::msrl.blocks.storage.disk.StorageWarning")
@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release, runs in cases.RELEASES.items() for name in runs]
)
def test_a_run_acts_as_it_did_and_trains_on(release, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cases.FIXTURES / release / "datasets"))
    case, expected = cases.RELEASES[release][name], EXPECTED[name]
    folder = shutil.copytree(cases.FIXTURES / release / name, tmp_path / name)
    before = contents(folder)
    with case.load(folder, trust=True) as agent:
        assert_close(cases.behaviour(agent), expected["outputs"], 1e-5)
        assert float(agent.trainer.evaluate()) == pytest.approx(expected["score"], rel=1e-3)
        assert contents(folder) == before
        agent.train(case.later, **cases.QUIET)
        assert_close(cases.weights(agent), expected["weights"], 1e-3)
        assert (folder / "metrics.csv").read_bytes().startswith(before[folder / "metrics.csv"])
        assert read_metrics(folder / "metrics.csv")["steps"][-1] == case.later
        # The same from the start, on the graph that is compiled by now.
        if name in cases.FIRST and isinstance(case.env, str):
            settings = as_before(case.algorithm.replace("Counting", "DQN"), case.settings)
            with dataclasses.replace(case, settings=settings).new(tmp_path / "new") as new:
                for key, parameter in named_state(new.trainer).items():
                    write(named_state(agent.trainer)[key], parameter.asnumpy())
            agent.trainer.stop_at(case.later)
            while agent.steps < case.later:
                agent.trainer.train_one_episode()
            assert_close(cases.weights(agent), expected["weights"], 1e-3)


@pytest.mark.slow
def test_a_run_of_two_workers(tmp_path):
    folder, expected = (
        shutil.copytree(FIRST / "two-workers", tmp_path / "run"),
        EXPECTED["two-workers"],
    )
    assert_close(cases.behaviour(msrl.load_policy(folder)), expected["outputs"], 1e-5)
    launcher = ROOT / "scripts" / "run_workers.py"
    python(launcher, *cases.TWO_WORKERS, "--out", "run", "--steps", "512", "--resume", folder=tmp_path)
    assert_close(cases.weights(msrl.load_policy(folder)), expected["weights"], 1e-3)


@pytest.mark.slow
def test_a_sweep_that_lacks_its_last_round(tmp_path):
    folder = shutil.copytree(FIRST / "sweep", tmp_path / "sweep")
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
