"""examples/custom_algorithm.py: an algorithm from outside the package runs native and learns."""

import importlib
from pathlib import Path

import numpy as np

from msrl.blocks.state import named_state, write
from msrl.engine.jit import compiled_methods

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_it_counts_right_runs_native_and_learns(monkeypatch):
    monkeypatch.delenv("MSRL_ENGINE", raising=False)
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("custom_algorithm")
    trainer, scores = example.make_trainer(), []
    for _ in range(3):  # CartPole pays 1 a step, and `total +=` must start from 0 on every call
        before = int(trainer.commander.steps)
        _, total, steps = trainer.train_one_episode()
        assert float(total) == float(steps) == int(trainer.commander.steps) - before
    for seed in range(3):
        for key, parameter in named_state(example.make_trainer(seed=seed)).items():
            write(named_state(trainer)[key], parameter.asnumpy())
        trainer.train(100)
        scores.append(float(trainer.evaluate()))
    assert np.median(scores) > 150, scores  # a random policy lasts 22 steps
    assert [method.engine for method in compiled_methods(trainer)] == ["native", "native"]
