"""Actions with discrete and continuous parts."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from mindspore import Tensor
from scipy.special import entr, log_softmax, softmax
from scipy.stats import norm

import msrl
from msrl.agent.export.onnx_model import outputs_of
from msrl.algorithms import PPOTrainer, SACTrainer
from msrl.blocks.distributions import distribution_for
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.protocol import specs
from msrl.blocks.envs.options import PLAIN
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError

SPACE = Tuple([Discrete(9, start=-4), Box(2, 4, (2,)), Dict(a=MultiDiscrete([2, 3]), b=Box(-3, 1, ()))])


class Panel(gymnasium.Env):
    """In each of two states one setting is best. A mask forbids the best switch of state 1."""

    observation_space, action_space = Discrete(2), SPACE
    switches, dials = (4, -3), (2.5, 3.5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        allowed = np.arange(-4, 5) != (-3 if self.state else 0)
        return self.state, {"action_mask": (allowed, None, {"a": ([1, 1], [1, 1, 0])})}

    def step(self, action):
        switch, dials, rest = action
        assert self.action_space.contains(action)
        assert switch != (-3 if self.state else 0) and rest["a"][1] != 2
        miss = (
            abs(switch + 0.1 - self.switches[self.state]) / 4 + np.abs(dials - self.dials[self.state]).sum()
        )
        return self.state, float(rest["a"].sum() - miss - abs(rest["b"] + 2)), True, False, {}


def test_the_distribution_is_the_product_of_its_parts():
    distribution = distribution_for(ActionSpec.of(SPACE), -0.5)
    head = np.random.default_rng(0).normal(size=(1, 3 + 9 + 2 + 3)).astype(np.float32)
    means, *logits = np.split(head[0], [3, 12, 14])
    action = np.float32([[7, 0.1, -0.2, 1, 2, 0.3]])
    density = norm(means, np.exp(-0.5))
    expected = density.logpdf([0.1, -0.2, 0.3]).sum()
    expected += sum(log_softmax(each)[k] for each, k in zip(logits, (7, 1, 2), strict=True))
    entropy = density.entropy().sum() + sum(entr(softmax(each)).sum() for each in logits)
    assert float(distribution.log_prob(Tensor(head), Tensor(action))) == pytest.approx(expected, abs=1e-4)
    assert float(distribution.entropy(Tensor(head))) == pytest.approx(entropy, abs=1e-4)
    a, b, c = map(np.argmax, logits)
    np.testing.assert_allclose(distribution.mode(Tensor(head)).asnumpy()[0], [a, *means[:2], b, c, means[2]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"), [("PPO", {"n_steps": 32, "n_epochs": 4}), ("A2C", {"env_workers": 2, "n_steps": 8})]
)
def test_it_learns_each_part_within_the_masks(name, more, tmp_path):
    cfg = {"total_steps": 40_000, "learning_rate": 0.005, "learning_rate_final": 0, "net_arch": [32], **more}
    with msrl.supported_algo[name](Panel, cfg=cfg, exp_name=tmp_path) as agent:
        agent.train(progress=False)
        assert 0 < agent.trainer.logged_values()["action_std"] < 1
        masks = [(np.arange(-4, 5) != no, None, {"a": [1, 1, 1, 1, 0]}) for no in (0, -3)]
        actions = [agent.predict(state, mask) for state, mask in enumerate(masks)]
        assert actions[0][0] == 4 and actions[1][0] in (-4, -2)
        for action, dial in zip(actions, Panel.dials, strict=True):
            assert action[2]["a"].tolist() == [1, 1]
            np.testing.assert_allclose([*action[1], action[2]["b"]], [dial, dial, -2], atol=0.25)
        assert agent.predict_batch([0, 1], masks)[0].tolist() == [action[0] for action in actions]
        assert agent.batch_evaluate(deterministic=False).eval_value > 0
        rows = np.stack([agent.encode(state, mask) for state, mask in enumerate(masks)])
        (exported,) = outputs_of(agent.export().read_bytes(), [rows])
        np.testing.assert_allclose(exported, agent.outputs_for(rows)["action"], atol=1e-4)


def test_a_mask_may_come_in_any_of_the_forms_that_users_have():
    actions = Dict(move=Box(-1, 1, (2,)), tool=Discrete(3), use=MultiBinary(1))
    spec, _ = specs((Discrete(1), actions), "info", 1, PLAIN)
    for mask in (
        [0, 1, 1, 1, 1],
        {"use": [1, 1], "tool": [0, 1, 1]},
        {"move": None, "tool": [0, 1, 1], "use": None},
        ([0, 1, 1], [1, 1]),
    ):
        assert spec.encode(0, mask)[1:].tolist() == [0, 1, 1, 1, 1]
    with pytest.raises(EnvError, match="has the keys"):
        spec.encode(0, {"tool": [0, 1, 1]})
    with pytest.raises(EnvError, match="2 flags for the part 'tool', which has 3"):
        spec.encode(0, {"tool": [0, 1], "use": [1, 1, 1]})
    spec, _ = specs((Discrete(1), Tuple([Discrete(2), Box(0, 1)])), "info", 1, PLAIN)
    assert spec.encode(0, [0, 1]).tolist() == spec.encode(0, ([0, 1], None)).tolist() == [1, 0, 1]


def test_a_limit_is_for_the_continuous_parts_and_other_algorithms_say_who_can():
    policy = PPOTrainer.build(Panel, {"action_limit": 3}).policy
    assert policy.to_env(Tensor(np.float32([[8, 1, -1, 1, 2, 9]]))).asnumpy().tolist() == [[8, 3, 2, 1, 2, 1]]
    with pytest.raises(UsageError, match=r"mixed actions\. These can: A2C, PPO\."):
        SACTrainer.build(Panel)
