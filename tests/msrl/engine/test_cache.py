"""The cache of programs, between processes. One thing changes at a time, and the result must follow it."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from mindspore import Parameter, nn

import msrl
from msrl.engine import private
from msrl.errors import UsageError

ROOT = Path(__file__).parents[3]
MODULE = """
import argparse, dataclasses, enum, functools, os, pydantic, types, typing
import numpy as np
import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
import msrl
import {name}_other as other
def second():
    return int(os.environ['SECOND']) + 2
{above}
class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.p = Parameter(np.float32([1, -2, 3]), name="p")
        {init}

    @msrl.jit
    def run(self, x):
        return {body}
"""
LAYER = """
class Layer(nn.Cell):
    {}
    def construct(self, x):
        return {}
"""
DENSE = "nn.Dense(3, 3, 'ones', 'ones'"

# <<a|b>> is a in the first process and b in the second. Each is (body, __init__, module, other module).
KEPT = {
    "the source": ("x * <<2|3>>",),
    "an attribute": ("x * self.k", "self.k = <<2.0|3.0>>"),
    "a number's type": (
        "(x.astype(ms.int32) * self.k).astype(ms.float32) + isinstance(self.k, int)",
        "self.k = <<1|1.0>>",
    ),
    "a zero's sign": ("1 / (x * self.k)", "self.k = <<0.0|-0.0>>"),
    "a global": ("x * K", "", "K = <<2|3>>"),
    "a helper": ("helper(x)", "", "def helper(x):\n    return x + <<1|2>>"),
    "a helper's global": ("helper(x)", "", "K = <<1|2>>\ndef helper(x):\n    return x + K"),
    "a default": ("helper(x)", "", "K = <<1|2>>\ndef helper(x, k=K):\n    return x + k"),
    "a closure": (
        "self.f(x)",
        "self.f = make(<<1|2>>)",
        "def make(k):\n    def f(x):\n        return x + k\n    return f",
    ),
    "a lambda": ("self.f(x)", "self.f = lambda x: x + <<1|2>>"),
    "another module's constant": ("x * other.K", "", "", "K = <<2|3>>"),
    "another module's function": ("other.f(x)", "", "", "def f(x):\n    return x * <<2|3>>"),
    "a module as an attribute": ("x * self.config.K", "self.config = other", "", "K = <<2|3>>"),
    "an environment variable": ("x * K", "", "K = second()"),
    "a class attribute": ("self.layer(x)", "self.layer = Layer()", LAYER.format("k = <<2|3>>", "x * self.k")),
    "a class of constants": ("x * Config.K", "", "class Config:\n    K = <<2|3>>"),
    "a replaced method": (
        "self.layer(x)",
        "self.layer = Layer()",
        LAYER.format("", "x") + "def twice(self, x):\n    return 2 * x\n<<pass|Layer.construct = twice>>",
    ),
    "a base class": (
        "self.layer(x)",
        "self.layer = Child()",
        LAYER.format("", "x * <<2|3>>")
        + "class Child(Layer):\n    def construct(self, x):\n        return super().construct(x) + 1",
    ),
    "a Cell's property": (
        "self.layer(x)",
        "self.layer = Layer()",
        LAYER.format("@property\n    def k(self):\n        return <<2|3>>", "x * self.k"),
    ),
    "an attribute that appears": ("x * getattr(self, 'k', 5)", "<<pass|self.k = 2>>"),
    "an item of a list": ("x * self.ks[1]", "self.ks = [1, <<2|3>>]"),
    "an item of a dict": ("x * self.ks['a']['b']", "self.ks = {'a': {'b': <<2|3>>}}"),
    "a dataclass": ("x * self.c.k", "self.c = C(<<2|3>>)", "@dataclasses.dataclass\nclass C:\n    k: int"),
    "a named tuple": ("x * self.c.k", "self.c = C(<<2|3>>)", "class C(typing.NamedTuple):\n    k: int"),
    "a namespace": ("x * self.c.k", "self.c = types.SimpleNamespace(k=<<2|3>>)"),
    "slots": ("x * self.c.k", "self.c = C(); self.c.k = <<2|3>>", "class C:\n    __slots__ = ('k',)"),
    "an object's method": (
        "self.c.f(x)",
        "self.c = C()",
        "class C:\n    k = <<2|3>>\n    def f(self, x):\n        return x * self.k",
    ),
    "an enum's value": ("x * Size.BIG.value", "", "class Size(enum.Enum):\n    BIG = <<2|3>>"),
    "a tuple of Parameters": (
        "self.ps[0] + x",
        "self.q = Parameter(-self.p, 'q'); self.ps = ms.ParameterTuple((self.p, self.q)[::<<1|-1>>])",
    ),
    "a gradient's weights": (
        "self.grad(x[None])[0]",
        f"self.net = {DENSE}); ps = self.net.trainable_params()\n        "
        "self.grad = ms.grad(self.net, None, ms.ParameterTuple(ps[::<<1|-1>>]))",
    ),
    "a private attribute": ("x * self.__k", "self.__k = <<2|3>>"),
    "an argument of the script": ("x * self.c.k", "self.c = argparse.Namespace(k=<<2|3>>)"),
    "an extra field": (
        "x * self.c.k",
        "self.c = C(k=<<2|3>>)",
        "class C(pydantic.BaseModel, extra='allow'): ...",
    ),
    "a layer that MindSpore makes": ("ops.clip_by_global_norm((x,), <<1.0|2.0>>)[0]",),
    "a constant tensor": ("x * self.t", "self.t = Tensor(np.float32([1, 1, <<2|3>>]))"),
    "an array": ("x * Tensor(A)", "", "A = np.float32([1, 1, <<2|3>>])"),
    "an operator": ("self.f(x * self.p)", "self.f = <<ops.relu|ops.abs>>"),
    "an operator's option": ("self.f(x.reshape(3, 1), 1)", "self.f = ops.ReduceSum(<<True|False>>)"),
    "a layer's option": ("self.layer(x * self.p)", "self.layer = nn.LeakyReLU(<<0.1|0.5>>)"),
    "a layer's activation": ("self.layer(-x[None])", f"self.layer = {DENSE}, activation=<<None|'relu'>>)"),
    "the order of layers": (
        "self.net(x)",
        "self.net = nn.SequentialCell([nn.Softmax(), Layer()][::<<1|-1>>])",
        LAYER.format("", "x * x"),
    ),
    "training mode": (
        "self.norm(x.reshape(3, 1) * 2)",
        "self.norm = nn.BatchNorm1d(1).set_train(<<False|True>>)",
    ),
    "a Parameter's shape": ("self.q.sum() + x", "self.q = Parameter(np.ones(<<2|3>>, 'f'))"),
    "a Parameter's dtype": ("self.q / 2 + x", "self.q = Parameter(np.full(3, 1.5).astype(<<'f'|'i'>>))"),
    "which Parameter": (
        "self.ps[0] + x",
        "self.q = Parameter(np.zeros(3, 'f'), name='q'); self.ps = (self.p, self.q)[::<<1|-1>>]",
    ),
    "a gradient's target": (
        "self.grad(x + 1, x)",
        "self.grad = ms.grad(f, <<0|1>>)",
        "def f(a, x):\n    return (a * x * x).sum()",
    ),
    "a backward method": (
        "ms.grad(self.layer)(x)",
        "self.layer = Layer()",
        LAYER.format("def bprop(self, x, y, dy):\n        return (dy * <<2|3>>,)", "x"),
    ),
    "a forward hook": (
        "self.layer(x)",
        "self.layer = nn.ReLU(); <<pass|self.layer.register_forward_hook(hook)>>",
        "def hook(cell, inputs, output):\n    return output * 2",
    ),
}
# The program is the same, and takes the second process's objects.
SHARED = {
    "a Parameter's value": ("x * self.q", "self.q = Parameter(np.float32([<<2|3>>]))"),
    "a Parameter in a plain object": (
        "x * self.c.q",
        "self.c = types.SimpleNamespace(q=Parameter(np.float32([<<2|3>>])))",
    ),
    "a PyFunc's function": (
        "self.f(x)[0]",
        "self.f = ops.PyFunc(f, [ms.float32], [(3,)], [ms.float32], [(3,)])",
        "def f(x):\n    return x * <<2|3>>",
    ),
    "what the code cannot reach": (
        "x * self.c.k * self.q",
        "self.seed, self.c = <<1|2>>, C(1, <<1|2>>); self.q = Parameter(np.float32([self.seed]))",
        "@dataclasses.dataclass\nclass C:\n    k: int\n    seed: int",
    ),
}
KEPT |= {
    "a constexpr": ("x * k()", "", "@ops.constexpr\ndef k():\n    return second()"),
    "an object's property": (
        "x * self.c.k",
        "self.c = C()",
        "class C:\n    @property\n    def k(self):\n        return second()",
    ),
    "an object's __getattr__": (
        "x * self.c.k",
        "self.c = C()",
        "class C:\n    def __getattr__(self, name):\n        return second() if name == 'k' else int.absent",
    ),
    "a cached property": (
        "self.layer(x)",
        "self.layer = Layer()",
        LAYER.format("@functools.cached_property\n    def k(self):\n        return second()", "x * self.k"),
    ),
    "a metaclass": ("x * C.K", "", "class Meta(type):\n    K = <<2|3>>\nclass C(metaclass=Meta): ..."),
    "a computed name": ("x * getattr(self, 'k' + self.n)", "self.n, self.k1 = '1', <<2|3>>"),
    "NumPy's random numbers": ("x * Tensor(np.random.rand(3), ms.float32)",),
}
CASES = KEPT | SHARED
RUNNER = """
import importlib, json, os, sys
import numpy as np
from mindspore import Tensor
from msrl.engine import private

compiled, export = [], private.export
private.export = lambda *arguments: compiled.append(1) or export(*arguments)
results = []
for k in range(int(sys.argv[1])):
    found = []
    for eagerly in (False, True):
        model, before = importlib.import_module(f"case{k}").Model(), len(compiled)
        model.engine = "eager" if eagerly else "native"
        np.random.seed(int(os.environ["SECOND"]))
        try:
            found += [model.run(Tensor(np.float32([1, 2, 3]))).asnumpy().tolist(), len(compiled) == before]
        except Exception as error:
            found += [repr(error)[:300], None]
    results.append(found[:3])
print(json.dumps(results))
"""


def run(script, folder, *arguments, **variables):
    variables |= {"MSRL_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    environment = {**os.environ, "MSRL_PROGRAM_CACHE": "on", "PYTHONPATH": str(ROOT), **variables}
    (folder / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "script.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case: (compiled, whether from the cache, eager) at first, again unchanged, and changed."""
    folder, found = tmp_path_factory.mktemp("cases"), []
    for second in (0, 0, 1):
        for k, parts in enumerate(CASES.values()):
            body, init, above, other = (
                re.sub(r"<<(.*?)\|(.*?)>>", rf"\{second + 1}", part) for part in (*parts, "", "", "")[:4]
            )
            (folder / f"case{k}.py").write_text(
                MODULE.format(name=f"case{k}", above=above, init=init, body=body)
            )
            (folder / f"case{k}_other.py").write_text(other)
        found.append(run(RUNNER, folder, len(CASES), SECOND=str(second)))
    return dict(zip(CASES, zip(*found, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_a_result_follows_a_change(case, results):
    first, again, changed = results[case]
    assert first[2] != changed[2] and first[1] is not None, first
    for compiled, _, eager in results[case]:
        np.testing.assert_allclose(np.array(compiled), np.array(eager), rtol=1e-4, atol=1e-6)
    assert again[1] and (changed[1] or case not in SHARED)


AGENTS = """
    import json, sys, zlib
    import msrl
    from msrl.blocks.state import named_state
    from msrl.engine import private

    compiled, export = [], private.export
    private.export = lambda *arguments: compiled.append(1) or export(*arguments)
    seed, found = int(sys.argv[1]), []
    for kind, cfg in (("DQN", {"learning_starts": 50}), ("PPO", {"env_backend": "gymnasium", "n_envs": 2})):
        cfg |= {"net_arch": [8], "learning_rate": 1e-3 / seed, "gamma": 1 - 0.1 / seed}
        agent = msrl.supported_algo[kind]("CartPole-v1", seed=seed, cfg=cfg, recipe=False)
        agent.train(300, eval_every=300, progress=False)
        rows = [line.split(",") for line in (agent.path / "metrics.csv").read_text().splitlines()]
        state = [zlib.crc32(p.asnumpy().tobytes()) for p in named_state(agent.trainer).values()]
        found += [[row[:2] + row[3:] for row in rows], state, int(agent.predict([0.0] * 4))]
    print(json.dumps([len(compiled), found]))
"""


@pytest.mark.slow
def test_another_seed_and_rate_start_warm_and_end_as_from_cold(tmp_path):
    run(AGENTS, tmp_path, 1)
    compiled, warm = run(AGENTS, tmp_path, 2)
    assert compiled == 0 and "td_error" in warm[0][0]
    assert run(AGENTS, tmp_path, 2, MSRL_PROGRAM_CACHE="check") == [6, warm]


class Doubling(nn.Cell):
    def __init__(self):
        super().__init__()
        self.x = Parameter(np.float32([1, 2]))

    @msrl.jit
    def run(self):
        return self.x * 2


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MSRL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MSRL_PROGRAM_CACHE", "on")
    return tmp_path


def test_a_damaged_entry_is_made_again(own_cache, monkeypatch):
    Doubling().run()
    (file,) = own_cache.rglob("*.program")
    file.write_bytes(file.read_bytes()[:-9])
    assert Doubling().run().asnumpy().tolist() == [2, 4]
    monkeypatch.delattr(private, "export")
    assert Doubling().run().asnumpy().tolist() == [2, 4]


def test_a_program_from_the_cache_notices_a_replaced_parameter(own_cache):
    Doubling().run()
    cell = Doubling()
    cell.run()
    cell.x = Parameter(np.float32([1, 2, 3]))
    assert cell.run().asnumpy().tolist() == [2, 4, 6]


def test_the_cache_can_be_turned_off(own_cache, monkeypatch):
    monkeypatch.setenv("MSRL_PROGRAM_CACHE", "OFF")
    Doubling().run()
    assert not list(own_cache.rglob("*.program"))
    monkeypatch.setenv("MSRL_PROGRAM_CACHE", "of")
    with pytest.raises(UsageError, match="MSRL_PROGRAM_CACHE"):
        Doubling().run()
