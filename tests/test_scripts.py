import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Stands in for Python 3.11 without MindSpore: it logs its arguments, and makes a venv by copying itself.
FAKE_PYTHON = r"""#!/usr/bin/env bash
case "$*" in
--version) echo "Python ${FAKE_VERSION:-3.11.0}" ;;
*version_info*) [[ -z ${FAKE_VERSION:-} ]] ;;
*find_spec*mindspore) echo mindspore ;;
*find_spec* | "-m pip --version") ;;
*)
    printf '%s|' "$@" >>"$FAKE_LOG" && echo >>"$FAKE_LOG"
    if [[ $2 == venv || $2 == pip ]]; then echo "$2 talks" && echo "$2 warns" >&2; fi
    if [[ $2 == venv ]]; then mkdir -p "$4/bin" && cp "$0" "$4/bin/python"; fi
    [[ $2 != pip || -z ${FAKE_PIP_FAILS:-} ]]
    ;;
esac
"""


@pytest.fixture
def script(tmp_path):
    """Runs a script of a copied checkout on the fake Python. Gives the process, and the Python's calls."""
    checkout, log, python = tmp_path / "my 项目", tmp_path / "log", tmp_path / "fake python"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("requirements.txt", "requirements-dev.txt", "pyproject.toml"):
        (checkout / name).write_text(name)
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def run(name, *arguments, **variables):
        log.write_text("")
        environment = {**os.environ, "PYTHON": str(python), "FAKE_LOG": str(log), **variables}
        command = ["bash", f"{checkout.name}/scripts/{name}", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done, [line.split("|")[:-1] for line in log.read_text().splitlines()]

    run.checkout = checkout
    return run


def modules(calls):
    return [call[1] for call in calls if call[0] == "-m"]


def test_set_up_is_redone_only_after_a_change_or_a_failure(script):
    done, calls = script("run_dqn.sh", FAKE_PIP_FAILS="1")
    assert done.returncode == 1 and "again" in done.stderr and modules(calls) == ["venv", "pip"]
    assert modules(script("run_dqn.sh")[1]) == ["pip", "msrl"]
    assert modules(script("run_dqn.sh")[1]) == ["msrl"]
    (script.checkout / "requirements.txt").write_text("changed")
    assert modules(script("run_dqn.sh")[1]) == ["pip", "msrl"]

    _, (pip, tests) = script("test.sh", "-k", "a or b")
    assert "requirements-dev.txt" in pip and tests == ["-m", "pytest", "-k", "a or b"]
    assert modules(script("test.sh")[1]) == ["pytest"] and modules(script("run_dqn.sh")[1]) == ["msrl"]
    (script.checkout / ".venv/bin/python").unlink()
    assert modules(script("run_dqn.sh")[1]) == ["venv", "pip", "msrl"]


def test_the_installation_is_heard_only_when_it_fails(script):
    failed, _ = script("run_dqn.sh", FAKE_PIP_FAILS="1")
    assert "pip talks\npip warns\nerror:" in failed.stderr and "venv " not in failed.stderr
    done, calls = script("run_dqn.sh")
    assert "pip" in modules(calls) and (done.stderr, len(done.stdout.splitlines())) == ("", 1)


def test_arguments_arrive_as_they_were_written(script):
    out = "a b/$(echo 1) '输出'"
    _, calls = script(
        "run_dqn.sh", "--seed", "4", "--out", out, "--device=GPU", "--steps=9", "--device-id", "2"
    )
    where = ["--device=GPU", "--device-id=2"]
    assert calls[-2][2:] == [
        "train",
        "DQN",
        "CartPole-v1",
        f"--out={out}",
        "--resume",
        *where,
        "--seed",
        "4",
        "--steps=9",
    ]
    assert calls[-1][1:] == [*where, "--", out]
    first, second = (script("run_dqn.sh")[1][-1][-1] for _ in range(2))
    assert first != second and Path(first).parent == script.checkout / "runs"


def test_help_and_mistakes_install_nothing(script):
    for arguments, variables, status, text in [
        (["--help"], {}, 0, "--seed"),
        (["--out"], {}, 1, "--out needs a value"),
        ([], {"FAKE_VERSION": "3.13.1"}, 1, "3.10, 3.11 or 3.12, and .* is Python 3.13.1"),
        ([], {"PYTHON": "no-such-python"}, 1, "no-such-python was not found"),
    ]:
        done, calls = script("run_dqn.sh", *arguments, **variables)
        assert (done.returncode, calls) == (status, []) and re.search(text, done.stdout + done.stderr)


def test_run_dqn_learns_cartpole_from_any_folder(tmp_path):
    (tmp_path / "callbacks.py").write_text("raise RuntimeError('the user has a module of this name')")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHON": sys.executable}, "capture_output": True}
    done = subprocess.run(["bash", ROOT / "scripts/run_dqn.sh", "--out", "结果 1"], text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Engine: native" in done.stdout and "steps/s" in done.stdout and "WARNING" not in done.stdout
    assert float(re.match(r"Evaluate result is ([\d.]+)", done.stdout.splitlines()[-1])[1]) >= 475
    assert sorted(os.listdir(tmp_path)) == ["callbacks.py", "结果 1"]
    scored = subprocess.run([sys.executable, "-m", "msrl", "eval", "结果 1", "--json"], check=True, **options)
    assert json.loads(scored.stdout)["mean_return"] >= 475


@pytest.mark.slow
def test_killed_runs_end_as_an_unbroken_one():
    command = [sys.executable, ROOT / "scripts/kill_test.py", "--kills=8", "--steps=2400"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("8 kills")


@pytest.mark.slow
def test_killed_runs_on_a_users_compiled_class_do_too():
    command = [sys.executable, ROOT / "scripts/kill_test.py", "--fresh", "--kills=4", "--steps=2400"]
    command += [
        f"--env={ROOT}/tests/msrl/blocks/envs/host/test_translated.py:Shop",
        "--set=env_backend=compiled",
    ]
    done = subprocess.run([*command, "--set=learning_starts=200"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("4 kills")


def test_git_bash_on_windows_is_sent_to_wsl(script):
    done, calls = script("run_dqn.sh", OSTYPE="msys")
    assert done.returncode == 1 and "WSL" in done.stderr and not calls
