"""The run callbacks with the storage under them: checkpoints, best sets and metrics."""

import errno
import itertools
import math
import os
import shutil
import struct

import numpy as np
import pytest
from mindspore import nn
from tensorboardX.proto.event_pb2 import Event

from msrl import Trainer
from msrl.blocks.state import named_state, variable, write, zeros
from msrl.blocks.storage.disk import CheckpointError, DamagedError, StorageWarning, WriteError
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord, load_state
from msrl.callbacks import Callback, EvaluateCallback
from msrl.callbacks import run as run_module
from msrl.callbacks.loss import DivergedError
from msrl.callbacks.run import MetricsCallback, SaveCallback

SCORES = [0, 1, 3, 2, 5, 4, 9, 6, 7]


class Toy(Trainer):
    def __init__(self, rows=50):
        super().__init__(nn.Cell())
        self.msrl.buffer = nn.Cell()
        self.msrl.buffer.rows = zeros((rows, 2))
        self.net = nn.Cell()
        self.net.weight = variable([1.0])
        self.count = variable(0, np.int32)

    def train_one_episode(self):
        count, rows = int(self.count.asnumpy()), self.msrl.buffer.rows.asnumpy().copy()
        rows[count % len(rows)] = self.net.weight.asnumpy()
        write(self.msrl.buffer.rows, rows)
        write(self.net.weight, rows.mean() + count)
        write(self.count, count + 1)
        return rows.mean(), count, 10, count * 2

    def evaluate(self):
        return SCORES[int(self.count.asnumpy())]

    def trainable_variables(self):
        return {"net": self.net}


def train(path, until, *callbacks, trainer=None, save_buffer=True, **saving):
    trainer = trainer or Toy()
    with RunFolder.create(path, algorithm="Toy", environment=None, seed=0, settings={}, resume=True) as run:
        record = RunRecord(run, trainer, columns=["twice"], save_buffer=save_buffer)
        own = [
            SaveCallback(record, **(saving or {"every_steps": 20})),
            MetricsCallback(record, lambda p: [p.others]),
        ]
        trainer.train(until - record.episode, [*own, *(callbacks or [EvaluateCallback(1)])])
    return trainer


def event_steps(folder):
    steps = []
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            steps += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "return"]
    return steps


def outcome(path):
    run, trainer = RunFolder.open(path), Toy()
    load_state(trainer, run.checkpoints.newest())
    metrics = read_metrics(run.metrics_path)
    del metrics["seconds"]
    state = {key: value.asnumpy().tobytes() for key, value in named_state(trainer).items()}
    best = run.best.newest()
    return state, metrics, event_steps(run.tensorboard_path), (best.episode, best.extras["score"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    train(path, 8)
    return outcome(path)


def test_what_a_run_leaves(tmp_path, unbroken):
    _, metrics, events, best = unbroken
    assert metrics["steps"] == list(range(10, 90, 10))
    assert (metrics["eval_return"], metrics["twice"]) == (SCORES[1:], list(range(0, 16, 2)))
    assert events == [(10 * n + 10, n) for n in range(8)]
    assert best == (6, 9)
    trained, fresh = train(tmp_path, 7), Toy()
    run = RunFolder.open(tmp_path)
    assert run.checkpoints.names() == ["000003", "000004"]
    assert len(run.best.names()) == 1
    fresh.load_and_eval(run.checkpoints.newest().path)
    assert fresh.net.weight.asnumpy() == trained.net.weight.asnumpy()
    with pytest.raises(CheckpointError, match="is a run's folder"):
        fresh.train(1, ckpt_path=tmp_path)


def test_resume_from_every_moment_of_saving(tmp_path, unbroken, monkeypatch):
    """A copy of the folder at a sync or a removal is what a kill at that moment would leave."""
    copies = []

    def copy(*_, **__):
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))

    def copy_and_remove(*arguments, remove=os.rmdir, **options):
        copy()
        remove(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy)
        patch.setattr(os, "rmdir", copy_and_remove)
        train(tmp_path / "run", 6)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert len(copies) > 60
    for path in copies:
        train(path, 8)
        assert outcome(path) == unbroken
        assert not list(path.rglob(".partial-*"))


@pytest.mark.parametrize("name", ["manifest.json", "state.bin", "buffer.bin", "net/net_6.ckpt"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_is_named_and_kept_and_the_set_before_is_used(tmp_path, unbroken, name, damage):
    train(tmp_path, 6)
    file = tmp_path / "checkpoints/000003" / name
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    if damage != "delete":
        file.write_bytes(data if damage == "flip" else data[:2])
    with pytest.warns(StorageWarning) as caught:
        assert train(tmp_path, 4).episodes_done == 4
    assert str(file) in str(caught[0].message)
    assert RunFolder.open(tmp_path).best.newest().extras["score"] == 5
    train(tmp_path, 8)
    assert outcome(tmp_path) == unbroken
    assert (tmp_path / "checkpoints/000003-damaged").is_dir()


def test_nothing_is_applied_or_removed_without_a_set_that_is_intact_and_fits(tmp_path):
    train(tmp_path, 4)
    trainer, before = Toy(rows=60), sorted(tmp_path.rglob("*"))
    with pytest.raises(CheckpointError, match=r"msrl\.buffer\.rows is float32 \(50, 2\) there"):
        train(tmp_path, 8, trainer=trainer)
    for file in tmp_path.glob("checkpoints/*/buffer.bin"):
        file.write_bytes(b"")
    with pytest.raises(DamagedError, match="No intact checkpoint"):
        train(tmp_path, 8, trainer=trainer)
    assert trainer.count.asnumpy() == 0
    assert sorted(tmp_path.rglob("*")) == before
    assert RunFolder.open(tmp_path).checkpoints.newest(skip_parts=["buffer"]).episode == 4


def test_state_that_is_newer_than_a_checkpoint_may_begin_at_zero(tmp_path):
    train(tmp_path, 3)
    trainer = Toy()
    trainer.newer = variable([5.0, 5.0])
    with pytest.raises(CheckpointError, match="it lacks newer"):
        train(tmp_path, 3, trainer=trainer)
    trainer.newer.zero_if_absent = True
    train(tmp_path, 3, trainer=trainer)
    assert (trainer.count.asnumpy(), trainer.newer.asnumpy().tolist()) == (3, [0, 0])


def test_buffer_can_be_left_out(tmp_path):
    train(tmp_path, 3, save_buffer=False)
    trainer = train(tmp_path, 3)
    assert not list(tmp_path.rglob("buffer.bin"))
    assert (trainer.count.asnumpy(), trainer.msrl.buffer.rows.asnumpy().any()) == (3, False)


@pytest.mark.parametrize("syncs_left", range(0, 16, 3))
def test_full_disk(tmp_path, unbroken, monkeypatch, syncs_left):
    def fsync(_, calls=itertools.count()):  # noqa: B008
        if next(calls) >= syncs_left:
            raise OSError(errno.ENOSPC, "No space left on device")

    train(tmp_path, 4)
    with monkeypatch.context() as patch, pytest.raises(WriteError, match="the disk is full"):
        patch.setattr(os, "fsync", fsync)
        train(tmp_path, 8)
    assert RunFolder.open(tmp_path).checkpoints.names()[:2] == ["000001", "000002"]
    assert not list(tmp_path.rglob(".partial-*"))
    train(tmp_path, 8)
    assert outcome(tmp_path) == unbroken


@pytest.mark.parametrize("fault", ["loss", "weight", "exception"])
def test_a_fault_saves_nothing(tmp_path, fault):
    class Faulty(Toy):
        def train_one_episode(self):
            loss, *rest = super().train_one_episode()
            if self.count.asnumpy() < 3:
                return loss, *rest
            if fault == "exception":
                raise ZeroDivisionError
            if fault == "weight":
                write(self.net.weight, math.nan)
            return math.nan if fault == "loss" else loss, *rest

    with pytest.raises(ZeroDivisionError if fault == "exception" else DivergedError):
        train(tmp_path, 3, trainer=Faulty())
    run = RunFolder.open(tmp_path)
    assert (run.checkpoints.newest().episode, run.best.newest().episode) == (2, 2)


def test_slow_saves_become_rarer(tmp_path, monkeypatch):
    clock, saves = [0.0], []

    class Second(Callback):
        def episode_end(self, params):
            clock[0] += 1

    def save(record):
        saves.append(record.episode)
        clock[0] += 1

    monkeypatch.setattr(run_module, "monotonic", lambda: clock[0])
    monkeypatch.setattr(RunRecord, "save", save)
    train(tmp_path, 80, Second(), seconds=5)
    assert saves == [5, 39, 73, 80]


def test_events_are_thinned_and_the_csv_is_not(tmp_path):
    train(tmp_path, 2000, Callback(), seconds=1000)
    events = event_steps(tmp_path / "tensorboard")
    assert len(events) < 700
    assert events[-1][0] == 20_000
    assert read_metrics(tmp_path / "metrics.csv")["return"] == list(range(2000))


def test_cut_metrics_file(tmp_path):
    train(tmp_path, 4)
    file = tmp_path / "metrics.csv"
    file.write_bytes(file.read_bytes()[:-5])
    assert read_metrics(file)["episode"] == [1, 2, 3]
    with pytest.warns(StorageWarning, match="cut or edited"):
        train(tmp_path, 6)
    assert read_metrics(file)["episode"] == [1, 2, 3, 5, 6]
