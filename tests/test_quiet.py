"""A script that imports MindSpore first keeps MindSpore's own log level. Training must not trip it."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import mindspore
import msrl
from msrl.algorithms import DQNTrainer, SACTrainer

DQNTrainer.build("CartPole-v1", {"n_step": 3, "prioritized_replay": True}).train(1)
with msrl.PPOAgent("CartPole-v1", exp_name="run") as agent:
    agent.train(1, eval_every=0, progress=False)
msrl.load("run").close()
SACTrainer.build("Pendulum-v1").train(1)
"""


@pytest.mark.slow
def test_training_prints_no_warning(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "GLOG_v"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
