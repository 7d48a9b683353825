"""Compiled methods on the emulated card."""

import copy
import pickle
import subprocess
import sys
import threading

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.doctor import numpy_comparison
from msrl.doctor.operator_trials import TRIALS
from msrl.engine.cuda import parameters
from msrl.engine.errors import CardError, NativeUnavailable
from tests.bundle.kernels import Products, Scans, Sums
from tests.fuzz.generate import generate
from tests.fuzz.worker import Worker


def on_card(cell):
    cell.engine = "cuda"
    return cell


@pytest.mark.slow
def test_generated_programs_are_right(tmp_path):
    with Worker(tmp_path, "cuda") as worker:
        outcomes = {seed: worker.attempt(generate(seed)) for seed in range(30)}
    assert {seed: outcome for seed, outcome in outcomes.items() if outcome.kind == "wrong"} == {}
    assert [outcome.kind for outcome in outcomes.values()].count("right") >= 28


def test_every_operator_of_the_algorithms_is_right_at_its_edges():
    assert numpy_comparison.faults("cuda", TRIALS) == {}


def test_sums_have_the_same_bits_on_any_card(driver):
    found = []
    for driver["multiprocessors"].value in (1, 7):
        totals = on_card(Sums()).run(*Sums.ARGUMENTS)[0]
        found.append([total.asnumpy().tobytes() for total in totals])
    assert found[0] == found[1]


def test_bfloat16_rounds_both_sides_and_sums_in_float32():
    def rounded(x):
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32).view(np.float32)

    cell, (x, dy, weight, _, _) = on_card(Products()), Products.ARGUMENTS
    cell.matmul_precision = "bfloat16"
    forward, backward, *_ = cell.run(*Products.ARGUMENTS)
    np.testing.assert_allclose(forward.asnumpy(), rounded(x) @ rounded(weight), atol=1e-4)
    np.testing.assert_allclose(backward.asnumpy(), rounded(x).T @ rounded(dy), atol=1e-3)
    assert np.abs(forward.asnumpy() - x @ weight).max() > 1e-2


class Table(nn.Cell):
    def __init__(self):
        super().__init__()
        self.rows = Parameter(np.zeros((10, 2), np.float32))

    @msrl.jit
    def put(self, places):
        ops.ScatterAdd()(self.rows, places, ops.ones((places.shape[0], 2), ms.float32))
        return self.rows.sum()


@pytest.mark.parametrize("count", [5, 9000], ids=["in one block", "in many"])
def test_the_first_bad_index_is_named_and_nothing_is_written(count):
    table, places = on_card(Table()), np.zeros(count, np.int32)
    places[[count // 2, -1]] = -3, 10
    with pytest.raises(IndexError, match="ScatterAdd: index -3 is outside a dimension of size 10"):
        table.put(places)
    assert not table.rows.asnumpy().any()
    assert table.put(0 * places).item() == 2 * count


def test_no_block_writes_its_rows_when_another_has_a_bad_index():
    class Picking(nn.Cell):
        def __init__(self):
            super().__init__()
            self.picked = Parameter(np.zeros((4096, 8), np.float32))

        @msrl.jit
        def run(self, table, rows):
            ops.assign(self.picked, table[rows] * 2)

    cell, rows = on_card(Picking()), np.zeros(4096, np.int32)
    rows[[3000, 4000]] = 7, 8
    with pytest.raises(IndexError, match="index 7 is outside a dimension of size 5"):
        cell.run(np.ones((5, 8), np.float32), rows)
    assert not cell.picked.asnumpy().any()


class Rounds(Scans):
    @msrl.jit
    def run(self, count):
        return self.rounds(count, *map(Tensor, self.ARGUMENTS[1:3]))


def test_the_grid_does_not_wait_in_the_rounds_of_a_scan(driver):
    cell, barriers = on_card(Rounds()), []
    for count in (0, 1, 9):
        before = driver["barriers"].value
        state, t, rate = cell.run(np.int32(count))
        barriers.append(driver["barriers"].value - before)
        weight, inputs = Scans.ARGUMENTS[1:3]
        expected = inputs[0]
        for k in range(count):
            expected = np.tanh(expected @ weight + inputs[k] / 2**k)
        np.testing.assert_allclose(state.asnumpy(), expected, atol=1e-5)
        assert (t.item(), rate.item()) == (count, 2**-count)
    assert barriers == [3, 3, 3]
    with pytest.raises(IndexError, match="index 9 is outside a dimension of size 9"):
        cell.run(np.int32(10))


def test_a_loop_whose_rows_meet_is_right():
    class Centring(nn.Cell):
        @msrl.jit
        def run(self, state, weight):
            t = Tensor(np.int32(0))
            while t < 5:
                state, t = ops.tanh((state - state.mean(0)) @ weight), t + 1
            return state

    weight, state = Scans.ARGUMENTS[1], Scans.ARGUMENTS[2].reshape(-1, 24)
    found = on_card(Centring()).run(state, weight).asnumpy()
    for _ in range(5):
        state = np.tanh((state - state.mean(0)) @ weight)
    np.testing.assert_allclose(found, state, atol=1e-5)


def test_a_little_work_does_not_call_the_grid_in(driver):
    class Layers(nn.Cell):
        @msrl.jit
        def run(self, x, weight):
            return ops.tanh(ops.tanh(x @ weight) @ weight)

    weight, inputs = Scans.ARGUMENTS[1:3]
    for x, barriers in ((inputs[0], 1), (np.tile(inputs[0], (400, 1)), 3)):
        before = driver["barriers"].value
        found = on_card(Layers()).run(x, weight).asnumpy()
        np.testing.assert_allclose(found, np.tanh(np.tanh(x @ weight) @ weight), atol=1e-5)
        assert driver["barriers"].value - before == barriers


class Asking(nn.Cell):
    """Adds Python's answers up until they reach 10."""

    def __init__(self, answer):
        super().__init__()
        self.total = Parameter(np.zeros(1, np.float32))
        self.ask = ops.PyFunc(answer, [ms.float32], [(1,)], [ms.float32], [(1,)])

    @msrl.jit
    def run(self):
        while self.total[0] < 10:
            ops.assign_add(self.total, self.ask(self.total * 1)[0])
        return self.total * 1


def test_python_sees_and_writes_parameters_in_the_middle_of_a_call(driver):
    seen = []

    def answer(total):
        seen.append((total.item(), cell.total.asnumpy().item()))
        cell.total.asnumpy()[...] += 1
        return np.float32([3])

    cell, launches = on_card(Asking(answer)), driver["launches"].value
    assert cell.run().item() == 12
    assert seen == [(0, 0), (4, 4), (8, 8)]
    assert driver["launches"].value - launches == 4


def test_an_exception_in_python_surfaces_and_the_next_call_starts_afresh():
    answers = [np.float32([20]), "stop", np.float32([1])]

    def answer(_):
        if isinstance(answers[-1], str):
            raise KeyError(answers.pop())
        return answers.pop()

    cell = on_card(Asking(answer))
    with pytest.raises(KeyError, match="stop"):
        cell.run()
    assert cell.run().item() == 21


class Counter(nn.Cell):
    def __init__(self, size=4):
        super().__init__()
        self.count = Parameter(np.zeros(size, np.float32), name="count")

    @msrl.jit
    def add(self):
        while self.count[0] % 3 < 2:
            ops.assign_add(self.count, ops.ones_like(self.count))
        ops.assign_add(self.count, ops.ones_like(self.count))
        return self.count[0] * 1

    @msrl.jit
    def doubled(self):
        return self.count[0] * 2

    @ms.jit
    def construct(self):
        return self.count * 1


def test_a_call_is_one_launch_and_parameters_stay_on_the_card(driver):
    cell = on_card(Counter(1000))
    cell.add(), cell.doubled(), cell.add()
    before = {name: value.value for name, value in driver.items()}
    assert (cell.add().item(), cell.doubled().item()) == (9, 18)
    assert (cell.count.shape, cell.count.dtype) == ((1000,), ms.float32)
    assert {name: value.value for name, value in driver.items()} == before | {
        "launches": before["launches"] + 2,
        "barriers": before["barriers"] + 2,  # one ends each launch
    }
    assert cell.count.asnumpy().tolist() == [9] * 1000
    assert driver["downloaded"].value - before["downloaded"] == 4000


def saved(cell):
    ms.save_checkpoint(cell, "count.ckpt")
    return ms.load_checkpoint("count.ckpt")["count"]


def on_another_engine(engine):
    def read(cell):
        cell.engine = engine
        doubled, cell.engine = cell.doubled(), "cuda"
        return doubled / 2

    return read


def assigned(index):
    def read(cell):
        log = ops.zeros((1, 1))
        log[index] = cell.count
        return log

    return read


def as_data(cell):
    other = ops.zeros(1)
    other.data = cell.count
    return other


READS = {
    "assigned to a row": assigned(0),
    "assigned to a slice": assigned((0, slice(None))),
    "assigned to data": as_data,
    "asnumpy": lambda cell: cell.count.asnumpy(),
    "numpy": lambda cell: np.array(cell.count),
    "list": lambda cell: cell.count.tolist(),
    "loop": lambda cell: [x.item() for x in cell.count],
    "operator": lambda cell: cell.count + 0,
    "right side": lambda cell: Tensor(np.float32(0)) + cell.count,
    "index": lambda cell: cell.count[0],
    "in a list": lambda cell: ops.stack([cell.count, cell.count]),
    "older primitive": lambda cell: ops.AddN()((cell.count, 0 * ops.ones(1))),
    "mint": lambda cell: ms.mint.mean(cell.count),
    "tensor": lambda cell: Tensor(cell.count),
    "value": lambda cell: cell.count.value(),
    "clone": lambda cell: cell.count.clone(),
    "copy": lambda cell: copy.deepcopy(cell).count,
    "pickle": lambda cell: pickle.loads(pickle.dumps(cell.count)),
    "float": lambda cell: float(cell.count),
    "int": lambda cell: int(cell.count),
    "item": lambda cell: cell.count.item(),
    "data": lambda cell: cell.count.data,
    "negated": lambda cell: -(-cell.count),  # noqa: B002
    "parameter": lambda cell: Parameter(cell.count),
    "cast": lambda cell: ms.tensor(cell.count, ms.float64),
    "checkpoint": saved,
    "mindspore.jit": lambda cell: cell(),
    "native engine": on_another_engine("native"),
    "graph engine": on_another_engine("graph"),
}
THIRTY = np.full(4, 30, np.float32)
WRITES = {
    "asnumpy": lambda cell: np.copyto(cell.count.asnumpy(), THIRTY),
    "set_data": lambda cell: cell.count.set_data(Tensor(THIRTY)),
    "assign": lambda cell: ops.assign(cell.count, Tensor(THIRTY)),
    "copy_": lambda cell: cell.count.copy_(Tensor(THIRTY)),
    "index": lambda cell: cell.count.__setitem__(0, 30),
    "scatter": lambda cell: ops.ScatterUpdate()(cell.count, Tensor([0], ms.int32), Tensor(THIRTY[:1])),
    "data": lambda cell: setattr(cell.count, "data", Tensor(THIRTY)),
    "attribute": lambda cell: setattr(cell, "count", Tensor(THIRTY)),
    "load": lambda cell: ms.load_param_into_net(cell, {"count": Parameter(THIRTY, name="count")}),
    "replaced": lambda cell: setattr(cell, "count", Parameter(THIRTY.copy(), name="count")),
}


def test_every_kind_of_read_gets_the_newest_value(monkeypatch):
    monkeypatch.setattr(parameters, "_MOST_AXES", 0)  # so that only the use brings it back
    cell = on_card(Counter(1))
    for name, read in READS.items():
        for _ in range(2):  # the second time, nothing compiles in between
            newest = cell.add().item()
            assert set(np.ravel(read(cell))) == {newest}, name


@pytest.mark.parametrize("write", WRITES)
def test_every_kind_of_write_reaches_the_card(write):
    cell = on_card(Counter())
    cell.add()
    WRITES[write](cell)
    assert cell.add().item() == 33


class Pointer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.place, self.shape = Parameter(Tensor(0)), Parameter(np.zeros(2, np.int64))
        self.places, self.mask = Parameter(np.zeros(20, np.int64)), Parameter(np.zeros(20, bool))

    @msrl.jit
    def advance(self):
        for each in (self.place, self.shape, self.places):
            ops.assign(each, each + 1)
        ops.assign(self.mask, ops.arange(20) < self.places)
        return self.place * 1


def zeroed(index):
    numbers = ops.arange(20) + 1
    numbers[index] = 0
    return numbers


AS_INDEX_OR_SIZE = {
    "index": lambda cell: ops.arange(20)[None, cell.place],
    "end of a slice": lambda cell: ops.arange(20)[: cell.place],
    "mask": lambda cell: ops.arange(20)[cell.mask],
    "written place": lambda cell: zeroed(cell.place),
    "written places": lambda cell: zeroed(cell.places),
    "written mask": lambda cell: zeroed(cell.mask),
    "size": lambda cell: ops.zeros((cell.place,)),
    "mint's size": lambda cell: ms.mint.zeros((cell.place,)),
    "shape": lambda cell: ops.zeros(cell.shape),
}


def test_a_parameter_is_current_as_an_index_or_a_size():
    cell, on_cpu = on_card(Pointer()), Pointer()
    for name, use in AS_INDEX_OR_SIZE.items():
        cell.advance(), on_cpu.advance()
        assert use(cell).tolist() == use(on_cpu).tolist(), name


@pytest.mark.parametrize("size", [2, 100])
def test_two_cells_on_one_memory_see_each_others_writes(size):
    def history(engine):
        first, second = cells = Counter(size), Counter(size)
        first.engine = second.engine = engine
        ms.load_param_into_net(second, first.parameters_dict())
        seen = [first.add().item(), second.add().item(), first.count[0].item()]
        seen += [first.add().item(), first.add().item(), second.count[0].item(), first.add().item()]
        return [*seen, second.add().item(), *(cell.count[0].item() for cell in cells * 2)]

    assert history("cuda") == history("native")


def test_another_thread_may_read_while_calls_go_on():
    cell, seen, done = on_card(Counter()), [], threading.Event()
    cell.add()

    def watch():
        while not done.wait(0.001):
            seen.append(cell.count.asnumpy()[0])

    (watcher := threading.Thread(target=watch)).start()
    last = [cell.add().item() for _ in range(60)][-1]
    done.set(), watcher.join()
    assert last == 183 and seen == sorted(seen) and len(set(seen)) > 1


def test_too_little_memory_names_the_parameter(driver):
    cell = on_card(Counter(2**28))
    driver["memory"].value = 2**29
    with pytest.raises(
        CardError, match=r"too little memory for the Parameter count .* takes 1,024.0 MiB, .* of 512.0"
    ):
        cell.doubled()


def test_a_graph_that_is_not_native_does_not_move_to_the_cpu():
    class Half(nn.Cell):
        @msrl.jit
        def run(self, x):
            return x * 2

    with pytest.raises(NativeUnavailable, match="float16"):
        on_card(Half()).run(np.ones(2, np.float16))


def test_nvrtc_compiles_beside_the_emulated_driver(pytestconfig):
    """In a new process, since NVRTC looks for a driver only once."""
    code = """
from msrl.engine.cuda import build, nvrtc
build.open_card(0)
print(nvrtc.compile_for(80, "__global__ void clear(float *x) { *x = 0; }")[1:4].decode())
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "ELF\n"), done.stderr
