import contextlib
import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest
from mindspore import Tensor

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.workers.pool import WorkerPool
from msrl.blocks.envs.make import make_envs
from msrl.errors import UsageError


def moody():
    """A class that exists in no importable module. Its action says how it fails."""

    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    class Moody(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (1,))
        action_space = gymnasium.spaces.Discrete(4)

        def reset(self, *, seed=None, options=None):
            return [float("mindspore" in sys.modules)], {}

        def step(self, action):
            if action == 1:
                raise KeyError("no such gear")
            if action == 2:
                raise Picky("salt", "pepper")
            if action == 3:
                os._exit(7)
            return [0.5], 1.0, False, False, {}

    return Moody


def processes(pool):
    return [psutil.Process(worker.process.pid) for worker in pool.workers]


def test_workers_give_the_same_results():
    local, remote = (make_envs("CartPole-v1", 3, 5, backend="gymnasium", workers=count) for count in (0, 2))
    children, ends = processes(remote.restarter.runner), 0
    assert len(children) == 2
    assert (remote.observation_spec, remote.max_episode_steps) == (local.observation_spec, 500)
    for _ in range(25):
        action = Tensor(np.array([0, 1, 1], np.int32))
        expected, found = local.step(action), remote.step(action)
        for key, value in expected.items():
            np.testing.assert_array_equal(found[key].asnumpy(), value.asnumpy(), strict=True)
        ends += found["terminated"].asnumpy().sum()
    assert ends >= 3
    remote.close()
    assert not any(child.is_running() for child in children)


def test_signals_exceptions_and_death():
    pool = WorkerPool(moody(), 2, 2, 1)
    children = processes(pool)
    assert pool.restart([0, 1]).tolist() == [[0], [0]], "a worker imported MindSpore"
    children[0].send_signal(signal.SIGINT)
    children[1].send_signal(signal.SIGTERM)
    with pytest.raises(KeyError, match="no such gear") as caught:
        pool.step(np.array([1, 0]))
    assert 'raise KeyError("no such gear")' in str(caught.value.__cause__)
    assert pool.restart([0, 1]).tolist() == [[0], [0]]
    with pytest.raises(EnvError, match="Picky: salt and pepper"):
        pool.step(np.array([0, 2]))
    for _ in range(2):
        with pytest.raises(EnvError, match="ended with exit code 7"):
            pool.step(np.array([0, 3]))
    pool.close()
    assert not any(child.is_running() for child in children)


def test_a_killed_worker_whose_child_holds_the_pipe():
    def factory():
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        return moody_class()

    moody_class = moody()
    pool = WorkerPool(factory, 1, 1, 1)
    (worker,) = processes(pool)
    (simulator,) = worker.children()
    worker.kill()
    with pytest.raises(EnvError, match="ended by signal 9"):
        pool.step(np.array([0]))
    pool.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(500):
            if simulator.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.02)
        pytest.fail("the worker's child is still running")


def test_a_failed_start_leaves_no_child():
    before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError):
        make_envs(lambda: 1 / 0, 1, 0, workers=1)
    env = moody()()
    env.numbers = (number for number in range(3))
    with pytest.raises(UsageError, match="cannot be sent to a worker"):
        make_envs(env, 1, 0, workers=1)
    assert psutil.Process().children() == before


SCRIPT = """
import os, time, gymnasium, numpy
from msrl.blocks.envs import sources
from msrl.blocks.envs.host.workers import pool

class Stuck(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1)

    def step(self, action):
        print(os.getpid(), flush=True)
        time.sleep(60)

gymnasium.register("Stuck-v0", "__main__:Stuck")
pool.WorkerPool(sources.factory_of(sources.resolve("stuck"), {}), 1, 1, 1).step(numpy.zeros((1, 1)))
"""


def test_a_stuck_worker_of_an_unguarded_script_dies_with_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], stdout=subprocess.PIPE) as script:
        worker = int(script.stdout.readline())
        script.kill()
        started = time.monotonic()
        assert script.stdout.read() == b""  # The pipe ends when the worker, its last writer, does.
    assert worker != script.pid
    assert time.monotonic() - started < 50, "the worker slept to its end"
