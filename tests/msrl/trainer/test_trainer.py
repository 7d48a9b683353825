import os
import shutil

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from msrl import Trainer
from msrl.blocks.state import variable, write
from msrl.blocks.storage.disk import CheckpointError, DamagedError, StorageWarning
from msrl.callbacks import Callback, CheckpointCallback
from msrl.errors import UsageError


class Net(nn.Cell):
    def __init__(self, value=0.0, size=2):
        super().__init__()
        self.weight = variable(np.full(size, value))
        self.count = variable(0, np.int32)


class Counting(Trainer):
    """Each weight is the number of episodes that it was trained for."""

    def __init__(self, names=("actor", "actor_target")):
        super().__init__(None)
        self.nets = nn.CellDict({name: Net() for name in names})
        self.loads = 0

    def train_one_episode(self):
        for net in self.nets.values():
            write(net.weight, net.weight.asnumpy() + 1)
        return 0.5, 2.0, 3

    def evaluate(self):
        return self.weights()[0]

    def trainable_variables(self):
        return dict(self.nets.items())

    def networks_loaded(self):
        self.loads += 1

    def weights(self):
        return [float(net.weight.asnumpy()[0]) for net in self.nets.values()]


class Seen(Callback):
    def __init__(self):
        self.rows = []

    def episode_end(self, params):
        self.rows.append((params.cur_episode, params.loss, params.total_rewards, params.steps, params.others))


def save(path, value, size=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    ms.save_checkpoint(Net(value, size), str(path))
    return path


@pytest.fixture
def saved(tmp_path):
    Counting().train(10, CheckpointCallback(1, tmp_path / "检查 点", 3))
    return tmp_path / "检查 点"


def test_augmented_assignment_is_right_on_every_call_and_loading_reaches_the_graph(tmp_path):
    class Summing(Trainer):
        def __init__(self):
            super().__init__(None)
            self.net = Net(1.0)

        @ms.jit
        def train_one_episode(self):
            total, step = Tensor(0.0, ms.float32), Tensor(0, ms.int32)
            while step < 4:
                total += self.net.weight[0]
                step += 1
            ops.assign(self.net.count, self.net.count + 1)
            return total * 0, total, step, (self.net.count, self.net.weight)

        @ms.jit
        def evaluate(self):
            return self.net.weight.sum()

        def trainable_variables(self):
            return {"net": self.net}

    trainer, seen = Summing(), Seen()
    trainer.train(3, seen)
    assert [row[:4] for row in seen.rows] == [(n, 0.0, 4.0, 4) for n in range(3)]
    assert trainer.evaluate() == 2
    assert trainer.load_and_eval(save(tmp_path / "any.ckpt", 5.0)) == 10
    assert [(count, list(weight)) for *_, (count, weight) in seen.rows] == [(n, [1, 1]) for n in (1, 2, 3)]


@pytest.mark.parametrize("result", [None, 1.0, (1, 2), (1, 2, 3, 4, 5), ("a", 1, 1), (1, 1, None)])
def test_wrong_results(result):
    class Wrong(Trainer):
        def train_one_episode(self):
            return result

    with pytest.raises(UsageError, match="train_one_episode must return"):
        Wrong(None).train(1)


def test_missing_methods_are_named(tmp_path):
    with pytest.raises(NotImplementedError, match="Trainer must define train_one_episode"):
        Trainer(None).train(1)
    with pytest.raises(NotImplementedError, match="must define trainable_variables"):
        Trainer(None).load_and_eval(tmp_path)
    with pytest.raises(NotImplementedError, match="must define evaluate"):
        Trainer(None).evaluate()


@pytest.mark.parametrize("episodes", [-1, 1.5, "3", None, True, float("nan")])
def test_wrong_episode_counts(episodes):
    with pytest.raises(UsageError, match="episodes must be a whole number"):
        Counting().train(episodes)


def test_fresh_start_says_so(tmp_path, capsys):
    Counting().train(1, ckpt_path=tmp_path / "new")
    assert "starting fresh" in capsys.readouterr().out


def test_numbers_go_on(saved):
    trainer, seen = Counting(), Seen()
    trainer.train(2, seen, ckpt_path=str(saved))
    trainer.train(1, seen)
    assert [row[0] for row in seen.rows] == [10, 11, 12]
    assert (trainer.weights(), trainer.loads) == ([13, 13], 1)


def test_highest_number_wins_over_time_and_stray_files(saved, capsys):
    os.utime(saved / "actor/actor_10.ckpt", (0, 0))
    for stray in ["actor_target_99.ckpt", "best.ckpt", "._actor_50.ckpt"]:
        save(saved / "actor" / stray, -1.0)
    (saved / "actor/actor_70.ckpt.tmp").write_text("x")
    (saved / "actor/actor_80.ckpt").mkdir()
    assert Counting().load_and_eval(saved) == 10
    assert "Evaluate result is 10.000, " in capsys.readouterr().out


def test_time_decides_between_files_without_a_number(tmp_path):
    os.utime(save(tmp_path / "actor/z.ckpt", 1.0), (5, 5))
    os.utime(save(tmp_path / "actor/actor_best.ckpt", 2.0), (9, 9))
    save(tmp_path / "actor/actor_target_3.ckpt", 3.0)
    assert Counting(["actor"]).load_and_eval(tmp_path) == 2


def test_interrupted_save_is_not_mixed_with_the_one_before(saved):
    (saved / "actor_target/actor_target_10.ckpt").unlink()
    trainer = Counting()
    with pytest.warns(StorageWarning, match=r"Passing over .*actor_10"):
        trainer.load_and_eval(saved)
    assert trainer.weights() == [9, 9]


def test_networks_that_were_never_saved_together_load_with_a_warning(tmp_path):
    save(tmp_path / "actor/actor_3.ckpt", 3.0)
    save(tmp_path / "actor_target/actor_target_7.ckpt", 7.0)
    with pytest.warns(StorageWarning, match="no episode in common"):
        assert Counting().load_and_eval(tmp_path) == 3


def test_any_damage_falls_back_or_is_refused(saved):
    file = saved / "actor_target/actor_target_10.ckpt"
    good, trainer = file.read_bytes(), Counting()
    flips = [good[:n] + bytes([good[n] ^ 4]) + good[n + 1 :] for n in range(len(good))]
    first_tensor = 2 + good[1]
    for data in flips + [good[:n] for n in range(len(good) - 17) if n != first_tensor]:
        file.write_bytes(data)
        with pytest.warns(StorageWarning, match=r"actor_target_10\.ckpt is damaged"):
            trainer.load_and_eval(saved)
        assert trainer.weights() == [9, 9]
    file.write_bytes(good[:first_tensor])  # a valid file with fewer keys
    with pytest.raises(CheckpointError, match="cut short"):
        trainer.load_and_eval(saved)
    file.write_bytes(flips[5])
    with pytest.raises(DamagedError, match="No intact checkpoint"):
        trainer.load_and_eval(file)


def test_single_file_brings_the_others_of_its_episode(saved):
    trainer = Counting()
    trainer.train(0, ckpt_path=saved / "actor_target/actor_target_9.ckpt")
    assert (trainer.weights(), trainer.episodes_done) == ([9, 9], 9)


def test_single_file_on_its_own(tmp_path):
    trainer, target = Counting(), save(tmp_path / "actor_target_4.ckpt", 4.0)
    with pytest.warns(StorageWarning, match="Not loaded: actor\\."):
        trainer.train(0, ckpt_path=target)
    assert trainer.weights() == [0, 4]
    with pytest.raises(CheckpointError, match="actor would be scored untrained"):
        trainer.load_and_eval(target)
    with pytest.warns(StorageWarning, match="Not loaded: actor_target"):
        assert trainer.load_and_eval(save(tmp_path / "actor.ckpt", 2.0)) == 2
    with pytest.raises(CheckpointError, match="not clear which network"):
        trainer.load_and_eval(save(tmp_path / "model.ckpt", 1.0))


def test_untrained_weights_are_never_scored(saved, tmp_path):
    trainer = Counting()
    (tmp_path / "empty").mkdir()
    for path, message in [
        (None, "needs ckpt_path"),
        (tmp_path / "no", "does not exist"),
        (tmp_path / "empty", "holds no"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            trainer.load_and_eval(path)
    with pytest.raises(CheckpointError, match="does not exist"):
        trainer.train(1, ckpt_path=tmp_path / "typo.ckpt")
    file = save(saved / "actor_target/actor_target_10.ckpt", 1.0, size=3)
    with pytest.raises(CheckpointError, match=r"actor_target_10\.ckpt .* weight has shape \(3,\)"):
        trainer.load_and_eval(saved)
    ms.save_checkpoint({"weight": Net().weight}, str(file), crc_check=True)
    with pytest.raises(CheckpointError, match="missing keys: count"):
        trainer.load_and_eval(saved)
    shutil.rmtree(saved / "actor_target")
    with pytest.raises(CheckpointError, match="no checkpoint of actor_target"):
        trainer.train(1, ckpt_path=saved)
    assert (trainer.weights(), trainer.loads) == ([0, 0], 0)
