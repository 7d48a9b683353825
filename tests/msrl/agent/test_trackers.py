"""Weights & Biases and MLflow, through their own clients and with no network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import msrl
from msrl.agent.runs import trackers
from msrl.blocks.storage.metrics import read_metrics
from tests.msrl.blocks.envs.host import kit

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
TRAINING = """
import msrl, sys
cfg = {"tracker": sys.argv[1], "total_steps": 600, "learning_starts": 100, "net_arch": [8], "gamma": 0.9}
msrl.DQNAgent("CartPole-v1", exp_name="run", cfg=cfg).train(300, eval_every=300, progress=False)
msrl.load("run").train(eval_every=300, progress=False)
"""
READING_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("msrl").experiment_id])
points = [[each.step, each.value] for each in client.get_metric_history(run.info.run_id, "eval_return")]
print(json.dumps([run.info.status, run.data.params["gamma"], sorted(points)]))
"""


def run_python(code, *arguments):
    homes = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), os.getcwd())
    variables = os.environ | OFFLINE | homes | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def evaluations():
    metrics = read_metrics("run/metrics.csv")
    return [[x, y] for x, y in zip(metrics["steps"], metrics["eval_return"], strict=True) if y == y]


@pytest.mark.slow
def test_mlflow_has_one_run_with_the_evaluations():
    pytest.importorskip("sqlalchemy")
    status, gamma, points = json.loads(run_python(TRAINING + READING_MLFLOW, "mlflow").splitlines()[-1])
    assert (status, gamma, len(points)) == ("FINISHED", "0.9", 2)
    assert points == [pytest.approx(each) for each in evaluations()]


@pytest.mark.slow
def test_wandb_gets_the_metrics_under_the_runs_id():
    run_python(TRAINING, "wandb")
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    files = list(Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb"))
    assert files and all(
        b"eval_return" in each.read_bytes() and b"gamma" in each.read_bytes() for each in files
    )


def test_a_tracker_that_fails_does_not_end_the_training(monkeypatch):
    class Failing:
        def __init__(self, *_):
            pass

        def log(self, steps, values):
            raise ConnectionError("the server is down")

        def finish(self, has_failed):
            assert not has_failed

    monkeypatch.setattr(trackers, "client_for", str)
    monkeypatch.setattr(trackers, "_Mlflow", Failing)
    agent = msrl.DQNAgent(env=kit.Steps, cfg=kit.DQN | {"tracker": "MLflow"})
    with pytest.warns(UserWarning, match="mlflow failed.*the server is down"):
        assert agent.train(100, **kit.QUIET).steps == 100
    assert read_metrics(agent.path / "metrics.csv")["steps"][-1] == 100
