"""What each of two msrun workers does for test_workers.py. It writes what it saw into the current folder."""

import os
import pickle
import shutil
import signal
import time
import warnings
from pathlib import Path

import mindspore
import numpy as np
import psutil
from mindspore import Tensor, nn

import msrl
from msrl.algorithms import DQNTrainer, PPOTrainer
from msrl.blocks import cluster
from msrl.blocks.normalizers import RunningMoments
from msrl.blocks.state import named_state, write
from msrl.callbacks import Callback, CheckpointCallback

DQN = {"learning_starts": 100, "train_freq": 16, "batch_size": 8, "buffer_size": 999, "net_arch": [8]}
PPO = {
    "n_envs": 2,
    "n_steps": 16,
    "batch_size": 16,
    "n_epochs": 2,
    "net_arch": [8],
    "env_backend": "gymnasium",
}
PPO |= {"normalize_observations": True, "normalize_rewards": True}


def state(cell):
    return {key: parameter.asnumpy().copy() for key, parameter in named_state(cell).items()}


class Gradient(nn.Cell):
    """DQN's gradient on a batch, as its optimiser gets it."""

    def __init__(self, engine):
        super().__init__(auto_prefix=False)
        self.learner = DQNTrainer.build("CartPole-v1", DQN).msrl.learner
        self.moments = RunningMoments((4,))
        self.engine = engine

    @msrl.jit
    def of(self, batch):
        self.moments.add(batch["obs"])
        learner, targets = self.learner, self.learner.targets(batch)
        slopes = mindspore.grad(lambda: learner.loss(batch, targets)["loss"], None, learner.optimizer.weights)
        return learner.optimizer.average(slopes())


def gradient(engine, rows):
    rng = np.random.default_rng(0)
    batch = {name: rng.normal(size=(16, 4)).astype(np.float32) for name in ("obs", "next_obs")}
    batch |= {name: rng.uniform(size=16).astype(np.float32) for name in ("reward", "discount", "weight")}
    batch["action"] = rng.integers(2, size=16, dtype=np.int32)
    cell = Gradient(engine)
    gradients = cell.of({name: Tensor(values[rows]) for name, values in batch.items()})
    return [each.asnumpy().copy() for each in (*gradients, cell.moments.mean, cell.moments.variance)]


class At(Callback):
    """Calls `action(params)` on one worker, after its `count`th episode."""

    def __init__(self, worker, count, action):
        self.worker, self.count, self.action = worker, count, action

    def episode_end(self, params):
        self.count -= 1
        if cluster.rank() == self.worker and not self.count:
            self.action(params)


def reopened(agent):
    """`agent` as a new process would make it with resume=True, but without compiling again."""
    fresh = msrl.load(agent.path)
    for parameter, value in zip(
        named_state(agent.trainer).values(), state(fresh.trainer).values(), strict=True
    ):
        write(parameter, value)
    fresh.trainer = fresh._manager.trainer = agent.trainer
    return fresh


def main():
    cluster.join()
    rank, seen = cluster.rank(), {}
    quiet = {"eval_every": 0, "progress": False}
    seen["shared"] = [cluster.share(value if rank == 0 else None) for value in ("ü" * 900, {"a": [1]}, None)]
    seen["gradient"] = {e: gradient(e, slice(8 * rank, 8 * rank + 8)) for e in ("native", "graph")}

    # A Trainer by itself, on the graph engine, with a model whose weights no seed controls.
    model = nn.Dense(4, 2)
    write(model.weight, np.full((2, 4), rank))
    trainer = PPOTrainer.build("CartPole-v1", PPO, model=model, engine="graph")
    stop = At(1, 3, lambda params: params.request_stop())
    trainer.train(50, [CheckpointCallback(1, f"networks-{rank}"), stop])
    seen["ppo"] = trainer.episodes_done, state(trainer)

    agent = msrl.DQNAgent("CartPole-v1", cfg=DQN)
    seen["result"], seen["straight"] = agent.train(640, save_every=384, **quiet), state(agent.trainer)
    # As if worker 0 had died before its last save, and after worker 1's.
    if rank == 0:
        shutil.rmtree(max((agent.path / "checkpoints").iterdir()))
    agent = reopened(agent)
    seen["resumed at"] = agent.steps
    agent.train(640, **quiet)
    seen["resumed"] = state(agent.trainer)

    try:
        agent.train(9999, At(1, 2, lambda _: signal.raise_signal(signal.SIGTERM)), **quiet)
    except SystemExit as exit:
        seen["interrupted"] = exit.code, agent.steps

    if rank == 1:
        shutil.rmtree(agent.path / "workers")
    agent = reopened(agent)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent.train(agent.steps + 256, **quiet)
    seen["without state"] = [str(warning.message) for warning in caught], state(agent.trainer)

    try:
        DQNTrainer.build("CartPole-v1", {**DQN, "train_freq": 1 + rank}).align_workers()
    except msrl.MsrlError as error:
        seen["unlike"] = str(error)

    connections = psutil.Process().net_connections()
    seen["addresses"] = {address.ip for c in connections for address in (c.laddr, c.raddr) if address}
    Path(f"seen-{rank}.pickle").write_bytes(pickle.dumps(seen))

    def die(_):
        time.sleep(0.5)  # worker 0 is then waiting in a collective
        os.kill(os.getpid(), signal.SIGKILL)

    agent.train(9999, At(1, 3, die), save_every=128, **quiet)


if __name__ == "__main__":
    main()
