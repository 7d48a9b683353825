import numpy as np
import pytest
from mindspore import Tensor
from scipy import stats
from scipy.special import softmax

from msrl.blocks.distributions import FORBIDDEN, Categorical, Gaussian, MultiCategorical, apply_mask, best
from msrl.blocks.random import RandomStream

DRAWS = 20_000


def close(found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-5)


@pytest.mark.parametrize("choices", [(4,), (3, 3), (2, 4, 1, 3)])
def test_choices_have_the_softmax_of_their_own_logits(choices):
    distribution = MultiCategorical(choices) if len(choices) > 1 else Categorical(*choices)
    logits = np.random.default_rng(0).normal(size=(2, sum(choices))).astype(np.float32)
    logits[0, -1] = FORBIDDEN
    parts = [softmax(part, 1) for part in np.split(logits, np.cumsum(choices)[:-1], 1)]
    mode = distribution.mode(Tensor(logits))
    close(mode, np.stack([part.argmax(1) for part in parts], 1).squeeze())
    close(distribution.log_prob(Tensor(logits), mode), sum(np.log(part.max(1)) for part in parts))
    close(distribution.entropy(Tensor(logits)), sum(stats.entropy(part, axis=1) for part in parts))
    close(distribution.probabilities(Tensor(logits)), np.hstack(parts))

    drawn = distribution.sample(Tensor(logits[:1].repeat(DRAWS, 0)), RandomStream(0, "test")).asnumpy()
    joint = np.zeros(choices)
    np.add.at(joint, tuple(drawn.reshape(DRAWS, -1).T), 1 / DRAWS)
    expected = np.prod(np.meshgrid(*(part[0] for part in parts), indexing="ij"), 0)
    np.testing.assert_allclose(joint, expected, atol=0.015)
    assert not joint[..., -1].any()


def test_the_gaussian():
    gaussian, mean = Gaussian(2, -0.5), np.float32([[1, -2], [0, 3]])
    normal, action = stats.norm(mean, np.exp(-0.5)), np.float32([[0.5, 0], [0, 2]])
    close(gaussian.log_prob(Tensor(mean), Tensor(action)), normal.logpdf(action).sum(1))
    close(gaussian.entropy(Tensor(mean)), normal.entropy().sum(1))
    drawn = gaussian.sample(Tensor(mean[:1].repeat(DRAWS, 0)), RandomStream(0, "test")).asnumpy()
    np.testing.assert_allclose(drawn.mean(0), mean[0], atol=0.02)
    np.testing.assert_allclose(np.cov(drawn.T), np.exp(-1) * np.eye(2), atol=0.02)


def test_a_mask_that_allows_nothing_leaves_the_values_alone():
    obs, scores = Tensor(np.float32([[7, 0, 1], [7, 0, 0]])), Tensor(np.float32([[1, 2], [3, 4]]))
    close(apply_mask(scores, obs, 2), [[FORBIDDEN, 2], [3, 4]])


def test_a_diverged_policy_still_keeps_to_the_mask():
    masked = apply_mask(Tensor(np.full((1, 3), np.nan, np.float32)), Tensor([[0.0, 1.0, 0.0]]), 3)
    assert best(masked).asnumpy() == 1 and not np.isfinite(masked.asnumpy()[0, 1])
