import contextlib
import io
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import msrl
from msrl.agent import catalogue
from msrl.blocks.storage.run_folder import RunFolder
from msrl.cli import main

COIN = '''
import gymnasium
import numpy as np


class Coin(gymnasium.Env):
    """Call the side that is shown."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, stake=1):
        print("a coin is minted")
        self.stake = stake

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        return self.side, self.stake * (1.0 if action == self.side else -1.0), True, False, {}

    def render(self):
        return np.full((16, 16, 3), 255 * self.side, np.uint8)
'''


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def answer(*arguments):
    status, out, err = run(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def job(project):
    options = [
        "--config",
        project / "配置.yaml",
        "--set",
        "env_kwargs.stake=3",
        "--steps",
        "6e2",
        "--seed",
        1,
    ]
    return ["train", "dqn", f"{project}/my env.py:Coin", *options, "--out", project / "运行 a", "--resume"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder with their environment, their settings and a finished run."""
    folder = tmp_path_factory.mktemp("我的 项目")
    (folder / "my env.py").write_text(COIN)
    (folder / "配置.yaml").write_bytes(
        b"\xef\xbb\xbftotal_steps: 1e3\r\nlearning_starts: '50'\r\nbatch_size: 16\r\n"
    )
    status, out, err = run(*job(folder))
    assert status == 0, err
    (folder / "output").write_text(out)
    return folder


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_ends_with_a_command_that_evaluates(project):
    out = (project / "output").read_text()
    assert "no recipe" in out and "Engine: native" in out and "Done: 600 steps" in out
    command = shlex.split(out.splitlines()[-1].removeprefix("Evaluate it with: "))
    assert command[:2] == ["msrl", "eval"]
    report = answer(*command[1:], "--episodes", 7)
    assert (report["mean_return"], report["returns"], report["steps"]) == (3, [3] * 7, 600)


def test_the_same_job_does_nothing_once_finished_also_after_a_move(project):
    moved = shutil.copytree(project, Path("moved").absolute())
    before = (moved / "运行 a/metrics.csv").read_bytes()
    report = answer(*job(moved))
    assert (report["steps"], report["stop_reason"], report["best_return"]) == (600, "steps", 3)
    assert (moved / "运行 a/metrics.csv").read_bytes() == before
    status, _, err = run(*job(moved)[:-1])
    assert status == 1 and "--resume" in err and "--overwrite" in err
    assert answer(*job(moved)[:-1], "--overwrite", "--steps", 0, "--no-save-buffer")["steps"] == 0
    assert RunFolder.open(moved / "运行 a").checkpoints.newest().parts == ("state",)


def test_eval_compares_runs_on_the_same_episodes(project):
    path = project / "运行 a"
    newest, best = answer("eval", path, path / "best", "--stats", "winrate", "--video")["runs"]
    assert (newest["wins"], newest["losses"], best["win_rate"]) == (20, 0, 1)
    assert best["steps"] == answer("eval", path, "--best", "--stats", "none")["steps"] < newest["steps"]
    assert best["difference"] == {"mean": 0, "ci95": [0, 0]}
    assert Path(newest["videos"][0]).stat().st_size > 0
    table = run("eval", path, path / "best")[1]
    assert "3.00 to 3.00" in table and "on the same episodes: +0.00" in table


def test_a_file_of_the_same_name_with_other_rules_is_another_environment(project):
    other = shutil.copytree(project, Path("other").absolute())
    (other / "my env.py").write_text(COIN.replace("-1.0", "-100.0"))
    status, _, err = run(*job(other))
    assert status == 1 and "holds another run: environment is" in err


def test_eval_sums_up_seeds_and_compares_only_within_one_environment(project):
    for name, seed, stake in [("a", 1, 3), ("b", 2, 3), ("c", 3, 3), ("d", 1, 5)]:
        copy = shutil.copytree(project / "运行 a", Path("study", name))
        for file, old, new in [
            ("run.json", '"seed": 1', f'"seed": {seed}'),
            ("run.json", '"stake": 3', f'"stake": {stake}'),
            ("config.yaml", "stake: 3", f"stake: {stake}"),
        ]:
            (copy / file).write_text((copy / file).read_text().replace(old, new))
    Path("study/curves.png").touch()
    status, out, err = run("eval", *sorted(Path("study").iterdir()), "--episodes", 2)
    assert status == 0 and "warning: study/d played in another environment than study/a" in err
    assert "{'stake': 3} (3 seeds)" in out and "against" not in out
    run("train", "DQN", "CartPole-v1", "--steps", 0, "--out", "study/never trained")
    report = answer("eval", "study", "--episodes", 2)
    assert ["difference" in each for each in report["runs"]] == [False, True, True, False]
    groups = [(each["seeds"], each["median_return"], each["ci95"]) for each in report["groups"]]
    assert groups == [([1, 2, 3], 3, [3, 3]), ([1], 5, None)]
    first, last = answer("eval", "study/a", "study/d", "--set", "env_kwargs.stake=7")["runs"]
    assert (first["mean_return"], last["difference"]["mean"]) == (7, 0)
    assert "keeps its settings" in run("eval", "study/a", "--set", "gamma=0.5")[2]


def test_train_says_whether_the_recipe_applies():
    arguments = ["train", "DQN", "CartPole-v1", "--steps", 0]
    assert "DQN's recipe for CartPole-v1" in run(*arguments, "--out", "with")[1]
    assert "recipe" not in run(*arguments, "--out", "without", "--no-recipe")[1]
    assert [RunFolder.open(path).settings()["dueling"] for path in ("with", "without")] == [True, False]


def test_export_and_plot(project):
    path = project / "运行 a"
    file = answer("export", path)["path"]
    session = onnxruntime.InferenceSession(file)
    assert session.run(None, {"observation": [[1, 0], [0, 1]]})[0].tolist() == [0, 1]
    assert answer("export", path, "--format", "MindIR", "--out", "模型 1")["path"].endswith("模型 1.mindir")
    assert Path(answer("plot", path)["path"]).read_bytes().startswith(b"\x89PNG")


def test_an_algorithm_from_a_file():
    Path("mine.py").write_text("from msrl.algorithms import DQNTrainer\nclass Mine(DQNTrainer): pass")
    path = answer("train", "mine.py:Mine", "CartPole-v1", "--steps", 20)["path"]
    assert type(msrl.load(path).trainer).__name__ == "Mine"


def test_list_tells_what_was_run(tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text(
        "algorithm,env,steps,seeds,returns,median,seconds,target\n"
        "DQN,CartPole-v1,50000,0 1 2,500 490 480,490,2.5,475\n"
        "DQN,Acrobot-v1,100000,0,-300,-300,9,-100\n"
    )
    monkeypatch.setattr(catalogue.registry, "RECIPES", tmp_path)
    rows = {line.split()[1]: line.split()[2:] for line in run("list", "dqn")[1].splitlines() if line}
    assert rows["CartPole-v1"] == ["reached", "490.0", "475", "3", "50,000", "2"]
    assert rows["Acrobot-v1"][:2] == ["below", "target"] and rows["ALE/Pong-v5"] == ["not", "run"]
    (recipe,) = answer("list", "cartpole-v1", "DQN")["recipes"]
    assert recipe["result"]["returns"] == [500, 490, 480]


def test_listed_settings_are_a_config_file():
    Path("all.yaml").write_text(run("list", "SAC", "Pendulum-v1", "--settings")[1])
    table = msrl.algorithms.trainer_class("SAC").Settings
    assert table.resolve("all.yaml") == table.resolve(catalogue.recipe_file("SAC", "Pendulum-v1"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "train"),
        ("train DQN", "ENV"),
        ("train DQM CartPole-v1", "Did you mean DQN"),
        ("train DQN LunarLander-v2", "Use LunarLander-v3"),
        ("train DQN nowhere.py:Env", "does not exist"),
        ("train nowhere.py:Mine CartPole-v1", "does not exist"),
        ("train TD3 CartPole-v1", "These can"),
        ("train DQN CartPole-v1 --steps many", "whole number"),
        ("train DQN CartPole-v1 --steps nan", "whole number"),
        ("train DQN CartPole-v1 --steps 1e12", "at most"),
        ("train DQN CartPole-v1 --seed -1", "whole number"),
        ("train DQN CartPole-v1 --target-return nan", "number"),
        ("train DQN CartPole-v1 --set gama=0.9", "Did you mean gamma"),
        ("train PPO CartPole-v1 --set n_timesteps=1e5", "Here that is total_steps."),
        ("train DQN CartPole-v1 --set n_steps=3", "Here that is n_step."),
        ("train PPO CartPole-v1 --set optimize_memory_usage=true", "no such feature"),
        ("train PPO CartPole-v1 --set seed=1", "--seed"),
        ("train DQN CartPole-v1 --set gamma=2", "gamma"),
        ("train DQN CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train DQN CartPole-v1 --config missing.yaml", "missing.yaml"),
        ("train DQN CartPole-v1 --engine fast", "no engine"),
        ("train DQN CartPole-v1 --device-id 1", "the device is CPU"),
        ("train DQN CartPole-v1 --resume --overwrite", "Choose between"),
        ("eval nowhere", "does not exist"),
        ("eval .", "no run.json"),
        ("plot .", "holds no run"),
        ("plot . --out plot.txt", ".png"),
        ("export . --format torch", "no format"),
        ("list DQM", "Did you mean DQN"),
        ("list Hopper-v3", "Use Hopper-v5"),
    ],
)
def test_a_mistake_gets_one_line(command, cause):
    status, out, err = run(*command.split())
    assert status in (1, 2) and out == ""
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err
    assert not list(Path().iterdir())


def test_a_missing_device_is_one_line():
    command = [
        sys.executable,
        "-m",
        "msrl",
        "train",
        "DQN",
        "CartPole-v1",
        "--steps",
        "0",
        "--device",
        "ascend",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        pytest.skip("This machine has an Ascend card.")
    assert done.stderr.count("\n") == 1 and "CANN" in done.stderr and not list(Path().iterdir())


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("engine", "number"), [("native", signal.SIGTERM), ("graph", signal.SIGINT)])
def test_in_a_terminal_there_is_a_bar_and_a_signal_saves(engine, number):
    arguments = ["train", "PG", "CartPole-v1", "--set=total_steps=1e9", "--set=n_steps=64", "--out=a b"]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "msrl", *arguments, f"--engine={engine}"],
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a CI job may ignore it
    )
    os.close(theirs)
    screen = b""
    try:
        with contextlib.suppress(OSError):  # a terminal ends with an error
            while b" left" not in screen and (more := os.read(ours, 4096)):
                screen += more
            process.send_signal(number)
            while more := os.read(ours, 4096):
                screen += more
        assert process.wait(60) == 128 + number, screen.decode()
    finally:
        process.kill()
        os.close(ours)
    text, steps = screen.decode(), RunFolder.open("a b").checkpoints.newest().extras["steps"]
    assert "━" in text and "steps/s" in text and f"Engine: {engine}" in text
    assert steps > 0 and f"step {steps:,} is saved" in text and "--out 'a b' --resume" in text
    assert "Traceback" not in text and "WARNING" not in text and os.listdir() == ["a b"]
