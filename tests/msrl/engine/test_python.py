"""A compiled method means what it means in plain Python, or is refused with its line."""
# ruff: noqa: E501  (a case is one line)

import subprocess
import sys
import textwrap
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl import MsrlError
from msrl.engine.jit import compiled_methods
from msrl.engine.recording.structures import parts

INPUTS = [np.float32([1, 2, 3]), np.float32([-4, 0.5, 1]), np.float32([0, -1, -2])]
CELL = """
import collections, contextlib, dataclasses, enum, functools, itertools, logging, math, random, time, types, typing

class Pair(typing.NamedTuple):
    a: Tensor
    b: Tensor

@dataclasses.dataclass
class Box:
    item: Tensor

class Base(nn.Cell):
    def __init__(self):
        super().__init__()
        self.p, self.log, self.calls = Parameter(np.float32([1, -1, 2]), name="p"), [], 0
        self.norm, self.constant = nn.BatchNorm1d(3), Tensor([1.0, 2.0, 3.0])
        self.rate, self.column = Parameter(0.5, name="rate"), self.p.reshape(3, 1)
        self.rng, self.numbers = np.random.default_rng(0), itertools.count()

    @property
    def alpha(self):
        return ops.exp(self.p)

    @functools.cached_property
    def support(self):
        return ops.linspace(0, 1, 3)

    def bent(self, x):
        return x * x

class Case(Base):
    def bent(self, x):
        return super().bent(x) if x[0] > 0 else super().bent(x + 1)

    @jit
    def run(self, x):
"""
RIGHT = {
    "helpers write containers": """
        def note(log, items, y):
            log["y"] = y * 2
            items.append(y)
        log, items = {}, []
        note(log, items, x)
        return log, items, collections.OrderedDict(z=x), Pair(x, x + 1), Box(x * 3)""",
    "closures bind late": "fs = [lambda: x * k for k in range(3)]; return [f() for f in fs]",
    "numbers are Python's": "return x * 10**-3, x * int(100 * 0.59), x / (1 - 0.9999999), 123_456_789_012 % 7",
    "methods have one meaning": "q = ops.stack([x, -x]); return q.min(1)[0], q.max(0), q.transpose(0, 1)",
    "inheritance": "return self.bent(x), ms.grad(lambda y: (self.alpha * y).sum(), None, [self.p])(x)",
    "a gradient through records": """
        def loss(y):
            seen["square"] = y * y
            return Box(Pair(y * y, y).a).item.sum()
        seen = {}
        return ms.grad(loss)(x), seen""",
    "no gradient": """
        def loss(y):
            with ms._no_grad():
                target = y * 3
            return (y * target).sum()
        return ms.grad(loss)(x)""",
    "early returns": """
        if x[0] > 0:
            return x, 1
        for k in range(1, 3):
            if x[k] > 0:
                return x * k, 2.5
        return -x, 0""",
    "and, or and not": "return x[0] > 0 and x[1] > 1, x[0] or x[2], not x[0], -1 < x[1] < 1",
    "builtins": "return max(x[0], x[1]), min(x), any(x < 0), all(y > 0 for y in x), int(x[1]), x[1].item()",
    "a loop that only a break ends": """
        turns = 0
        while True:
            x, turns = x * 2 + 1, turns + 1
            if x.abs().max() > 20:
                break
        return x, turns""",
    "a loop whose only effect is in a branch": """
        turns = x[2] + 2
        while True:
            turns = turns - 1
            if turns < 0:
                break
            if self.p[0] > 0:
                self.p.add_(1)""",
    "a range of a tensor": """
        total = 0
        for k in range(1, x.abs().sum().astype(ms.int32), 2):
            if k == 3:
                continue
            total += x * k
        else:
            total = total - 1
        return total""",
    "a variable from inside a loop": """
        k = Tensor(0, ms.int32)
        while k < 3:
            last, k = {"y": x * k}, k + 1
        return last""",
    "a container in a loop": """
        state, rows = types.SimpleNamespace(total=x * 0), ops.zeros((4, 3))
        for k in range(x.abs().max().astype(ms.int32)):
            state.total += x
            rows[k] = state.total
        return state.total, ops.exp(rows)""",
    "both sides append": """
        items = [x]
        if x.sum() > 0:
            items.append(x * 2)
        else:
            items.append(x * 0)
        return items""",
    "an entry that only one side makes, and nothing reads": """
        batch = {"x": x}
        if x.sum() > 0:
            batch["y"] = x * 2
            ops.assign(self.p, batch["y"])
        return batch["x"] * 3""",
    "views": """
        y = ops.stack([x, x * 2])
        row, turned = y[1], y.T
        row[0] = 7.0
        y.reshape(-1)[2] = -1.0
        return y, row, turned""",
    "a view that a loop outdates": """
        first, total = self.p[:1], x * 0
        while self.p[0] < x[2] + 2:
            total = total + first
            self.p[0] += 1
        return total""",
    "in place": "y = x * 1; y.mul_(2).add_(1).clamp_(0, 4); self.p.sub_(y); return y, self.p",
    "try and with": """
        with contextlib.suppress(KeyError):
            x = x + 1
            x = {}["missing"]
        try:
            return x * 2 if x[0] > 1 else x
        finally:
            ops.assign(self.p, x)""",
    "a mode that is put back": """
        if x[0] > 0:
            self.norm.set_train(True)
            x = self.norm(ops.stack([x, -x]))[0]
            self.norm.set_train(False)
        return x""",
    "a cached property in a branch": "return x * self.support if x[0] > 0 else x",
    "NumPy on constants": "return x * Tensor(np.cumsum(self.constant.asnumpy())) * math.sqrt(int(ops.arange(5)[4]))",
    "MindSpore's own branches": "return ops.clip_by_norm(x, 2.0), ops.clip_by_global_norm((x,), 2.0)",
    "vmap and jit": "return ms.vmap(lambda y: y * y)(ops.stack([x, -x])), ms.jit(self.norm.construct)(x[None])",
    "no gradient passes a number or a copy under no_grad": """
        def loss(y):
            with ms._no_grad():
                target = y.copy()
            return (y * target).sum() * y[0].item() / float(y[2])
        return ms.grad(loss)(x)""",
    "numbers that a tensor decides": """
        k = 1000 if x[0] > 0 else 2
        flag = bool(x[1] > 0)
        small = x.abs().astype(ms.uint8) + (1 if flag else 2)
        return k * k * k * k, 2.0 == 2 * k**-1 * k, ~k, isinstance(k, int), flag is True, small.dtype""",
    "a list of tensors and numbers": "return Tensor([x[0] > 0, x[1], 2]), x.clamp(0, float(x.max()))",
    "a long range that a tensor ends": """
        for k in range(5000):
            x = x * 1.1 + 1
            if x.abs().max() > 200:
                break
        return x, k""",
    "a layer and a tensor that a turn makes": """
        while x[0] < 9:
            step = Tensor([0.0, 0.0, 1.0])
            step[0] = 2.0
            x = nn.LeakyReLU(0.5)(x) + step
        return x""",
    "a copy is its own tensor": "y = x * 2; return collections.deque([y, y.copy()])",
    "side effects outside loops": """
        self.calls += 1
        self.log.append(x * 2)
        return x * self.calls + self.rng.random() + next(self.numbers), self.log[0] * 1""",
}
REFUSED = {
    "self.log.append(x)": "changes a list, which outlives the call",
    "self.calls += 1": "changes calls, which outlives",
    "self.last = x": "changes last, which outlives",
    "x = x + self.rng.random()": "changes a Generator",
    "x = x + random.random()": "changes a Random",
    "x = x + np.random.rand()": "changes a RandomState",
    "x = x + next(self.numbers)": "changes a count",
    "self.constant[0] = 1.0": "Make it a Parameter",
    "x = x * math.exp(x[0])": "a Python number needs the data",
    "x = Tensor(x.asnumpy())": "NumPy or Python needs the data",
    "x = x[x > 0]": "Multiply by the mask",
    "x = x if x > 0 else -x": r"one entry, and this is bool\[3\]",
    "x = x + ops.ones(4)": r"broadcast.*float32\[3\], float32\[4\]",
    "x = ops.cat((x, x.astype(ms.int32)))": r"float32\[3\], int32\[3\]",
    "x = x + time.time()": "`time` would run once",
    "self.p.requires_grad = False": "changes requires_grad",
    "x = x * {0: 1, 1: 2}.get(int(x[0]), 3)": "a Python number needs the data",
    "x = x.add(x, alpha=self.rate)": "takes a Python number where it got the Parameter",
    "x = ops.stack([y for y in x if y > 0])": "this decision needs the data",
    "x.register_hook(abs)": "Use a Cell with a `bprop`",
    "x = x.nonsense()": None,
}
UNJOINED = {
    "y = x\nif x[0] > 0:\n    y = x[:2]\nreturn y": r"`y` is float32\[2\] after one side.*float32\[3\] after",
    "y = None\nif x[0] > 0:\n    y = x\nreturn y is None": "`y` is float32.* and None after",
    "if x[0] > 0:\n    y = x\nreturn y": "`y` is float32.* and unset after",
    "log = {}\nif x[0] > 0:\n    log['y'] = x\nreturn log": r"`log\['y'\]` is",
    "log = {}\nif x[0] > 0:\n    log['y'] = x\nreturn x * ('y' in log)": r"`log\['y'\]` is",
    "log = {}\nif x[0] > 0:\n    log['y'] = x\nreturn x * (log.get('y') is None)": r"`log\['y'\]` is",
    "box = Box(None)\nif x[0] > 0:\n    box.item = x\nreturn x * (box.item is None)": "`box.item` is",
    "if x[0] > 0:\n    return x": "the value that is returned is",
    "ys = []\nwhile x[0] < 9:\n    x = x + 1\n    ys.append(x)\nreturn x": r"`ys\[0\]` is unset before a turn",
    "while x[0] < 9:\n    x = y = x + 1\nreturn y": "`y` gets its first value in the loop",
    "ks = iter([1, 2, 3])\nwhile x[0] < 9:\n    x = x + next(ks)\nreturn x": "a part of `ks`",
    "a, b = {'y': x}, {'y': -x}\nc = a if x[0] > 0 else b\nc['y'] = x * 0\nreturn a": "one container two names",
    "try:\n    if x[0] > 0:\n        x = {}['y']\nexcept KeyError:\n    pass\nreturn x": "an exception leaves",
    "y = 1.0 if x[0] > 0 else x\nreturn y.sum()": r"this expression is 1.0 .* and float32\[3\]",
    "a = np.zeros(3)\nif x[0] > 0:\n    a += 1\nreturn x": "a part of `a` changes",
    "log = {}\nif x[0] > 0:\n    log['y'] = x\nreturn x if log else -x": r"`log\['y'\]` is",
    "d = {'a': x, 'b': -x} if x[0] > 0 else {'b': x, 'a': -x}\nreturn list(d.values())": "the order of a dict",
    "return any(self.p.add_(1)[k] > 2 for k in range(3))": "taking its next item changes something",
    "self.p.add_(x)\nreturn self.column * 2": "a view of the Parameter p",
    "y = x * 2\nreturn lambda: y": "a function that holds a tensor",
    "def f(y):\n    return f(y - 1) if y[0] > 0 else y\nreturn f(x)": "over 64 deep",
    "try:\n    assert x[0] > 0\nfinally:\n    self.p.add_(1)\nreturn x": "this `finally` would not run",
    "try:\n    assert x[0] > 0\nexcept Exception:\n    pass\nreturn x": "no `try` in compiled code",
}


@pytest.fixture
def make(module_from):
    def cell(body, engine="native"):
        made = module_from(CELL + textwrap.indent(textwrap.dedent(body).strip(), " " * 8)).Case()
        made.engine = engine
        return made

    return cell


def plain(value):
    if isinstance(value, Tensor):
        return (
            pytest.approx(value.asnumpy().tolist(), rel=1e-4) if value.ndim < 2 else list(map(plain, value))
        )
    held = parts(value)
    return value if held is None else (type(value).__name__, {key: plain(x) for key, x in held.items()})


def exact(value):
    if isinstance(value, Tensor):
        return value.asnumpy().tolist()
    held = parts(value)
    return value if held is None else (type(value).__name__, {key: exact(x) for key, x in held.items()})


@pytest.mark.parametrize("engine", ["native", pytest.param("graph", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", RIGHT)
def test_it_means_what_it_means_uncompiled(case, engine, make):
    compiled, uncompiled = make(RIGHT[case], engine), make(RIGHT[case], "eager")
    for x in INPUTS:
        assert exact((compiled.run(x), compiled.p)) == plain((uncompiled.run(x), uncompiled.p))
    assert len(compiled_methods(compiled)) == (3 if "side effects" in case else 1)


@pytest.mark.parametrize("line", REFUSED)
def test_what_a_loop_cannot_do_is_refused_with_its_line(line, make):
    cell = make(f"while x[0] < 9:\n    x = x + 1\n    {line}\nreturn x")
    number = type(cell).run.__wrapped__.__code__.co_firstlineno + 4
    with pytest.raises(MsrlError if REFUSED[line] else AttributeError, match=REFUSED[line]) as caught:
        cell.run(INPUTS[0])
    if REFUSED[line]:
        assert f".py:{number}, " in str(caught.value).splitlines()[0] and line in str(caught.value)
        assert len(str(caught.value).splitlines()) == 2
    assert (cell.log, cell.calls, hasattr(cell, "last"), cell.constant[0]) == ([], 0, False, 1)


@pytest.mark.parametrize("body", UNJOINED)
def test_what_cannot_be_joined_is_refused(body, make):
    with pytest.raises(MsrlError, match=rf"case\d+\.py:\d+.*{UNJOINED[body]}"):
        make(body).run(INPUTS[0])


def test_a_raise_that_a_tensor_decides_waits_for_the_run(make):
    cell = make("assert x[0] != 0, 'zero'\nif x[0] < 0:\n    raise LookupError('below')\nreturn x * 2")
    for x, kind, text in ((INPUTS[1], LookupError, "below"), (INPUTS[2], AssertionError, "zero")):
        with pytest.raises(kind, match=text):
            cell.run(x)
    assert cell.run(INPUTS[0]).asnumpy().tolist() == [2, 4, 6]


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_a_helpers_raise_stops_the_program_where_it_stands(engine, make):
    body = """
        def fail():
            raise LookupError("below") from None
        self.p.add_(1)
        if x[0] < 0:
            fail()
        self.p.add_(10)"""
    cell = make(body, engine)
    with pytest.raises(LookupError, match="below"):
        cell.run(INPUTS[1])
    assert cell.p[0] == 2
    cell.run(INPUTS[0])
    assert cell.p[0] == 13


def test_logging_and_warnings_happen_when_their_branch_is_taken(make, caplog, recwarn):
    cell = make("import warnings\nif x[0] < 0:\n    logging.error('low: %s', x[0])\n    warnings.warn('low')")
    for count, x in enumerate(INPUTS[:2]):
        cell.run(x)
        assert caplog.messages == ["low: -4.0"] * count and len(recwarn) == count


def test_branches_in_a_row_do_not_multiply_the_code_after_them(make):
    sides = ["self.p.add_(x)", "while self.p[0] < 9: self.p.add_(1)", "x = x * 2", "print(x)"]
    cell = make(
        "".join(f"if x[0] > {k}:\n    {side}\n" for k, side in enumerate(sides * 2)) + "return x + 12345"
    )
    cell.run(INPUTS[2])
    assert compiled_methods(cell)[0].source_path.read_text().count("12345") == 1


def test_print_shows_each_call(make, capfd):
    cell = make("print('x is', x[0], {'a': 1})\nreturn x")
    for x in INPUTS[:2]:
        cell.run(x)
    assert capfd.readouterr().out == "x is 1.0 {'a': 1}\nx is -4.0 {'a': 1}\n"


def test_a_call_changes_its_arguments_as_python_does(make):
    cell = make("x['y'][0] = 5.0\nx['z'] = x['y'] * 2\ndel x['gone']")
    for first in (1, 2):
        batch = {"y": (y := Tensor([first, first], ms.float32)), "gone": 1}
        assert cell.run(batch) is None
        assert batch["y"] is y and exact(batch)[1] == {"y": [5, first], "z": [10, 2 * first]}


def test_an_argument_may_have_attributes_and_two_names(make):
    class Fields(dict):
        def __init__(self, **fields):
            super().__init__(fields)
            self.__dict__ = self

    cell = make("first, second = x\nfirst.z = first.y * 2\nreturn second['z']")
    for x in INPUTS:
        batch = Fields(y=Tensor(x))
        assert exact(cell.run((batch, batch))) == exact(batch.z) == list(2 * x)


SETTINGS = """
import argparse, collections, copy, operator, threading, types
GAIN, TABLE = 2, {"k": [2]}

class Part:
    __slots__ = ("k",)

def scaling(k):
    def scale(x):
        return x * k
    def change():
        nonlocal k
        k = 3
    return scale, change

class Base(nn.Cell):
    shared = 2

    @property
    def twice(self):
        return self.k * 2

class Case(Base):
    def __init__(self):
        super().__init__()
        self.k, self.unread, self.part, self.parts = 2, 0, Part(), [types.SimpleNamespace(k=2)]
        self.part.k, self.array, self.tensor = 2, np.float32([2]), Tensor([2.0])
        self.scale, self.change = scaling(2)
        self.layer, self.dense = nn.LeakyReLU(0.5), nn.Dense(1, 1, "ones", "zeros")
        self.options, self.event = argparse.Namespace(k=2), threading.Event()
        self.order, self.row = collections.OrderedDict(a=2, b=3), self.dense.weight[0]
        self.register_buffer("gain", Tensor([2.0]))

    def helper(self, x):
        return x

    @jit
    def run(self, x):
        return {}
"""
CHANGES = {
    "x * self.k": "cell.k = 3",
    "x * self.twice": "cell.k = 3",
    "x * getattr(self, 'K'.lower())": "cell.k = 3",
    "x * vars(self)['k']": "cell.k = 3",
    "x * getattr(self, 'absent', 2)": "cell.absent = 3",
    "x * self.shared": "module.Base.shared = 3",
    "x * Case.shared": "module.Case.shared = 3",
    "x * (self.shared + 0)": "cell.shared = 3",
    "x * GAIN": "module.GAIN = 3",
    "x * TABLE['k'][0]": "module.TABLE['k'][0] = 3",
    "x * len(TABLE)": "module.TABLE['more'] = 0",
    "x * self.part.k": "cell.part.k = 3",
    "x * sum(each.k for each in self.parts)": "cell.parts[0].k = 3",
    "x * len(self.parts)": "cell.parts.append(None)",
    "x * Tensor(self.array)": "cell.array[0] = 3",
    "x * self.tensor": "cell.tensor[0] = 3.0",
    "self.scale(x)": "cell.change()",
    "self.helper(x)": "module.Case.helper = lambda self, x: -x",
    "self.layer(-x)": "cell.layer.alpha = 0.25",
    "self.layer(x)": "cell.layer.register_forward_hook(lambda *given: given[-1] * 2)",
    "x * self.options.k": "cell.options.k = 3",
    "x * copy.copy(self.options).k": "cell.options.k = 3",
    "x * operator.attrgetter('part.k')(self)": "cell.part.k = 3",
    "x * self.__dict__[chr(107)]": "cell.k = 3",
    "x * super().shared": "module.Base.shared = 3",
    "x * self.event.is_set()": "cell.event.set()",
    "x * next(iter(self.order.values()))": "cell.order.move_to_end('a')",
    "x * self.gain": "cell.register_buffer('gain', cell.gain * 2)",
    "x * self.row": "module.ops.assign(cell.dense.weight, cell.dense.weight * 2)",
    "x * len(self.trainable_params())": "cell.dense.bias.requires_grad = False",
    "x * sum(p.sum() for p in self.get_parameters())": "cell.dense.bias = module.Parameter([4.0])",
    "self.helper(+x)": "module.Case.helper.__code__ = (lambda self, x: -x).__code__",
    "(self\n            .part\n            .k) * x": "cell.part.k = 3",
}


@pytest.mark.parametrize("expression", CHANGES)
def test_a_change_between_calls_is_noticed(expression, module_from):
    module = module_from(SETTINGS.replace("return {}", f"return {expression}"))
    cell, x = module.Case(), Tensor([1.0])
    before = cell.run(x).item()
    exec(CHANGES[expression], {"cell": cell, "module": module})
    assert before != cell.run(x).item() == module.Case.run.__wrapped__(cell, x).item()


def test_only_a_change_that_the_code_can_see_records_again(module_from, monkeypatch):
    cell = module_from(SETTINGS.replace("return {}", "return x * self.k * 1000.5")).Case()
    cell.k = 1000.0
    cell.run(INPUTS[0])
    monkeypatch.delattr(msrl.engine.jit, "record")
    cell.unread, cell.k, cell.part.k = 1, float("1000"), 3
    assert cell.run(INPUTS[0]).asnumpy()[0] == 1000500


def test_recording_at_each_call_is_pointed_out(make):
    cell = make("self.calls += 1\nreturn x * (self.calls > 0)")
    with pytest.warns(UserWarning, match="recorded anew at each call.*calls keeps changing"):
        for _ in range(12):
            cell.run(INPUTS[0])
    assert cell.calls == 12 and len(compiled_methods(cell)) == 1


def test_it_leaves_no_trace(make):
    cell = make(RIGHT["inheritance"])
    module, owners = sys.modules[type(cell).__module__], (Tensor, Parameter, nn.Cell, sys.modules["builtins"])

    def state():
        return (
            # MindSpore's count of Cells falls whenever those of earlier tests are collected.
            [dict(vars(x)) | {"total_instance_count": 0} for x in (module, *owners)],
            type(cell).bent.__code__,
            cell.p.name,
            sys.gettrace(),
        )

    before = state()
    cell.run(INPUTS[0])
    assert state() == before


BRANCHING = "import msrl, numpy\n@msrl.jit\ndef f(x):\n    return x * 2 if {} else x\n"


def test_source_is_needed_only_where_a_tensor_decides():
    exec(BRANCHING.format("len(x) == 3"), names := {})
    assert names["f"](INPUTS[0]).asnumpy().tolist() == [2, 4, 6]
    exec(BRANCHING.format("x[0] > 0"), names)
    with pytest.raises(MsrlError, match=r"<string>:4.*source, which is missing"):
        names["f"](INPUTS[0])


def test_code_from_a_notebook_or_the_command_line(monkeypatch):
    source = BRANCHING.format("x[0] > numpy.sqrt(0)")
    entry = len(source), None, source.splitlines(True), "<cell-1>"
    monkeypatch.setitem(sys.modules["linecache"].cache, "<cell-1>", entry)
    exec(compile(source, "<cell-1>", "exec"), names := {})
    assert [names["f"](x).asnumpy()[0] for x in INPUTS[:2]] == [2, -4]
    command = [sys.executable, "-c", f"{source}print(f(numpy.float32([3])))"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True) == "[6.]\n"


def test_a_file_that_was_edited_is_not_taken_for_the_loaded_code(module_from):
    module = module_from(BRANCHING.format("x[0] > 0"))
    file = Path(module.__file__)
    file.write_text(file.read_text().replace("x * 2", "x + 2"))
    with pytest.raises(MsrlError, match="has changed since it was loaded"):
        module.f(INPUTS[0])


@pytest.mark.parametrize("engine", ["native", "graph", "eager"])
def test_operators_at_their_edges_are_numpys(engine, monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", engine)
    frozen, table = Parameter(Tensor(1.0), requires_grad=False), Parameter(np.float32([1, 2, 3, 4]))

    @msrl.jit
    def run(x):
        table[2::-1] = x[:3]
        whole, mean = x.astype(ms.uint8), ops.stack([x, x]).mean(0)
        slope = ms.grad(lambda y: (y * frozen).sum(), None, (frozen,))(x)[0]
        return x // 0.1, x // -0.3, whole < 256, whole.astype(ms.int32) < 2**31, x * x - mean * mean, slope

    x = np.float32([1, 0.5, 0.3, 7.7])
    expected = x // np.float32(0.1), x // np.float32(-0.3), [True] * 4, [True] * 4, [0] * 4, 0
    for found, right in zip(run(x), expected, strict=True):
        np.testing.assert_array_equal(found.asnumpy(), right)
    np.testing.assert_array_equal(table.asnumpy(), [*x[2::-1], 4])


CLOCK = """
import gymnasium
from msrl.blocks.envs.compiled import CompiledEnv

class Clock(CompiledEnv):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (2,)), gymnasium.spaces.Discrete(2)
    state_size, max_episode_steps = 1, 3

    def initial_state(self, uniform):
        return uniform

    def observation(self, state):
        return ops.cat((state, {}), 1)

    def transition(self, state, action):
        return state, state[:, {}], state[:, 0] > 2
"""


@pytest.mark.parametrize(
    ("slip", "method"), [(("state.astype(ms.int32)", 0), "observation"), (("state", 1), "transition")]
)
def test_a_slip_in_a_compiled_environment_is_found_with_its_line(slip, method, module_from, tmp_path):
    module = module_from(CLOCK.format(*slip))
    line = getattr(module.Clock, method).__code__.co_firstlineno + 1
    with pytest.raises(MsrlError, match=rf"\.py:{line}, (.|\n)*{method}"):
        msrl.PPOAgent(env=module.Clock, exp_name=tmp_path / "run").train(8, progress=False)
    command = [sys.executable, "-m", "msrl", "doctor", "--env", f"{module.__file__}:Clock"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 1 and f".py:{line}" in done.stdout
