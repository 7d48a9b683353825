"""The benchmarks start and report. Their figures are never asserted."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_msrls_side_of_the_speed_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.speed", "--smoke"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "A. DQN" in done.stdout
