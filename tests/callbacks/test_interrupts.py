"""Real signals, so each case runs in one child process."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, json, os, signal, sys, threading, time
import msrl
import mindspore as ms
from mindspore import nn, ops
from msrl.blocks.state import variable
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord
from msrl.callbacks import Callback
from msrl.callbacks.run import MetricsCallback, SaveCallback

handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
plan = {}

def send(place):
    if plan.get("place") == place:
        plan["count"] += 1
        if plan["count"] == 2:
            os.kill(os.getpid(), plan["signal"])
            time.sleep(0.05)

def host(x):
    send("graph")
    return x

@ops.constexpr
def one():
    plan["count"] = 1 if plan.get("place") == "compile" else 0
    send("compile")
    return 1.0

class Graph(msrl.Trainer):
    def __init__(self):
        super().__init__(None)
        self.count = variable([0.0])
        self.host = ops.PyFunc(host, [ms.float32], [(1,)], [ms.float32], [(1,)])

    @ms.jit
    def train_one_episode(self):
        count = self.host(self.count + one())[0]
        ops.assign(self.count, count)
        return count, count, 1

    def trainable_variables(self):
        return {"count": self.count}

class Watch(Callback):
    closed = False
    def episode_end(self, params):
        send("callback")
    def __exit__(self, *_):
        self.closed = True
        time.sleep(0.2)  # a call of ms.jit gives its results before it ends, and then sets the handler again

def attempt(name, callbacks=()):
    watch, outcome = Watch(), "returned"
    before = [(signal.getsignal(n), handler(n)) for n in (2, 15)]
    try:
        trainer.train(5, [watch, *callbacks])
    except (KeyboardInterrupt, SystemExit) as error:
        outcome = repr(error)
    same = before == [(signal.getsignal(n), handler(n)) for n in (2, 15)]
    results[name] = [outcome, watch.closed, same]

results, trainer = {}, Graph()
signal.signal(signal.SIGINT, signal.default_int_handler)
plan.update(place="compile", signal=signal.SIGINT)
attempt("compile")
plan.clear()
attempt("quiet")
thread = threading.Thread(target=attempt, args=["thread"])
thread.start()
thread.join()
for place in ("graph", "callback"):
    for number in (signal.SIGINT, signal.SIGTERM):
        name = f"{place} {number.name}"
        plan.update(place=place, signal=number, count=0)
        attempt(name)
        plan.update(count=0)
        trainer.episodes_done = 0
        folder = f"{sys.argv[1]}/{name}"
        with RunFolder.create(folder, algorithm="A", environment="E", seed=0, settings={}) as run:
            record = RunRecord(run, trainer)
            attempt(f"run {name}", [SaveCallback(record), MetricsCallback(record)])
            results[f"run {name}"].append(run.checkpoints.newest().episode)
heard = []
signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
plan.update(count=0)
attempt("own handler")
results["own handler"].append(heard)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, folder / "script.py", folder]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", ["quiet", "thread"])
def test_handlers_are_left_as_they_were(results, case):
    assert results[case] == ["returned", True, True]


@pytest.mark.parametrize(
    ("case", "raised"),
    [
        ("graph SIGINT", "KeyboardInterrupt()"),
        ("graph SIGTERM", "KeyboardInterrupt()"),  # MindSpore makes the two alike during a call
        ("callback SIGINT", "KeyboardInterrupt()"),
        ("callback SIGTERM", "SystemExit(143)"),
    ],
)
def test_signal_closes_callbacks_and_a_run_saves_its_episode(results, case, raised):
    assert results[case] == [raised, True, True]
    assert results[f"run {case}"] == [raised, True, True, 2]


def test_ctrl_c_while_compiling(results):
    assert results["compile"] == ["KeyboardInterrupt()", True, True]


def test_the_programs_own_handler_is_called(results):
    assert results["own handler"] == ["returned", True, True, [15]]
