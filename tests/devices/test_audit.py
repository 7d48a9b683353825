"""Every graph that would run on a GPU or an Ascend card, against what MindSpore says of its operators."""

import functools
import re
from pathlib import Path

import gymnasium
import mindspore as ms
import numpy as np
import pytest
from gymnasium import spaces
from mindspore import Tensor, nn, ops

from msrl import algorithms
from msrl.blocks import cluster
from msrl.engine import mindir, private

DEVICES = ("GPU", "Ascend")
PLUGINS = Path(ms.__file__).parent / "lib" / "plugin"
PAGE = Path(__file__).parents[2] / "docs" / "devices.md"
# The compiler's own nodes, for order and control. They have no kernel on any device.
STRUCTURE = {"Call", "Depend", "Load", "MakeTuple", "Partial", "Switch", "TupleGetItem", "UpdateState"}


def docstring(name):
    found = getattr(ops, name, None) or getattr(ops.auto_generate, name, None)
    return (found and found.__doc__) or ""


@functools.cache
def documented(name):
    """The "Supported Platforms" of an operator's docstring, or of the function that it refers to. Or None."""
    text = docstring(name)
    if referred := re.search(r"Refer to :func:`mindspore\.ops\.(\w+)`", text):
        text += docstring(referred[1])
    line = re.search(r"Supported Platforms:\s*(.*)", text)
    return line and (set(re.findall(r"``(\w+)``", line[1])) or None)


@functools.cache
def kernels(device):
    """The operators for which a device's plugin has a graph kernel class, in lower case."""
    pattern, symbol = {
        "GPU": ("libmindspore_gpu.so*", rb"6kernel\d+(\w+?)(?:Fwd)?GpuKernelMod"),
        "Ascend": (
            "libmindspore_ops_ascend.so*",
            rb"6kernel(?!7pyboost)[a-z_0-9]*\d([A-Z]\w*?)AscendE",
        ),
    }[device]
    libraries = sorted(PLUGINS.glob(pattern))
    if not libraries:
        pytest.skip(f"this build of MindSpore has no {device} plugin to read")
    return {name.decode().lower() for name in re.findall(symbol, libraries[-1].read_bytes())}


def support(name, device):
    """True, False, or None where MindSpore says nothing."""
    platforms = documented(name)
    if (platforms and device in platforms) or name.lower() in kernels(device):
        return True
    return False if platforms else None


def audit(cell, *arguments):
    """What is wrong with a Cell's graph, and the (operator, device) pairs of which nothing is known."""
    with private.export(cell, arguments, syntax="LAX") as exported:  # raises at a call into Python
        model = mindir.read(exported.proto)
    faults, unknown = set(), set()
    for node in (node for graph in model.graphs.values() for node in graph.nodes):
        name = node.operator
        for result in node.type if type(node.type) is tuple else [node.type]:
            if isinstance(result, mindir.Type) and not result.is_number:
                if result.dtype == np.float64:
                    faults.add(f"{name} gives float64")
                if min(result.shape, default=0) < 0:
                    faults.add(f"{name} has a dynamic shape")
        if name not in STRUCTURE:
            faults |= {f"{name} lacks {device}" for device in DEVICES if support(name, device) is False}
            unknown |= {(name, device) for device in DEVICES if support(name, device) is None}
    return faults, unknown


def listed_as_unknown():
    rows = re.findall(r"^\| Nothing for (.+?) \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
    return {
        (name, device)
        for devices, names in rows
        for device in DEVICES
        if device in devices
        for name in re.findall(r"`(\w+)`", names)
    }


class Whole(nn.Cell):
    """Training, evaluation and prediction in one graph: an export has a high fixed cost."""

    def __init__(self, trainer):
        super().__init__(auto_prefix=False)
        self.trainer = trainer

    def construct(self, obs):
        return self.trainer.train_one_episode(), self.trainer.evaluate(), self.trainer.policy.outputs(obs)


class Pieces(Whole):
    """What is compiled when Python drives the loop. The environments' outcomes are arguments."""

    def construct(self, obs, *outcomes):
        t, results = self.trainer, ()
        for collector, outcome in ((t._training, outcomes[:5]), (t._evaluation, outcomes[5:])):
            begun = collector.begin(t)
            action, choice = collector.act(t)
            results += (begun, action, collector.take_in(t, choice, outcome), collector.end(t))
        return results, t.policy.outputs(obs)


def host(observations, actions, mask=0):
    class Still(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return observations.sample(), {"action_mask": np.ones(mask, np.int8)} if mask else {}

        def step(self, action):
            obs, info = self.reset()
            return obs, 0.0, False, False, info

    return Still


VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (12, 12, 1), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR)
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
CASES = {
    "DQN": ("CartPole-v1", {"double_q": True, "dueling": True, "n_step": 3, "prioritized_replay": True}),
    "DQN on frames": (
        host(IMAGE, spaces.Discrete(3)),
        {"frame_stack": 2, "n_step": 2, "prioritized_replay": True, "clip_reward": True},
    ),
    "C51": (host(VECTOR, spaces.Discrete(3), mask=3), {"exploration_schedule": "exponential"}),
    "SQL": ("MountainCar-v0", {"activation": "elu", "tau": 0.5, "scale_observations": True}),
    "DDPG": ("MountainCarContinuous-v0", {"activation": "silu"}),
    "TD3": (host(VECTOR, VECTOR), {}),
    "SAC": ("Pendulum-v1", {}),
    "PG": ("Acrobot-v1", {}),
    "A2C": (host(MIXED, spaces.MultiDiscrete([2, 3]), mask=5), {"ent_coef": 0.01, **NORMALIZED}),
    "PPO": (host(VECTOR, VECTOR), {"ent_coef": 0.01, "learning_rate_final": 0.0, **NORMALIZED}),
    "PPOOffPolicy": (host(spaces.Discrete(4), spaces.Discrete(2)), {"ent_coef": 0.01}),
}


def test_the_cases_cover_every_algorithm():
    assert {case.split()[0] for case in CASES} == set(algorithms.NAMES)


@pytest.mark.parametrize("case", CASES)
def test_an_algorithm_uses_only_what_devices_have(case, monkeypatch):
    env, settings = CASES[case]
    monkeypatch.setenv("MSRL_HOST_LOOP", "1")
    trainer = algorithms.trainer_class(case.split()[0]).build(env, {"net_arch": [8], **settings})
    arguments = [Tensor(trainer.msrl.env.obs.asnumpy())]
    for batch in (trainer.msrl.env, trainer.msrl.eval_env) if trainer.host_loop else ():
        action = np.zeros(batch.action_shape, batch.action_spec.dtype)
        arguments += batch.advance_from_python(Tensor(action))
    faults, unknown = audit((Pieces if trainer.host_loop else Whole)(trainer), *arguments)
    trainer.close()
    assert not faults
    unlisted = sorted(unknown - listed_as_unknown())
    assert not unlisted, f"docs/devices.md should list {unlisted}"


def test_averaging_uses_only_what_devices_have(monkeypatch):
    monkeypatch.setattr(cluster, "_size", 2)
    faults, unknown = audit(cluster.Average(), ms.mutable((ops.ones((2, 3)), Tensor(1.0))))
    assert not faults
    assert not unknown - listed_as_unknown()
    assert all(
        support(name, device) for name in ("AllReduce", "AllGather", "Broadcast") for device in DEVICES
    )


class Faulty(nn.Cell):
    def __init__(self):
        super().__init__()
        self.python = ops.PyFunc(np.negative, [ms.float32], [(3,)], [ms.float32], [(3,)])

    def construct(self, x):
        return x.astype(ms.float64), ops.masked_select(x, x > 0), self.python(x)[0]


class FallsBack(nn.Cell):
    def construct(self, x):
        return Tensor(np.sort(x.asnumpy()))


def test_the_audit_finds_each_kind_of_fault():
    faults, _ = audit(Faulty(), ops.ones((3,)))
    assert faults >= {
        "Cast gives float64",
        "MaskedSelect has a dynamic shape",
        "PyFunc lacks GPU",
        "PyFunc lacks Ascend",
    }
    assert support("NoSuchOperator", "GPU") is None
    with pytest.raises(RuntimeError, match="PyExecute"):
        audit(FallsBack(), ops.ones((3,)))
