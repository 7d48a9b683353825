"""What a learner returns by name reaches callbacks, metrics.csv and TensorBoard."""

import csv

import pytest
from mindspore import ops
from tensorboardX.proto.event_pb2 import Event

import msrl
from msrl.algorithms.dqn import DQNLearner, DQNTrainer
from msrl.blocks.losses import named
from msrl.blocks.state import variable
from msrl.callbacks import Callback
from msrl.errors import UsageError
from msrl.trainer.update_log import UpdateLog
from tests.former_defaults import as_before

SMALL = {"net_arch": [8], "learning_starts": 300, "batch_size": 4, "n_envs": 2}


class Counting(DQNLearner):
    def __init__(self, policy, setup):
        super().__init__(policy, setup)
        self.count = variable(0.0)

    def learn(self, batch, scheduled):
        ops.assign(self.count, self.count + 1.0)
        values = super().learn(batch, scheduled)
        values["update/number"] = self.count * 1.0
        values["reward"] = batch["reward"]
        values["half"] = 0.5
        return values


class CountingTrainer(DQNTrainer):
    learner_class = Counting


class Listener(Callback):
    def __init__(self):
        self.seen = []

    def episode_end(self, params):
        self.seen.append(params.metrics)


def rows_of(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def tags_of(folder):
    tags = set()
    for file in (folder / "tensorboard").iterdir():
        data = file.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            tags |= {value.tag for value in Event.FromString(data[12 : 12 + size]).summary.value}
            data = data[16 + size :]
    return tags


@pytest.mark.slow
@pytest.mark.parametrize("host_loop", [False, True])
def test_the_means_of_each_call_reach_every_reader(host_loop, tmp_path, own_catalogue, monkeypatch):
    monkeypatch.setenv("MSRL_HOST_LOOP", str(int(host_loop)))
    kind, listener = msrl.register_algorithm("Counting", CountingTrainer), Listener()
    cfg = as_before("DQN", SMALL | {"env_backend": "gymnasium" if host_loop else "compiled"})
    with kind("CartPole-v1", exp_name=tmp_path, cfg=cfg) as agent:
        agent.train(512, listener, eval_every=0, progress=False)
        agent.train(768, listener, eval_every=0, progress=False)
        assert agent.trainer.collector.host_loop == host_loop and agent.trainer.engine_used == "native"
    # A call is 128 rounds. The first has no update, the second numbers 1 to 106, the third 107 to 234.
    own = ("update/number", "reward", "half")
    assert [{name: metrics[name] for name in own} for metrics in listener.seen] == [
        {"update/number": None, "reward": None, "half": None},
        {"update/number": 53.5, "reward": 1.0, "half": 0.5},
        {"update/number": 170.5, "reward": 1.0, "half": 0.5},
    ]
    rows = rows_of(tmp_path)
    assert list(rows[0])[8:15] == ["updates", "q_value", "td_error", "grad_norm", *own]
    assert [row["update/number"] for row in rows] == ["", "53.5", "170.5"]
    assert {"loss", "update/number", "reward", "half"} <= tags_of(tmp_path)


class Scripted(msrl.Trainer):
    def __init__(self, values):
        super().__init__()
        self.weight, self.values = variable(0.0), values

    def train_one_episode(self):
        return 0.0, 1.0, 10

    def logged_values(self):
        return dict(self.values)

    def trainable_variables(self):
        return {"weight": self.weight}


def train_scripted(folder, values, save=True):
    from msrl.blocks.storage.run_folder import RunFolder
    from msrl.blocks.storage.run_record import RunRecord
    from msrl.callbacks.run import MetricsCallback, SaveCallback

    trainer = Scripted(values)
    with RunFolder.create(folder, algorithm="S", environment=None, seed=0, settings={}, resume=True) as run:
        record = RunRecord(run, trainer)
        record.save()
        trainer.train(1, [MetricsCallback(record), *[SaveCallback(record)] * save])


def test_a_run_keeps_the_columns_of_its_first_row(tmp_path):
    train_scripted(tmp_path, {"a": 1.0, "b": 2.0})
    with pytest.warns(UserWarning, match="without a column for c,"):
        train_scripted(tmp_path, {"c": 5.0, "b": 3.0})
    assert [list(row.items())[-2:] for row in rows_of(tmp_path)] == [
        [("a", "1"), ("b", "2")],
        [("a", ""), ("b", "3")],
    ]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_that_was_killed_before_it_saved_a_row_starts_its_columns_anew(tmp_path):
    train_scripted(tmp_path, {"a": 1.0}, save=False)
    train_scripted(tmp_path, {"b": 2.0})
    assert [list(row.items())[-2:] for row in rows_of(tmp_path)] == [[("eval_return", ""), ("b", "2")]]


@pytest.mark.parametrize("name", ["steps", "=1+1", "", 3])
def test_a_name_that_cannot_be_a_column_is_refused(name):
    with pytest.raises(UsageError, match="cannot log"):
        UpdateLog().add({"loss": 1.0, name: 1.0})


def test_a_result_without_a_loss_is_refused():
    with pytest.raises(UsageError, match=r"only \['Loss'\]"):
        named({"Loss": 1.0})


class ByPosition(DQNLearner):
    def construct(self, batch, now):
        return 7.0 + 0.0 * self.learn(batch, now)["loss"]


class ByPositionTrainer(DQNTrainer):
    learner_class = ByPosition


@pytest.mark.slow
def test_a_learner_may_return_its_loss_alone_unless_priorities_need_errors():
    settings = SMALL | {"learning_starts": 8}
    assert float(ByPositionTrainer.build("CartPole-v1", settings).train_one_episode()[0]) == 7.0
    with pytest.raises(UsageError, match=r'"errors" of shape \[4\].*returned none'):
        ByPositionTrainer.build("CartPole-v1", settings | {"prioritized_replay": True}).train(1)
