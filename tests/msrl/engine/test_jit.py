"""What `@jit` promises: control flow, state, errors and the choice of engine."""

import copy
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from msrl import MsrlError, jit
from msrl.engine.jit import compiled_methods


class Counter(nn.Cell):
    def __init__(self, engine="native"):
        super().__init__()
        self.engine = engine
        self.p = Parameter(np.float32([1, 2, 3]), name="p")

    @jit
    def accumulate(self):
        total, steps = Tensor(0.0), Tensor(0, ms.int32)
        while steps < 4:
            total += self.p[0]
            steps += 1
        return total

    @jit
    def accumulate_from_a_number(self):
        total = 0
        while self.p[1] < 5:
            total += self.p[1]
            self.p[1] += 1
        return total

    @jit
    def double(self):
        ops.assign(self.p, self.p * 2)
        return self.accumulate()

    @jit
    def look_up(self, index):
        return ops.gather(self.p, index, 0)

    @jit
    def put(self, index):
        return ops.scatter_update(self.p, index, ops.ones(index.shape)) + 0

    @jit
    def unusual(self):
        return ops.lgamma(self.p)

    @jit
    def scaled(self, parts, factor=2):
        return parts["x"] * factor + parts["pair"][1]


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_plus_equals_starts_afresh_on_every_call(engine):
    cell = Counter(engine)
    assert [float(cell.accumulate()) for _ in range(3)] == [4, 4, 4]
    assert [method.engine for method in compiled_methods(cell)] == [engine]


def test_a_native_sum_may_start_as_a_python_number():
    assert float(Counter().accumulate_from_a_number()) == 2 + 3 + 4


def test_it_works_on_the_parameters_own_memory():
    cell = Counter()
    assert float(cell.double()) == 8
    assert cell.p.asnumpy().tolist() == [2, 4, 6]
    cell.p.set_data(Tensor(np.float32([5, 0, 0])))
    assert float(cell.double()) == 40
    ops.assign(cell.p, Tensor(np.float32([7, 0, 0])))
    assert float(cell.double()) == 56


def test_a_copy_of_a_cell_has_its_own_state():
    cell = Counter()
    cell.double()
    assert float(copy.deepcopy(cell).double()) == 16
    assert float(cell.accumulate()) == 8


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_nested_arguments_are_data_and_numbers_are_constants(engine):
    cell = Counter(engine)
    for x in (1, 5):
        parts = {"x": np.float32([x]), "pair": (None, np.float32([10]))}
        assert (float(cell.scaled(parts)), float(cell.scaled(parts, factor=3))) == (2 * x + 10, 3 * x + 10)
    assert len(compiled_methods(cell)) == 2


class Flow(nn.Cell):
    def __init__(self):
        super().__init__()
        self.count = Parameter(Tensor(0, ms.int32), name="count")

    def tick(self, limit):
        while self.count < limit:
            ops.assign(self.count, self.count + 2)

    @jit
    def run(self, n):
        i, total = n * 0, n * 0
        while i < n:
            i += 1
            if i % 3 == 0:
                continue
            j = n * 0
            while j < 100:
                j += 1
                if j > i:
                    break
                total += j
            self.tick(total)
            if total > 60:
                return -total, i
        return total, i


@pytest.mark.parametrize(("n", "expected"), [(0, [0, 0, 0]), (5, [29, 5, 30]), (20, [-93, 8, 94])])
def test_nested_loops_with_break_continue_and_return(n, expected):
    cell = Flow()
    cell.engine = "native"
    assert [int(x) for x in (*cell.run(Tensor(n, ms.int32)), cell.count)] == expected


@pytest.mark.parametrize("index", [3, -1, 2**31 - 1])
def test_an_index_out_of_range_is_an_error_and_writes_nothing(index):
    cell = Counter()
    for method in (cell.look_up, cell.put):
        with pytest.raises(IndexError, match=f"index {index} is outside a dimension of size 3"):
            method(np.int32([0, index]))
    assert cell.look_up(np.int32([0, 2])).asnumpy().tolist() == [1, 3]


@jit
def functions(x):
    return ops.exp(x), ops.log(x), ops.tanh(x), ops.sin(x), ops.cos(x), ops.log1p(x), ops.sigmoid(x)


def test_float_functions_are_accurate_over_their_range(monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    x = np.float32([*np.linspace(-80, 80, 20001), *np.geomspace(1e-30, 1e6, 999), np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        expected = [
            f(wide)
            for f in (np.exp, np.log, np.tanh, np.sin, np.cos, np.log1p, lambda v: 1 / (1 + np.exp(-v)))
        ]
        for found, exact in zip(functions(x), expected, strict=True):
            np.testing.assert_allclose(found.asnumpy(), exact.astype("float32"), rtol=1e-6, atol=1e-37)


@jit
def with_nan(x):
    return (
        ops.relu(x),
        ops.maximum(x, 0.0),
        ops.minimum(1.0 - x * 0, x),
        ops.clamp(x, 0.0, 1.0),
        ops.amax(x, 0),
        x.min(),
    )


def test_nan_stays_nan(monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    x = np.ones(40, "float32")
    x[21] = np.nan
    assert [np.isnan(result.asnumpy()).sum() for result in with_nan(x)] == [1] * 6


@jit
def divided(x, y):
    return x // y, x % y


def test_integer_division_never_crashes(monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    quotient, rest = divided(np.int32([7, -(2**31), -7]), np.int32([0, -1, 2]))
    assert (quotient.asnumpy().tolist(), rest.asnumpy().tolist()) == ([0, -(2**31), -4], [0, 0, 1])


class Host(nn.Cell):
    engine = "native"

    def __init__(self, function):
        super().__init__()
        self.call = ops.PyFunc(function, [ms.float32], [(1,)], [ms.float32], [(1,)])

    @jit
    def run(self, x):
        return self.call(x)[0]


def test_a_host_functions_exception_surfaces_as_it_is():
    def broken(x):
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine") as caught:
        Host(broken).run(np.float32([1]))
    assert caught.traceback[-1].name == "broken"
    with pytest.raises(MsrlError, match=r"declared to return shapes \[\(1,\)\]"):
        Host(lambda x: np.zeros(2)).run(np.float32([1]))


def test_a_graph_that_would_wait_for_itself_is_refused():
    inner = Counter("graph")
    inner.accumulate()
    outer = Host(lambda x: x + inner.accumulate().asnumpy())
    outer.engine = "graph"
    with pytest.raises(MsrlError, match="a PyFunc cannot call a compiled method"):
        outer.run(np.float32([1])).asnumpy()
    assert float(inner.accumulate()) == 4


def test_python_keeps_its_denormals():
    tiny = np.float32([1e-30])
    assert Host(lambda x: np.float32(x * np.float32(1e-10) > 0)).run(tiny).asnumpy().tolist() == [1]
    assert tiny * np.float32(1e-10) > 0


def test_auto_says_why_it_falls_back_and_native_raises(capsys):
    np.testing.assert_allclose(Counter("auto").unusual().asnumpy(), np.log([1, 1, 2]), atol=1e-6)
    line = Counter.unusual.__wrapped__.__code__.co_firstlineno + 2
    message = f"The native engine cannot run Counter.unusual: it has no operator Lgamma at {__file__}:{line}."
    assert capsys.readouterr().err == f"{message} Using the graph engine.\n"
    with pytest.raises(MsrlError, match=re.escape(message)):
        Counter("native").unusual()


def test_without_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert float(Counter("auto").accumulate()) == 4
    assert "no C compiler 'no-such-compiler'" in capsys.readouterr().err
    with pytest.raises(MsrlError, match="install gcc or clang"):
        Counter("native").accumulate()


def test_an_unknown_engine_is_named(monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "nativ")
    with pytest.raises(ValueError, match=r"MSRL_ENGINE is 'nativ'.*Did you mean native"):
        Counter(None).accumulate()


class Reporter(Counter):
    @jit
    def report(self, x):
        return {"sum": self.p.sum(), "parts": (x + 1, {"rows": x.shape[0], "none": {}})}, ("a", "b")


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_dicts_come_back_as_dicts(engine):
    values, words = Reporter(engine).report(Tensor([1.0, 2.0]))
    assert list(values) == ["sum", "parts"] and float(values["sum"]) == 6 and words == ("a", "b")
    assert values["parts"][0].asnumpy().tolist() == [2, 3] and values["parts"][1] == {"rows": 2, "none": {}}


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_a_function_may_take_a_cell_first_under_any_name(engine):
    @jit
    def doubled(net, x):
        return 2 * net(x)

    layer = nn.Dense(2, 1, weight_init="ones", bias_init="zeros")
    layer.engine = engine
    assert doubled(layer, ops.ones((1, 2))).item() == 4


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_a_graph_finds_the_names_that_msrl_loads_on_first_use(engine, module_from, monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", engine)
    module = module_from("""
        import msrl.algorithms

        @jit
        def run(x):
            return x * (msrl.COLLECT != msrl.EVAL) + msrl.algorithms.SACTrainer.needs_bounds
    """)
    assert module.run(np.float32([2])).asnumpy().tolist() == [3]
