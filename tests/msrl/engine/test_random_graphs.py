"""Random graphs against MindSpore's runtime: what fusion, copy removal and threads must not change."""

import random

import numpy as np
import pytest

# Each keeps the shape [n, n] and the size of its values. `p` is a Parameter that statements overwrite.
FORMS = [
    "ops.tanh({0}) + {1}",
    "{0} * ops.sigmoid({1})",
    "ops.relu({0}) - {1}",
    "ops.sin({0} @ {1} / 8)",
    "ops.cos({0}.T @ {1}.T / 8)",
    "{0} - {1}.mean(0)",
    "{0} * {1}.mean()",
    "{0} + ops.amax({1}, 1, True)",
    "ops.softmax({0}, 1) + {1}.T",
    "ops.flip({0}, (0,)) + {1}[:1]",
    "ops.concat(({0}[1:], {1}[:1]))",
    "ops.cumsum({0}, 0) / 64 + {1}",
    "{0}.T.reshape(-1).reshape({1}.shape)",
    "ops.gather({0}, self.rows, 0) + {1}",
]


def expression(rng, names):
    return rng.choice(FORMS).format(rng.choice(names[-3:]), rng.choice(names))


def source(rng, size):
    names, pure = ["x", "y"], []
    for k in range(6):
        pure.append(f"v{k} = {expression(rng, names)}")
        names.append(f"v{k}")
    state = ["a", "b", "ops.neg(self.p)"]
    effects = [f"{rng.choice('ab')} = ops.sin({expression(rng, state)})" for _ in range(5)]
    effects += [f"ops.assign(self.p, ops.cos({expression(rng, state)}))" for _ in range(3)]
    rng.shuffle(effects)
    return f"""
class Case(nn.Cell):
    def __init__(self):
        super().__init__()
        self.p = Parameter(np.eye({size}, dtype="float32"), name="p")
        self.n = Parameter(Tensor(0, ms.int32), name="n")
        self.rows = Tensor(np.arange({size}) * 5 % {size} // 2, ms.int32)

    def loss(self, x, y):
        {"; ".join(pure)}
        return (v5 * v4 + v3).mean()

    @jit
    def run(self, a, b):
        result = ms.value_and_grad(self.loss, (0, 1))(a, b)
        while self.n < 3:
            {"; ".join(effects[:3])}
            if self.n % 2 == 0:
                {"; ".join(effects[3:5])}
            {"; ".join(effects[5:])}
            a, b = b, a
            ops.assign(self.n, self.n + 1)
        return result, a, b
"""


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph(seed, module_from, compare_engines, monkeypatch):
    size, threads = [(3, 1), (20, 1), (96, 2), (128, 4)][seed % 4]
    monkeypatch.setenv("MSRL_THREADS", str(threads))
    module = module_from(source(random.Random(seed), size))
    compare_engines(
        module.Case, *np.random.default_rng(seed).standard_normal((2, size, size), "float32"), tolerance=1e-3
    )
