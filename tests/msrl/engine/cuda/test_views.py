"""A view of a Parameter behaves on a card as on the CPU, and costs copies only while it lives."""

import gc

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

import msrl
from msrl.blocks.state import write
from msrl.engine.cuda import parameters

SHAPE = (6, 5)


def ones():
    return np.ones(SHAPE, np.float32)


class Doubling(nn.Cell):
    def __init__(self, engine="cuda", rows=None):
        super().__init__()
        self.engine, self.rows = engine, Parameter(ones(), name="rows") if rows is None else rows

    @msrl.jit
    def double(self):
        ops.assign(self.rows, self.rows * 2)
        return self.rows.max()

    @msrl.jit
    def largest(self):
        return self.rows.max()

    @msrl.jit
    def double_and_fail(self, index):
        ops.assign(self.rows, self.rows * 2)
        return ops.gather(self.rows, index, 0)


@pytest.fixture(scope="module")
def compiled():
    return Doubling()


@pytest.fixture
def cell(compiled):
    """With memory that has never been on a card."""
    compiled.rows.set_data(Tensor(ones()))
    return compiled


@pytest.fixture
def bytes_moved(driver):
    """By a call that follows another one."""

    def measure(method):
        method()
        before = driver["uploaded"].value + driver["downloaded"].value
        method()
        return driver["uploaded"].value + driver["downloaded"].value - before

    return measure


def lent(make):
    """Makes the memory first, and then gives it to the Parameter."""

    def take(parameter):
        memory = make()
        parameter.set_data(
            Tensor.from_numpy(np.asarray(memory)) if not isinstance(memory, Tensor) else memory
        )
        return memory

    return take


def larger_array(parameter):
    array = np.ones((2, *SHAPE), np.float32)
    parameter.set_data(Tensor.from_numpy(array[1]))
    return array[1, 2:]


def larger_tensor(parameter):
    tensor = Tensor(np.ones(60, np.float32))
    parameter.set_data(tensor[:30].reshape(SHAPE))
    return tensor[:10]


def other_cell(parameter):
    other = Doubling("native")
    ms.load_param_into_net(other, {"rows": parameter})
    return other.rows


VIEWS = {
    "asnumpy": lambda p: p.asnumpy(),
    "numpy": lambda p: p.numpy(),
    "asarray": np.asarray,
    "a slice of an array": lambda p: p.asnumpy().T[1:, ::2],
    "memoryview": lambda p: memoryview(p.asnumpy()),
    "NumPy's DLPack": lambda p: np.from_dlpack(p.asnumpy()),
    "MindSpore's DLPack": lambda p: Tensor.from_dlpack(p.to_dlpack()),
    "data": lambda p: p.data,
    "an array of data": lambda p: p.data.asnumpy(),
    "Tensor": Tensor,
    "from_numpy": lambda p: Tensor.from_numpy(p.asnumpy()),
    "a row": lambda p: p[2],
    "reshape": lambda p: p.reshape(-1),
    "stop_gradient": ops.stop_gradient,
    "its own dtype": lambda p: p.astype(ms.float32),
    "the array that it was made from": lent(ones),
    "the tensor that it was given": lent(lambda: Tensor(ones())),
    "an operator's result that it was given": lent(lambda: ops.ones(SHAPE) * 1),
    "another part of its array": larger_array,
    "another part of its tensor": larger_tensor,
    "a Cell that never ran": other_cell,
}
# The first is read-only in NumPy, and on a CPU MindSpore's `copy_` cannot write to a slice.
READ_ONLY = {"NumPy's DLPack", "a row", "another part of its tensor"}


def fill(view, value):
    if isinstance(view, Tensor):
        view.copy_(ops.full(view.shape, value, dtype=ms.float32))
    else:
        np.asarray(view)[...] = value


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_is_current_and_its_writes_arrive(cell, kind, calls_before, bytes_moved):
    for _ in range(calls_before):
        cell.double()
    view = VIEWS[kind](cell.rows)
    for value in (100, 1000):
        newest = cell.double().item()
        assert set(np.ravel(view)) == {newest}
        if kind not in READ_ONLY:
            fill(view, value)
            assert (cell.largest().item(), cell.double().item()) == (value, 2 * value)
    del view
    if kind == "a Cell that never ran":
        gc.collect()
    assert bytes_moved(cell.double) == 0


def checkpoint_loaded(parameter):
    ms.save_checkpoint([{"name": "rows", "data": Tensor(ones())}], "rows.ckpt")
    parameter.set_data(ms.load_checkpoint("rows.ckpt")["rows"])


NO_VIEWS = {
    "a copy": lambda p: p.asnumpy().copy(),
    "an initializer": lambda p: p.set_data(initializer("ones", SHAPE)),
    "an operator's result": lambda p: p.set_data(ops.ones(30).reshape(SHAPE)),
    "an array that nobody kept": lambda p: p.set_data(Tensor.from_numpy(ones().reshape(-1).reshape(SHAPE))),
    "a checkpoint": checkpoint_loaded,
    "an eager assignment": lambda p: ops.assign(p, Tensor(ones())) is None,
    "write": lambda p: write(p, ones()),
}


@pytest.mark.parametrize("kind", NO_VIEWS)
def test_a_parameter_without_a_view_stays_on_the_card(cell, kind, bytes_moved, monkeypatch):
    monkeypatch.setattr(parameters, "_next_collection", 0)
    _kept = NO_VIEWS[kind](cell.rows)
    assert bytes_moved(cell.double) == 0
    assert cell.rows.asnumpy().tolist() == (4 * ones()).tolist()


def test_a_program_for_the_cpu_is_no_view(bytes_moved):
    cell = Doubling("native")
    cell.double()
    cell.engine = "cuda"
    assert bytes_moved(cell.double) == 0
    cell.engine = "native"
    assert cell.double().item() == 16


def test_a_view_is_current_after_a_call_that_failed(cell):
    view = cell.rows.asnumpy()
    with pytest.raises(IndexError):
        cell.double_and_fail(np.int32([6]))
    assert view.max() == cell.largest().item() == 2


def test_a_view_is_current_on_two_cards():
    first = Doubling("cuda:0")
    second, view = Doubling("cuda:1", first.rows), first.rows.asnumpy()
    assert [(each.double().item(), view.max()) for each in (first, second, first)] == [(2, 2), (4, 4), (8, 8)]


class Logging(nn.Cell):
    """Writes a row of a large table, and then calls Python, three times."""

    def __init__(self, host):
        super().__init__()
        self.engine, self.table = "cuda", Parameter(np.zeros((50_000, 4), np.float32))
        self.host = ops.PyFunc(host, [ms.int32, ms.float32], [(), ()], [ms.int32], [()])

    @msrl.jit
    def run(self, row):
        while row < 3:
            self.table[row] = self.table[row + 10] + 1
            row = self.host(row, self.table[row].sum())[0]
        return row


@pytest.mark.parametrize("is_taken_before", [True, False])
def test_python_uses_a_view_in_the_middle_of_a_call(is_taken_before):
    seen, kept = [], []

    def host(row, _):
        kept[:] = kept or [cell.table.asnumpy()]
        seen.append(kept[0][row, 0])
        kept[0][row + 11] = kept[0][row] + 10
        return np.int32(row + 1)

    cell = Logging(host)
    kept += [cell.table.asnumpy()] * is_taken_before
    cell.run(np.zeros((), np.int32))
    assert seen == [1, 12, 23]
