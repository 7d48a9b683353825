"""Every graph that would run on a card: against what MindSpore's wheel says of Ascend, and `msrl doctor`.

test_gpu.py asks the GPU plugin itself.
"""

import functools
import re
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from msrl import algorithms
from msrl.algorithms.registry import BUILT_IN
from msrl.blocks import cluster
from msrl.blocks.buffers.hindsight import HindsightBuffer
from msrl.doctor.numpy_comparison import Together
from msrl.doctor.operator_trials import TRIALS
from msrl.engine import mindir, private
from msrl.engine.recording.session import Arguments, record
from tests.devices import ascend
from tests.devices.cases import CASES, settings_of
from tests.devices.operator_count import STRUCTURE

PAGE = Path(__file__).parents[2] / "docs" / "devices.md"
OUTSIDE_THE_GRAPH = ["env_backend", "terminal_on_life_loss", "fire_on_reset", "tracker", "precision"]


def nodes_of(cell, *arguments):
    """Each operator's node, with the types of its tensors."""
    model = mindir.read(private.export(record(type(cell).construct, cell, Arguments(arguments, {})).source))
    nodes = [node for graph in model.graphs.values() for node in graph.nodes]
    types = {node.name: node.type for node in nodes}
    for node in nodes:
        results = node.type if type(node.type) is tuple else [node.type]
        found = [*results, *map(types.get, node.inputs)]
        if node.operator not in STRUCTURE:
            yield node.operator, [t for t in found if isinstance(t, mindir.Type)]


def audit(cell, *arguments):
    """What is wrong with a Cell's graph, and the (operator, dtype) pairs that it uses."""
    faults, used = set(), set()
    for name, types in nodes_of(cell, *arguments):
        used |= {(name, t.dtype.name) for t in types}
        faults |= {f"{name} has {t.dtype}" for t in types if t.dtype.itemsize > 4}
        if not ascend.has_operator(name):
            faults.add(f"{name} lacks Ascend")
    return faults, used


def listed_as_unknown():
    rows = re.findall(r"^\| (u?int\d+|bool) \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
    return {(name, dtype) for dtype, names in rows for name in re.findall(r"`(\w+)`", names)}


@functools.cache
def tried_by_the_doctor():
    return audit(Together(TRIALS))[1]


class Whole(nn.Cell):
    """Training, evaluation and prediction in one graph: an export has a high fixed cost."""

    def __init__(self, trainer):
        super().__init__(auto_prefix=False)
        self.trainer, self.state = trainer, trainer.policy.greedy_state(trainer.n_envs)

    def outputs(self, obs):
        return self.trainer.policy.outputs(obs, *self.state.memory())

    def construct(self, obs):
        t = self.trainer
        return t.train_one_episode(), t.evaluate(), self.outputs(obs)


class Pieces(Whole):
    """What is compiled when Python drives the loop. The environments' outcomes are arguments."""

    def construct(self, obs, *outcomes):
        t, results = self.trainer, ()
        for collector, outcome in zip((t.collector, t.eval_collector), outcomes, strict=True):
            begun = collector.begin(t)
            action, choice = collector.act(t)
            results += (begun, action, collector.record(t, choice, outcome), collector.end(t))
        if isinstance(t.msrl.buffer, HindsightBuffer):
            results += (t._draw_goals(), t._update())
        return results, self.outputs(obs)


def test_the_cases_cover_every_algorithm_and_every_switch():
    assert {case.split()[0] for case in CASES} == set(BUILT_IN)
    seen = {}
    for case, (_, settings) in CASES.items():
        for name, value in algorithms.trainer_class(case.split()[0]).Settings(**settings):
            seen.setdefault(name, []).append(value)
    seen["optimizer"].append("adam")  # only A2C has the setting, and all others use Adam
    seen["critic_activation"].append("relu")  # only TD7 has these, and TD3 is so
    seen["policy_checkpoints"].append(False)
    switches = [
        name for name, values in seen.items() if any(isinstance(x, bool | str | None) for x in values)
    ]
    assert [name for name in switches if len(set(seen[name])) == 1] == OUTSIDE_THE_GRAPH


def audit_case(case, folder):
    env, settings = CASES[case][0], settings_of(case, folder)
    trainer = algorithms.trainer_class(case.split()[0]).build(
        env, {"net_arch": [8], **settings}, engine="graph"
    )
    arguments = [Tensor(trainer.msrl.env.obs.asnumpy())]
    for batch in (trainer.msrl.env, trainer.msrl.eval_env) if trainer.collector.host_loop else ():
        action = np.zeros(batch.action_shape, batch.action_spec.dtype)
        batch.restart_from_python()
        arguments.append(batch.advance_from_python(Tensor(action)))
    faults, used = audit((Pieces if trainer.collector.host_loop else Whole)(trainer), *arguments)
    trainer.close()
    return faults, used


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", CASES)
def test_an_algorithm_uses_only_what_devices_have(case, tmp_path, monkeypatch):
    monkeypatch.setenv("MSRL_HOST_LOOP", "1")
    faults, used = audit_case(case, tmp_path)
    tried = tried_by_the_doctor()
    assert not faults
    unlisted = sorted({pair for pair in used if not ascend.has_dtype(*pair)} - listed_as_unknown())
    untried = sorted(used - tried)
    assert not unlisted + untried, f"docs/devices.md should list {unlisted}, and the doctor try {untried}"


def test_averaging_uses_only_what_devices_have(monkeypatch):
    monkeypatch.setattr(cluster, "_size", 2)
    faults, _ = audit(cluster.Average(), (ops.ones((2, 3)), Tensor(1.0)))
    assert not faults
    assert all(
        ascend.documented(name) >= {"GPU", "Ascend"} for name in ("AllReduce", "AllGather", "Broadcast")
    )


class Faulty(nn.Cell):
    def __init__(self):
        super().__init__()
        self.python = ops.PyFunc(np.negative, [ms.float32], [(3,)], [ms.float32], [(3,)])

    def construct(self, x):
        return x.astype(ms.float64), self.python(x)[0]


def test_the_audit_finds_each_kind_of_fault():
    faults, _ = audit(Faulty(), ops.ones((3,)))
    assert faults >= {"Cast has float64", "PyFunc lacks Ascend"}
    assert not ascend.has_operator("NoSuchOperator")
    assert ascend.has_dtype("Gather", "uint8") and not ascend.has_dtype("Sin", "int32")
