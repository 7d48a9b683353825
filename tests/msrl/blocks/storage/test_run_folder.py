import itertools
import json
import os
import subprocess
import sys

import pytest

from msrl.blocks.storage.run_folder import RunFolder, RunLockedError
from msrl.errors import UsageError

RUN = {
    "algorithm": "DQN",
    "environment": "CartPole-v1",
    "seed": 3,
    "settings": {"gamma": 0.9, "net_arch": (4,)},
}


def create(path, **changes):
    return RunFolder.create(path, **{**RUN, **changes})


def test_a_moved_run_opens(tmp_path):
    create(tmp_path / "a" / "b", extras={"note": "训练"}).close()
    run = RunFolder.open((tmp_path / "a" / "b").rename(tmp_path / "我的 run"))
    assert [run.info[key] for key in ("format", "algorithm", "seed", "extras")] == [
        1,
        "DQN",
        3,
        {"note": "训练"},
    ]
    assert run.info["versions"]["mindspore"].startswith("2.")
    assert run.settings() == {"gamma": 0.9, "net_arch": [4]}
    assert run.checkpoints.newest() is None


def test_an_old_run_is_replaced_only_on_request(tmp_path):
    create(tmp_path, resume=True).close()
    (tmp_path / "metrics.csv").write_text("old")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="already holds a run"):
        create(tmp_path)
    create(tmp_path, resume=True).close()
    assert (tmp_path / "metrics.csv").exists()
    with create(tmp_path, overwrite=True, seed=4) as run:
        assert run.info["seed"] == 4
    assert sorted(p.name for p in tmp_path.glob("[!.]*")) == ["config.yaml", "notes.txt", "run.json"]


def test_links_in_a_folder_from_elsewhere_lead_no_write_outside(tmp_path):
    create(tmp_path / "run").close()
    (mine := tmp_path / "mine").write_text("mine")
    for name in (".partial-run.json", ".partial-config.yaml", "metrics.csv"):
        (tmp_path / "run" / name).symlink_to(mine)
    create(tmp_path / "run", resume=True, settings={"gamma": 0.5}, may_change=["gamma"]).close()
    create(tmp_path / "run", overwrite=True).close()
    assert mine.read_text() == "mine"


def test_resume_needs_the_same_run(tmp_path):
    create(tmp_path).close()
    with pytest.raises(UsageError, match="seed is 3 there and 4 here"):
        create(tmp_path, resume=True, seed=4)
    with pytest.raises(UsageError, match=r"gamma is 0\.9 there and 0\.5 here"):
        create(tmp_path, resume=True, settings={"gamma": 0.5})
    with create(tmp_path, resume=True, settings={"gamma": 0.5}, may_change=["gamma"]) as run:
        assert run.settings() == {"gamma": 0.5}


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_foreign_folder_is_left_alone(tmp_path, name, options):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=r"not a run's folder|not written by msrl"):
        create(tmp_path, **options)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(name, "{}")]


def test_what_cannot_be_opened(tmp_path):
    for path, message in [(tmp_path / "no", "does not exist"), (tmp_path, "has no run.json")]:
        with pytest.raises(UsageError, match=message):
            RunFolder.open(path)
    for text, message in [
        (json.dumps({"format": 2}), "format 2, from a newer msrl"),
        ('{"for', "is damaged"),
    ]:
        (tmp_path / "run.json").write_text(text)
        with pytest.raises(UsageError, match=message):
            RunFolder.open(tmp_path)


def test_creation_can_die_at_any_sync(tmp_path, monkeypatch):
    for fatal in range(5):
        calls = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(
                os, "fsync", lambda _, calls=calls, fatal=fatal: next(calls) == fatal and sys.exit()
            )
            create(tmp_path / str(fatal))
        with create(tmp_path / str(fatal), resume=True) as run:
            assert run.settings()["gamma"] == 0.9


def test_lock_refuses_writers_only_and_dies_with_its_process(tmp_path):
    script = f"""
import os, sys
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.metrics import read_metrics
run = RunFolder.create(sys.argv[1], **{RUN!r})
RunFolder.open(sys.argv[1]).checkpoints.newest()
if not os.fork():  # like an environment's worker, it outlives its parent
    print("mindspore" in sys.modules, flush=True)
sys.stdin.read()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as child:
        assert child.stdout.readline() == b"False\n"
        with pytest.raises(RunLockedError, match="in use"):
            create(tmp_path, overwrite=True)
        assert RunFolder.open(tmp_path).info["seed"] == 3
        child.kill()
        child.wait()
        with create(tmp_path, resume=True), pytest.raises(RunLockedError):
            RunFolder.open(tmp_path).lock()


def test_a_config_that_is_cut_anywhere_or_deleted_comes_back(tmp_path):
    settings = {"gamma": 0.995, "net_arch": [64, 32], "env_kwargs": {"name": "训练"}, "steps": 1000}
    create(tmp_path, settings=settings).close()
    config = tmp_path / "config.yaml"
    whole = config.read_bytes()
    for length in [None, *range(len(whole) - 1)]:
        config.unlink() if length is None else config.write_bytes(whole[:length])
        with pytest.warns(UserWarning, match=r"config\.yaml is missing or cut short"):
            assert RunFolder.open(tmp_path).settings() == settings
            assert length is None or config.read_bytes() == whole[:length], "reading writes nothing"
            create(tmp_path, settings=settings, resume=True).close()
        assert config.read_bytes() == whole


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_config_that_ends_in_zeros_comes_back(tmp_path):
    create(tmp_path).close()
    config, settings = tmp_path / "config.yaml", RunFolder.open(tmp_path).settings()
    whole = config.read_bytes()
    for length in (0, 5):
        config.write_bytes(whole[:length].ljust(len(whole), b"\0"))
        with pytest.warns(UserWarning, match="cut short"):
            assert RunFolder.open(tmp_path).settings() == settings


def test_an_edited_config_is_reported_unless_only_its_form_changed(tmp_path):
    create(tmp_path).close()
    (tmp_path / "config.yaml").write_bytes(b"\xef\xbb\xbf# mine\r\nnet_arch:\r\n- 4\r\ngamma: 9e-1")
    assert RunFolder.open(tmp_path).settings() == {"gamma": 0.9, "net_arch": [4]}
    (tmp_path / "config.yaml").write_text("gamma: 0.5\nnet_arch: [4]\n")
    with pytest.warns(UserWarning, match=r"gamma was 0\.9 and is 0\.5"):
        create(tmp_path, resume=True, settings={"gamma": 0.5, "net_arch": [4]}).close()
    assert RunFolder.open(tmp_path).settings()["gamma"] == 0.5
