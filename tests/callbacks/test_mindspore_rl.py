"""Callbacks as mindspore-rl's users write them take results for Tensors, and ours take them for numbers."""

import json
import pickle
import re

import mindspore as ms
import numpy as np
import pytest
import yaml
from mindspore import Parameter, Tensor, nn

import msrl
from msrl.callbacks import Callback, CheckpointCallback, TimeCallback


class Fixed(msrl.Trainer):
    def __init__(self, loss):
        super().__init__(None)
        self.net, self.result = nn.Dense(2, 2), loss

    def train_one_episode(self):
        return self.result, Tensor(9.0), Tensor(4)

    def evaluate(self):
        return Tensor(3.0)

    def trainable_variables(self):
        return {"policy_net": self.net}


def seen(read, loss=0.5):
    class Reader(Callback):
        def episode_end(self, params):
            self.value = read(params)

    Fixed(Tensor(loss)).train(1, [reader := Reader()])
    return reader.value


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda p: isinstance(p.loss, Tensor) and isinstance(p.loss.asnumpy(), np.ndarray), True),
        (lambda p: p.total_rewards.asnumpy() + p.steps.asnumpy() + p.evaluate().asnumpy(), 16),
        (lambda p: (p["loss"], "cur_episode" in p, p.get("absent")), (0.5, True, None)),
        (lambda p: setattr(p, "mine", 1) or p["mine"], 1),
        (lambda p: isinstance(p.loss, float) and isinstance(p.steps, int), True),
        (lambda p: f"{p.loss:.2f} {p.steps} {[p.loss]}", "0.50 4 [0.5]"),
        (lambda p: json.dumps([p.loss, p.steps]) + yaml.safe_dump([p.loss]), "[0.5, 4]- 0.5\n"),
        (lambda p: (np.sum(p.steps), np.mean(p.loss), np.std(p.loss), np.round(p.loss, 1)), (4, 0.5, 0, 0.5)),
        (lambda p: (p.loss.mean().asnumpy(), np.max(p.steps), np.clip(p.loss, 1, 2)), (0.5, 4, 1)),
        (lambda p: type(pickle.loads(pickle.dumps(p.loss))), float),
        (lambda p: Tensor(p.loss, ms.float32).item() + Parameter(p.steps).item(), 4.5),
    ],
)
def test_a_result_serves_both(read, expected):
    assert seen(read) == expected


def test_a_loss_of_several_parts_is_their_mean_and_still_has_them():
    assert seen(lambda p: (p.loss, p.loss.asnumpy().tolist(), p.loss[1]), [1.0, 2.0]) == (1.5, [1, 2], 2)


def test_the_built_in_callbacks_take_those_arguments(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Fixed(Tensor(0.5)).train(
        1, [TimeCallback(print_rate=1, fixed_steps_in_episode=200), CheckpointCallback(1, None)]
    )
    episode, step = map(float, re.findall(r"([\d.]+) ms", capsys.readouterr().out))
    assert step == pytest.approx(episode / 200, abs=1e-3) and list(tmp_path.rglob("policy_net_*.ckpt"))
