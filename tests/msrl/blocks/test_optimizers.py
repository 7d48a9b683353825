import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn

from msrl import jit
from msrl.blocks.optimizers import Adam, Target, clip_by_norm


class Descent(nn.Cell):
    def __init__(self, engine, **options):
        super().__init__()
        self.engine = engine
        self.matrix, self.vector = Parameter(np.ones((2, 2), np.float32)), Parameter(np.ones(3, np.float32))
        self.adam = Adam([self.matrix, self.vector], **options)

    @jit
    def step(self, gradient, rate):
        self.adam((gradient[:4].reshape(2, 2), gradient[4:]), rate)
        return rate


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_adam_follows_the_papers_formula_on_clipped_gradients(engine):
    descent, rng = Descent(engine, max_grad_norm=2.0, epsilon=1e-2), np.random.default_rng(0)
    weights, first, second = np.ones(7), 0, 0
    for t in range(1, 41):
        gradient, rate = rng.normal(size=7) * [1, 1, 1, 1, 0.01, 1e-4, 0], 0.1 / t
        descent.step(gradient.astype(np.float32), np.array(rate, np.float32))
        gradient *= min(1, 2 / np.linalg.norm(gradient))
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        weights -= rate * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-2)
        found = np.append(descent.matrix.asnumpy(), descent.vector.asnumpy())
        np.testing.assert_allclose(found, weights, atol=1e-5)


@pytest.mark.parametrize(("scale", "expected"), [(1, [1.5, 2]), (0.1, [0.3, 0.4]), (0, [0, 0])])
def test_clipping_scales_all_gradients_together(scale, expected):
    clipped = clip_by_norm((Tensor(np.float32([3 * scale])), Tensor(np.float32([[4 * scale]]))), 2.5)
    assert [float(gradient.sum()) for gradient in clipped] == pytest.approx(expected)


@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_a_target_is_a_frozen_copy_that_follows(tau):
    source = nn.Dense(3, 2)  # MindSpore draws these weights only when they are first used
    target = Target(source, tau)
    start = source.weight.asnumpy().copy()
    np.testing.assert_array_equal(target.net.weight.asnumpy(), start)
    assert not target.trainable_params() and len(source.trainable_params()) == 2
    source.weight.asnumpy()[...] += 4
    target.follow()
    np.testing.assert_allclose(target.net.weight.asnumpy(), start + 4 * tau, rtol=1e-6)
    target.match()
    np.testing.assert_array_equal(target.net.weight.asnumpy(), source.weight.asnumpy())
