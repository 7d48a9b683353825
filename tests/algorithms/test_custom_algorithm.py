"""The examples: an algorithm from outside the package runs native and learns."""

import importlib
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import scipy.special

from msrl.blocks.state import named_state, write
from msrl.engine.jit import compiled_methods, jit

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


def test_tqcs_loss_and_gradient_are_the_papers(monkeypatch):
    monkeypatch.setenv("MSRL_ENGINE", "native")
    monkeypatch.syspath_prepend(EXAMPLES)
    rng = np.random.default_rng(0)
    quantiles, targets = (2 * rng.standard_normal(n, "float32") for n in [(64, 2, 25), (64, 46)])
    loss, gradient = loss_and_gradient(importlib.import_module("tqc").quantile_huber_loss, quantiles, targets)
    errors = targets[:, None, None] - quantiles[..., None]
    weights = abs(np.linspace(0.02, 0.98, 25)[:, None] - (errors < 0)) / errors.size
    assert float(loss) == pytest.approx((weights * scipy.special.huber(1, errors)).sum(), rel=1e-4)
    np.testing.assert_allclose(gradient.asnumpy(), -(weights * errors.clip(-1, 1)).sum(3), atol=1e-8)


@jit
def loss_and_gradient(loss, *arguments):
    return ms.value_and_grad(loss)(*arguments)


@pytest.mark.slow
def test_redq_learns_on_sacs_parts(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    score = importlib.import_module("redq").score
    scores = [score(seed, n_critics=3, eval_episodes=30) for seed in range(3)]
    assert np.median(scores) > -250, scores  # a random policy scores about -1200
