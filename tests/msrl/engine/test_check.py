"""`msrl.check`: what it catches, what it lets pass, and what it leaves behind."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn, ops

import msrl
from msrl.engine.operators import RULES, table

OUTSIDE = Parameter(np.float32([5]), name="outside")
X = np.random.default_rng(0).standard_normal((64, 3), "float32")


class Model(nn.Cell):
    def __init__(self, engine="native"):
        super().__init__()
        self.engine, self.scale = engine, 2.0
        self.total, self.dense = Parameter(np.float32([1, 2, 3])), nn.Dense(3, 3)
        self.python = ops.PyFunc(np.negative, [ms.float32], [(64, 3)], [ms.float32], [(64, 3)])

    @msrl.jit
    def step(self, batch):
        self.total = self.total + ops.exp(batch["x"]).mean(0)
        ops.assign(OUTSIDE, OUTSIDE + 1)
        return self.inner(batch["x"]), (batch["x"] * self.scale, 7)

    @msrl.jit
    def inner(self, x):
        return ops.sin(self.dense(x))

    @msrl.jit
    def cancelling(self, x):
        y = self.dense(x)
        return ops.sign((y - y.mean(0)).sum(0))

    @msrl.jit
    def vanishing(self, x):
        ops.assign_sub(self.total, ops.cos(x) * self.total)
        return x

    @msrl.jit
    def calling(self, x):
        return self.python(x)[0]

    @msrl.jit
    def noisy(self, x):
        return x + ops.randn(64, 3)

    @msrl.jit
    def rebinding(self):
        self.total = self.dense.bias
        return self.total * 2

    def plain(self, x):
        return x * 2


def state(cell):
    return [p.asnumpy().tolist() for p in (*cell.get_parameters(), OUTSIDE)]


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_it_agrees_and_leaves_the_state_as_it_was(engine):
    cell = Model(engine)
    before = state(cell)
    agreement = msrl.check(cell.step, {"x": X})
    assert str(agreement) == f"The {engine} engine agrees with eager mode on 3 results and 4 Parameters."
    assert state(cell) == before
    cell.step({"x": X})[0].asnumpy()
    np.testing.assert_allclose(cell.total.asnumpy(), [1, 2, 3] + np.exp(X).mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("operator", "place"), [("Sin", r"result\[0\]: 1\d\d of 192"), ("Exp", "the Parameter total")]
)
def test_it_names_the_first_value_that_differs(operator, place, monkeypatch):
    right = RULES[operator].lower
    monkeypatch.setitem(RULES, operator, table.Rule(lambda op, x: right(op, x) * 1.01, 0))
    cell = Model()
    before = state(cell)
    with pytest.raises(
        msrl.MsrlError, match=f"Model.step on the native engine differs from eager mode in {place}"
    ):
        msrl.check(cell.step, batch={"x": X})
    assert state(cell) == before


def test_it_undoes_an_attribute_that_eager_mode_binds_anew():
    cell = Model()
    total = cell.total
    msrl.check(cell.rebinding)
    assert cell.total is total


def test_noise_is_not_taken_for_rounding():
    with pytest.raises(ValueError, match="two runs from one state differ"):
        msrl.check(Model("graph").noisy, X)


def test_what_rounding_decides_is_no_difference():
    assert msrl.check(Model().cancelling, X).results == 1


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_what_it_cannot_check_is_refused(engine):
    cell = Model(engine)
    for method, message in (
        (cell.calling, "calls Python"),
        (cell.plain, "nothing that is compiled"),
        (X, "itself"),
    ):
        with pytest.raises(ValueError, match=message):
            msrl.check(method, X)


def test_an_update_that_cancels_a_parameter_is_no_fault():
    cell = Model()
    for angle in np.linspace(1e-3, 5e-3, 12, dtype="float32"):
        assert msrl.check(cell.vanishing, np.full(3, angle)).engine == "native"
