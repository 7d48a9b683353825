import errno
import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from msrl import Trainer
from msrl.blocks.state import write
from msrl.blocks.storage.disk import StorageWarning, WriteError
from msrl.callbacks import Callback, CheckpointCallback, EvaluateCallback, LossCallback, TimeCallback, timing
from msrl.callbacks.loss import DivergedError
from msrl.errors import UsageError


class Scripted(Trainer):
    """After episode n the bias is offset + n, unless `weights` or `losses` say otherwise."""

    def __init__(self, offset=0, losses=None, weights=None):
        super().__init__(None)
        self.net = nn.Dense(1, 1)
        self.offset, self.losses, self.weights, self.calls = offset, losses or {}, weights or {}, 0

    def train_one_episode(self):
        self.calls += 1
        write(self.net.bias, self.weights.get(self.calls, self.offset + self.calls))
        return self.losses.get(self.calls, 0.25), 7.0, 4

    def evaluate(self):
        return self.net.bias

    def trainable_variables(self):
        return {"net": self.net}


class Log(Callback):
    def __init__(self, log, name):
        self.log, self.name = log, name

    def __enter__(self):
        self.log.append(f"{self.name} enter")

    def __exit__(self, kind, *_):
        self.log.append(f"{self.name} exit {kind and kind.__name__}")
        return True

    def begin(self, params):
        self.log.append(f"{self.name} begin")

    def episode_end(self, params):
        self.log.append(f"{self.name} {params.cur_episode}/{params.episodes_num}")

    def end(self, params):
        self.log.append(f"{self.name} end")


def episodes(folder):
    return sorted(int(file.stem.removeprefix("net_")) for file in (folder / "net").iterdir())


def test_order_of_hooks_and_a_stop():
    class Stop(Callback):
        def episode_end(self, params):
            params.request_stop("enough")

    log = []
    Scripted().train(5, (Log(log, "a"), Stop(), Log(log, "b")))
    hooks = [f"{name} {hook}" for hook in ("enter", "begin", "0/5", "end") for name in "ab"]
    assert log == [*hooks, "b exit None", "a exit None"]


@pytest.mark.parametrize("loss", [math.nan, math.inf, (0.0, -math.inf)])
def test_bad_loss_stops_between_prints_and_closes_callbacks(loss):
    log = []
    with pytest.raises(DivergedError, match="episode 2"):
        Scripted(losses={2: loss}).train(5, [LossCallback(100), Log(log, "a")])
    assert log == ["a enter", "a begin", "a 0/5", "a exit DivergedError"]


def test_timing_covers_the_episode_alone(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])

    class Slow(Callback):
        def episode_begin(self, params):
            clock[0] += 100

        episode_end = episode_begin

    class Ticking(Scripted):
        def train_one_episode(self):
            clock[0] += 2
            return 0, 0, 4

    callbacks = [Slow(), TimeCallback(2), Slow()]
    listed = list(callbacks)
    Ticking().train(3, callbacks)
    assert capsys.readouterr().out == "Episode 2: 2000.000 ms an episode, 500.000 ms a step\n"
    assert callbacks == listed


def test_loss_and_evaluation_print_at_their_rates(capsys):
    Scripted().train(4, [LossCallback(3), EvaluateCallback(2)])
    assert capsys.readouterr().out.splitlines() == [
        "Episode 2: mean return in evaluation is 2.000",
        "Episode 3: loss is 0.250, rewards is 7.000, steps is 4",
        "Episode 4: mean return in evaluation is 4.000",
    ]


def test_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Scripted().train(10, [TimeCallback(), LossCallback(), EvaluateCallback(), CheckpointCallback()])
    assert episodes(tmp_path / "ckpt") == [10]


def test_wrong_arguments(tmp_path):
    for make in (
        lambda: LossCallback(-1),
        lambda: EvaluateCallback(0.5),
        lambda: CheckpointCallback(1, "x", 0),
    ):
        with pytest.raises(UsageError, match="whole number"):
            make()
    with pytest.raises(UsageError, match=r"write LossCallback\(\)"):
        Scripted().train(1, [LossCallback])
    with pytest.raises(UsageError, match="must subclass"):
        Scripted().train(1, print)
    (tmp_path / "file").touch()
    with pytest.raises(WriteError, match="a file stands where a folder is needed"):
        Scripted().train(1, CheckpointCallback(5, tmp_path / "file"))


def test_newest_are_kept_and_plain_mindspore_reads_them(tmp_path):
    Scripted().train(13, CheckpointCallback(2, str(tmp_path), 3, save_at_end=True))
    assert episodes(tmp_path) == [10, 12, 13]
    net = nn.Dense(1, 1)
    stored = ms.load_checkpoint(str(tmp_path / "net/net_12.ckpt"), crc_check=True)
    assert ms.load_param_into_net(net, stored, strict_load=True) == ([], [])
    assert net.bias.asnumpy() == 12


def test_one_run_over_several_calls_and_processes_shares_the_folder(tmp_path):
    trainer = Scripted()
    trainer.train(2, CheckpointCallback(1, tmp_path, 3))
    trainer.train(2, CheckpointCallback(1, tmp_path, 3))
    Scripted().train(1, CheckpointCallback(1, tmp_path, 3), ckpt_path=tmp_path)
    assert episodes(tmp_path) == [3, 4, 5]
    assert [path.name for path in tmp_path.iterdir()] == ["net"]


def test_an_older_run_is_moved_aside_whole(tmp_path):
    Scripted(offset=100).train(6, CheckpointCallback(2, tmp_path, 3))
    with pytest.warns(StorageWarning, match="earlier-1"):
        Scripted().train(2, CheckpointCallback(1, tmp_path, 1))
    assert (episodes(tmp_path), episodes(tmp_path / "earlier-1")) == ([2], [2, 4, 6])
    assert Scripted().load_and_eval(tmp_path) == 2
    assert Scripted().load_and_eval(tmp_path / "earlier-1") == 106


def test_files_that_turn_up_during_training_are_neither_pruned_nor_replaced(tmp_path):
    class Copies(Callback):
        def episode_begin(self, params):
            if params.cur_episode == 3:
                for number in (1, 3, 4):
                    (tmp_path / f"net/net_{number}.ckpt").write_text(f"mine {number}")

    with pytest.warns(StorageWarning, match="earlier-1"):
        Scripted().train(6, [Copies(), CheckpointCallback(1, tmp_path, 2)])
    assert episodes(tmp_path) == [5, 6]
    kept = sorted((tmp_path / "earlier-1/net").iterdir())
    assert [file.read_text() for file in kept] == ["mine 1", "mine 3", "mine 4"]


def test_non_finite_weights_never_replace_good_ones(tmp_path):
    trainer = Scripted(weights={2: np.nan, 3: np.inf}, losses={4: math.nan})
    with pytest.warns(StorageWarning, match="is not saved"):
        trainer.train(4, CheckpointCallback(1, tmp_path, 1))
    assert episodes(tmp_path) == [1]


def test_full_disk_keeps_what_was_there(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = Scripted()
    trainer.train(1, CheckpointCallback(1, tmp_path, 1))
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(WriteError, match="the disk is full"):
        trainer.train(1, CheckpointCallback(1, tmp_path, 1))
    assert episodes(tmp_path) == [1]


def test_a_hook_under_another_librarys_name_is_refused():
    class Foreign(Callback):
        def _on_step(self):
            pass

    class Bridged(Foreign):
        def episode_end(self, params):
            self._on_step()

    Scripted().train(1, Bridged())
    with pytest.raises(UsageError, match=r"Foreign\._on_step would never be called"):
        Scripted().train(1, Foreign())
