"""Opening a run imports and calls nothing that its user has not asked for."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import msrl
from msrl.agent.runs import trust
from msrl.agent.runs.trust import UntrustedError
from msrl.cli import main
from tests.released.cases import FIXTURES

MODULE = """
import pathlib
import gymnasium
pathlib.Path("imported").touch()
def make(**arguments):
    return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(autouse=True)
def _new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(trust, "_given_here", set())
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("gift.py").write_text(MODULE)
    yield
    sys.modules.pop("gift", None)


def downloaded(key, name):
    run = shutil.copytree(FIXTURES / "format-1-075a0fc" / "dqn-fork", Path("run"))
    info = json.loads((run / "run.json").read_text())
    if key == "env_kwargs":
        info["settings"][key] = {"make": {"ids": [name]}}
        (run / "config.yaml").write_text(yaml.safe_dump(info["settings"]))
    else:
        (info if key in info else info["extras"])[key] = name
    (run / "run.json").write_text(json.dumps(info))
    return run


@pytest.mark.parametrize("name", ["gift:make", "gift.py:make", "gift:Gift-v0", "shutil:rmtree"])
@pytest.mark.parametrize("key", ["algorithm", "environment", "eval_env", "model", "env_kwargs"])
def test_every_way_in_refuses_every_stored_name(key, name, capsys):
    run = downloaded(key, name)
    attempts = [lambda: msrl.load(run), lambda: msrl.load_policy(run / "best")]
    if key not in ("algorithm", "environment"):  # a resume is given those two
        attempts.append(lambda: msrl.DQNAgent("CartPole-v1", seed=3, exp_name=run, resume=True))
    for attempt in attempts:
        with pytest.raises(UntrustedError, match=f"{name}.*trust=True, or --trust"):
            attempt()
    for command in (["eval", "run"], ["eval", "."], ["export", "run"], ["train", "--from", "run"]):
        assert main(command) == 1 and name in capsys.readouterr().err
    assert not Path("imported").exists()


def test_a_fork_that_is_resumed_is_checked_too(capsys):
    shutil.copytree(FIXTURES / "format-1-075a0fc" / "dqn-fork", "parent")
    info = json.loads((file := downloaded("environment", "gift:make") / "run.json").read_text())
    info["extras"]["forked_from"]["run"] = "parent"
    file.write_text(json.dumps(info))
    assert main(["train", "--from", "parent", "--out", "run", "--resume"]) == 1
    assert "gift:make" in capsys.readouterr().err and not Path("imported").exists()


def test_consent_is_given_once_and_kept_outside_the_run():
    run = downloaded("environment", "gift:make")
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(ValueError, match="trust must be True or False"):
        msrl.load_policy(run, trust="no")
    assert msrl.load_policy(run, env="CartPole-v1").steps == 256 and not Path("imported").exists()
    assert main(["eval", "run", "--episodes", "1", "--trust"]) == 0
    trust._given_here.clear()  # as in another process
    assert msrl.load_policy(run).steps == 256
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def test_a_name_that_the_user_has_given_needs_no_consent():
    msrl.DQNAgent("gift:make", eval_env="gift.py:make", cfg={"env_kwargs": {"by": "json:loads"}}).close()
    trust._given_here.clear()
    assert trust.untrusted(["gift:make", "gift.py:make", "json:loads", "gift:other"]) == ["gift:other"]


def test_another_module_under_a_known_name_needs_it(tmp_path, monkeypatch):
    trust.remember(["gift:make"])
    Path("gift.py").write_text(MODULE + "# edited where it is\n")
    assert trust.untrusted(["gift:make"]) == []
    (tmp_path / "download").mkdir()
    (tmp_path / "download/gift.py").write_text(MODULE)  # what it imports may be another file there
    monkeypatch.chdir(tmp_path / "download")
    assert trust.untrusted(["gift:make"]) == ["gift:make"]


def test_an_id_that_looks_like_a_file_still_names_a_module():
    Path("extra").mkdir()
    Path("extra/__init__.py").write_text(MODULE)
    assert list(trust.names_in({"id": "extra.py:CartPole-v1"})) == ["extra.py:CartPole-v1"]


def test_built_in_names_and_registered_ids_need_none():
    free = ["SAC", "Taxi-v4", "gymnasium:Taxi-v4", "gymnasium.envs.toy_text.taxi:TaxiEnv"]
    free += ["msrl.algorithms.sac:SACTrainer", "msrl.blocks.envs.tasks.classic_control:Pendulum"]
    others = ["gymnasium:make", "msrl.blocks.storage.disk:replace_content", "gift:Taxi-v4"]
    assert trust.untrusted(free + others) == others
    assert list(trust.names_in({"host": "localhost:80", "at": "12:30", "path": "C:/data"})) == []


def test_a_home_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "home").write_text("a file")
    trust.remember(["gift:make"])
    assert trust.untrusted(["gift:make"]) == []
