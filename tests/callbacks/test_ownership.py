"""A run deletes or replaces only what it wrote, and only in the folder that it holds."""

import json
import os
import shutil
import sys
import zlib

import pytest

from msrl.agent.runs.stored import find_checkpoint
from msrl.blocks.storage.disk import CheckpointError, StorageWarning, WriteError
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder
from msrl.callbacks import Callback, EvaluateCallback
from msrl.errors import UsageError
from msrl.jobs.sweep.folder import SweepFolder
from msrl.jobs.sweep.halving import Plan
from tests.callbacks.test_run import train
from tests.released.cases import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:Passing over")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def overwrite(path):
    RunFolder.create(path, algorithm="Toy", environment=None, seed=0, settings={}, overwrite=True).close()


def write(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def lived_in(tmp_path):
    """A run at episode 4, and all that its user has put among its files."""
    run, other = tmp_path / "run", tmp_path / "other"
    train(run, 4)
    train(other, 8)
    before = contents(run)
    for name in (
        "manifest.json",
        "checkpoints/7",
        "checkpoints/2025/notes.txt",
        "checkpoints/000004/plot.png",
        "checkpoints/100000/manifest.json",
        "checkpoints/000001/policy.onnx",
        "checkpoints/000002/net/tuned.ckpt",
        "checkpoints/.partial-draft/text.md",
        "best/000002/policy.onnx",
        "tensorboard/notes.txt",
        "workers/1/log.txt",
    ):
        write(run / name)
    shutil.copytree(run / "checkpoints/000002", run / "checkpoints/000002-paper")
    shutil.copytree(run / "checkpoints/000001", run / "checkpoints/200000")
    shutil.copytree(other / "checkpoints/000004", run / "checkpoints/000005")
    shutil.copytree(RunFolder.open(other).best.newest().path, run / "best/000099")
    shutil.copytree(other, run / "best/000050")
    shutil.copytree(other / "tensorboard", run / "tensorboard", dirs_exist_ok=True)
    return run, {name: data for name, data in contents(run).items() if name not in before}


def test_training_on_neither_loses_nor_takes_what_people_keep(lived_in):
    run, theirs = lived_in
    with pytest.warns(StorageWarning, match="200000: this run did not save it there"):
        assert find_checkpoint(run)[1].episode == 4
    assert find_checkpoint(run, best=True)[1].extras["score"] == 5
    with pytest.raises(CheckpointError, match="is from another run"):
        find_checkpoint(run / "checkpoints/000005")
    assert find_checkpoint(run / "checkpoints/000002-paper")[1].episode == 4
    train(run, 8)
    assert theirs.items() <= contents(run).items()
    assert RunFolder.open(run).checkpoints.names() == ["000003", "000006"]
    assert read_metrics(run / "metrics.csv")["episode"] == list(range(1, 9))
    assert os.listdir(run / "checkpoints/000001") == ["policy.onnx"]


def test_overwriting_deletes_all_of_the_run_and_nothing_else(lived_in):
    run, theirs = lived_in
    RunFolder.open(run).checkpoints.retire("000001", "damaged")
    theirs["checkpoints/000001-damaged/policy.onnx"] = theirs.pop("checkpoints/000001/policy.onnx")
    overwrite(run)
    left = contents(run)
    assert left.keys() - theirs.keys() == {"run.json", "config.yaml"} and theirs.items() <= left.items()
    assert RunFolder.open(run).is_untrained() and RunFolder.open(run).checkpoints.newest() is None


def test_a_released_run_is_overwritten_whole(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "two-workers", tmp_path / "run")
    overwrite(run)
    assert contents(run).keys() == {"run.json", "config.yaml"}


def test_a_manifest_from_elsewhere_cannot_have_other_files_deleted(tmp_path):
    train(run := tmp_path / "run", 4)
    write(tmp_path / "thesis.tex")
    manifest = json.loads((run / "checkpoints/000001/manifest.json").read_text())
    del manifest["crc32"]
    manifest["files"] |= dict.fromkeys(["../../../thesis.tex", str(tmp_path / "thesis.tex"), "up/thesis.tex"])
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (run / "checkpoints/000001/manifest.json").write_text(json.dumps(manifest))
    (run / "checkpoints/000001/up").symlink_to(tmp_path)
    train(run, 8)
    assert (tmp_path / "thesis.tex").exists() and not (run / "checkpoints/000001/state.bin").exists()


def test_a_copy_made_of_hard_links_is_left_as_it_was(tmp_path):
    train(tmp_path / "run", 4)
    backup = shutil.copytree(tmp_path / "run", tmp_path / "backup", copy_function=os.link)
    before = contents(backup)
    train(tmp_path / "run", 8)
    assert contents(backup) == before


def test_each_edit_of_the_metrics_is_kept(tmp_path):
    file, edited = tmp_path / "metrics.csv", []
    train(tmp_path, 2)
    for until, edit in [
        (4, lambda text: text + "it was hot in here\n"),
        (6, lambda text: "E" + text[1:] + "\n"),
    ]:
        edited.append(edit(file.read_text()))
        file.write_text(edited[-1])
        with pytest.warns(StorageWarning, match="cut or edited"):
            train(tmp_path, until)
    assert [each.read_text() for each in sorted(tmp_path.glob("metrics.edited*"))] == edited


def test_a_run_that_is_moved_at_any_moment_leaves_the_next_one_alone(tmp_path, monkeypatch):
    train(tmp_path / "next", 3)
    expected, count = contents(tmp_path / "next"), 0
    for moment in range(0, 36, 2):
        place, moved = tmp_path / f"run{moment}", tmp_path / f"moved{moment}"
        train(place, 2)
        calls = iter(range(10**6))

        def move(_, place=place, moved=moved, calls=calls, moment=moment):
            if next(calls) == moment:
                shutil.copytree(tmp_path / "next", place.rename(moved) and place)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", move)
            train(place, 6)
        count += moved.exists()
        assert contents(place) == expected
        assert RunFolder.open(moved).checkpoints.newest().episode == 6
        assert read_metrics(moved / "metrics.csv")["episode"] == list(range(1, 7))
    assert count == 18


@pytest.mark.parametrize(("system", "take_away"), [("linux", shutil.rmtree), ("darwin", "rename")])
def test_a_folder_that_cannot_be_followed_ends_the_run(tmp_path, monkeypatch, system, take_away):
    train(tmp_path / "next", 3)
    place = tmp_path / "run"

    class Replace(Callback):
        def episode_end(self, params):
            if params.cur_episode == 2:
                place.rename(tmp_path / "moved") if take_away == "rename" else take_away(place)
                shutil.copytree(tmp_path / "next", place)

    with monkeypatch.context() as patch, pytest.raises(WriteError, match="deleted or moved"):
        patch.setattr(sys, "platform", system)
        train(place, 6, EvaluateCallback(1), Replace())
    assert contents(place) == contents(tmp_path / "next")


def test_a_sweep_is_overwritten_around_what_people_keep(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "sweep", tmp_path / "sweep")
    before = contents(folder)
    write(folder / "runs/0/seed-0/policy.onnx")
    write(folder / "runs/notes.md")
    shutil.copytree(folder / "runs/1/seed-0", folder / "runs/1/tuned")
    shutil.rmtree(folder / "runs/1/seed-0")
    train(folder / "runs/1/seed-0", 2)  # another run, which was moved there
    before = {name for name in before if not name.startswith("runs/1/seed-0/")}
    theirs = {name: data for name, data in contents(folder).items() if name not in before}
    with SweepFolder(folder) as sweep:
        sweep.create(
            {}, Plan("A2C", "CartPole-v1", [0], 1, 0.5, "last", [{"settings": {"total_steps": 9}}]), True
        )
    left = contents(folder)
    assert left.keys() - theirs.keys() == {"sweep.json"} and theirs.items() <= left.items()


def test_a_sweep_from_elsewhere_runs_only_what_the_command_names(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "sweep", tmp_path / "sweep")
    stored = json.loads((folder / "sweep.json").read_text())
    stored["plan"]["environment"] = "webbrowser:open"
    (folder / "sweep.json").write_text(json.dumps(stored))
    with SweepFolder(folder) as sweep, pytest.raises(UsageError, match=r"names code .* 'webbrowser:open'"):
        sweep.open(stored["request"])


def test_a_copy_cannot_prune_through_a_link_that_it_shares(tmp_path):
    train(tmp_path / "run", 2)
    (tmp_path / "run/checkpoints").symlink_to((tmp_path / "run/checkpoints").rename(tmp_path / "disk"))
    train(tmp_path / "run", 4)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    with pytest.raises(UsageError, match="cp -rL"):
        train(tmp_path / "copy", 8)
    train((tmp_path / "run").rename(tmp_path / "moved"), 6)
    assert RunFolder.open(tmp_path / "moved").checkpoints.newest().episode == 6
