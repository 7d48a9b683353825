import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

from msrl import jit
from msrl.blocks.losses import advantages, explained_variance, huber, squared_error, standardize, td_target


def tensor(values):
    return Tensor(np.array(values, np.float32))


def test_huber_is_square_then_linear():
    prediction, target = tensor([-2, 0, 0.5, 1, 2, 5]), tensor(np.ones(6))
    assert huber(prediction, target).asnumpy().tolist() == [2.5, 0.5, 0.125, 0, 0.5, 3.5]
    assert ms.grad(huber)(prediction, target).asnumpy().tolist() == [-1, -1, -0.5, 0, 1, 1]


@pytest.mark.parametrize("loss", [huber, squared_error, lambda column, row: td_target(row, row, column)])
def test_a_column_never_broadcasts_against_a_row(loss):
    with pytest.raises(ValueError, match="would broadcast"):
        loss(tensor(np.ones((4, 1))), tensor(np.ones(4)))


def test_broadcasting_is_refused_while_compiling_too():
    with pytest.raises(ValueError, match="would broadcast"):
        jit(huber)(tensor(np.ones((4, 1))), tensor(np.ones(4)))


@pytest.mark.parametrize(("x", "expected"), [([1, 3, 5], [-1, 0, 1]), ([2, 2], [0, 0]), ([7], [7])])
def test_standardize(x, expected):
    assert standardize(tensor(x)).asnumpy() == pytest.approx(expected)


@pytest.mark.parametrize("length", [1, 2, 5, 16, 17])
@pytest.mark.parametrize("gae_lambda", [0.0, 0.8, 1.0])
def test_advantages_equal_the_backward_recursion(length, gae_lambda):
    rng = np.random.default_rng(length)
    (reward, value, next_value), done = (
        rng.normal(size=(3, length, 4)),
        rng.random((length, 4)) < [0, 0.2, 0.5, 1],
    )
    expected = np.zeros((length + 1, 4))
    for t in reversed(range(length)):
        later = np.where(done[t], 0, expected[t + 1])
        expected[t] = reward[t] + 0.9 * next_value[t] - value[t] + 0.9 * gae_lambda * later
    found = advantages(*map(tensor, (reward, value, next_value, done)), 0.9, gae_lambda)
    np.testing.assert_allclose(found.asnumpy(), expected[:-1], atol=1e-5)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-25), (0, 1e30), (3e5, 1), (0.7, 0), (1234.567, 0)])
def test_spreads_hold_at_any_offset_and_scale(offset, scale):
    signs = np.resize([-1.0, 0.0, 1.0], 999)
    x = tensor(offset + scale * signs)
    assert standardize(x).asnumpy() == pytest.approx(bool(scale) * signs / signs.std(ddof=1), abs=1e-5)
    explained, is_defined = map(float, explained_variance(tensor(scale * signs / 2), x))
    assert is_defined == bool(scale) and explained * is_defined == pytest.approx(0.75 * is_defined, abs=1e-5)
