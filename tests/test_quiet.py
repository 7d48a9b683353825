"""A script that imports MindSpore first keeps MindSpore's own log level. Training must not trip it."""

import os
import subprocess
import sys

SCRIPT = """
import mindspore
from msrl.algorithms import DQNTrainer, PPOTrainer, SACTrainer

DQNTrainer.build("CartPole-v1").train(1)
PPOTrainer.build("CartPole-v1").train(1)
SACTrainer.build("Pendulum-v1").train(1)
"""


def test_training_prints_no_warning():
    environment = {name: value for name, value in os.environ.items() if name != "GLOG_v"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
