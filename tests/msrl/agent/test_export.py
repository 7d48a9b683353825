import json

import gymnasium
import mindspore as ms
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import msrl
from msrl.agent.export import ExportError
from msrl.agent.export.onnx_model import outputs_of
from msrl.algorithms.dqn import DQNTrainer, QPolicy
from msrl.blocks.state import named_state, set_hyperparameters, write

VECTOR, IMAGE = Box(-3, 3, (4,)), Box(0, 255, (10, 12, 3), np.uint8)
LOPSIDED = Box(np.float32([0, -5]), np.float32([10, -1]))
NORMALIZED = {"normalize_observations": True}


class Spaces(gymnasium.Env):
    def __init__(self, observations, actions, mask=0):
        self.observation_space, self.action_space, self.mask = observations, actions, mask

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"action_mask": [1] * self.mask} if self.mask else {}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("algo", "env", "cfg"),
    [
        ("DQN", Spaces(IMAGE, Discrete(4)), {"dueling": True, "buffer_size": 100}),
        ("C51", Spaces(Discrete(9), Discrete(5), mask=5), {}),
        ("PPO", Spaces(VECTOR, LOPSIDED), NORMALIZED),
        ("A2C", Spaces(Dict(a=IMAGE, b=VECTOR), MultiDiscrete([2, 4]), mask=6), NORMALIZED),
        ("SAC", Spaces(VECTOR, LOPSIDED), {"activation": "silu"}),
        ("TD3", Spaces(VECTOR, LOPSIDED), {"activation": "elu"}),
    ],
)
def test_exported_models_act_as_predict_does(algo, env, cfg):
    agent, rng = msrl.supported_algo[algo](env=env, cfg=cfg), np.random.default_rng(0)
    for key, parameter in named_state(agent.policy).items():  # so that actions vary, and statistics matter
        if "moments" in key:
            write(parameter, rng.uniform(0.2, 2, parameter.shape))
        elif key.endswith("weight"):
            write(parameter, rng.normal(0, 1.5 / np.prod(parameter.shape[1:]) ** 0.5, parameter.shape))
    env.observation_space.seed(0)
    masks = [np.arange(env.mask) != i % env.mask if env.mask else None for i in range(20)]
    inputs = [(env.observation_space.sample(), mask) for mask in masks]
    batch = np.stack([agent.encode(*each) for each in inputs])
    expected = np.array([agent.predict(*each) for each in inputs])
    assert len(np.unique(expected, axis=0)) > 1

    file = agent.export("导 出/policy.onnx")
    onnx.checker.check_model(onnx.load(file), full_check=True)
    session = onnxruntime.InferenceSession(file)
    graph = ms.nn.GraphCell(ms.load(str(agent.export("policy.mindir"))))
    for rows in (1, 20):
        assert session.run(["action"], {"observation": batch[:rows]})[0] == pytest.approx(
            expected[:rows], abs=1e-4
        )
    # The tanh of MindSpore's runtime is good to about 4e-5, and the actions' range scales that.
    assert graph(ms.Tensor(batch)).asnumpy() == pytest.approx(expected, abs=1e-3)


class Unusual(ms.nn.Cell):
    def construct(self, x):
        return ms.ops.erfc(x)


def test_what_cannot_be_written_is_an_error_and_no_file():
    agent = msrl.DQNAgent("CartPole-v1", model=Unusual())
    with pytest.raises(ExportError, match="Erfc"):
        agent.export()
    with pytest.raises(ValueError, match=r"\.onnx or \.mindir"):
        agent.export("policy.pt")
    assert not list(agent.path.glob("*policy*"))


class Biased(QPolicy):
    def __init__(self, setup):
        super().__init__(setup)
        set_hyperparameters(self, bias=[0.0, 100.0])

    def per_action(self, obs):
        return super().per_action(obs) + self.bias


def test_a_policy_with_hyperparameters_of_its_own_is_exported(own_catalogue):
    class Mine(DQNTrainer):
        policy_class = Biased

    agent = msrl.register_algorithm("Mine", Mine)("CartPole-v1")
    agent.export("policy.mindir")
    (actions,) = outputs_of(agent.export("policy.onnx").read_bytes(), [np.zeros((3, 4), np.float32)])
    assert actions.tolist() == [1, 1, 1]


class Recurrent(ms.nn.Cell):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(2, 4, batch_first=True, **options)

    def construct(self, x):
        return self.layer(x.reshape(-1, 2, 2))[0][:, -1]


class Transformer(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed = ms.nn.Dense(1, 8)
        self.layer = ms.nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)

    def construct(self, x):
        return self.layer(self.embed(x.reshape(-1, 4, 1))).mean(1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "model",
    [
        lambda: Recurrent(ms.nn.GRU, bidirectional=True),
        lambda: Recurrent(ms.nn.LSTM, num_layers=2),
        Transformer,
    ],
    ids=["GRU", "LSTM", "attention"],
)
def test_sequence_models_export_for_any_batch(model):
    agent = msrl.TD3Agent(env=Spaces(VECTOR, LOPSIDED), model=model())
    batch = np.random.default_rng(0).uniform(-3, 3, (8, 4)).astype(np.float32)
    content, expected = agent.export().read_bytes(), agent.predict_batch(batch)
    assert expected.std(0).max() > 1e-3
    for rows in (1, 8):
        assert outputs_of(content, [batch[:rows]])[0] == pytest.approx(expected[:rows], abs=1e-5)


def test_a_model_describes_its_input_and_output():
    observations = Dict(a=Discrete(3, start=5), b=IMAGE, c=VECTOR)
    agent = msrl.PPOAgent(env=Spaces(observations, Dict(x=Discrete(2, start=-1), y=Discrete(3)), mask=5))
    said = onnxruntime.InferenceSession(agent.export()).get_modelmeta().custom_metadata_map
    takes, gives = json.loads(said["observation"]), json.loads(said["action"])
    assert takes["parts"] == [
        {"keys": ["b"], "shape": [10, 12, 3], "start": 0, "size": 360, "transpose": [2, 0, 1]},
        {"keys": ["a"], "shape": [], "start": 360, "size": 3, "one_hot": [{"first": 5, "choices": 3}]},
        {"keys": ["c"], "shape": [4], "start": 363, "size": 4},
    ]
    assert takes["mask"] == {"start": 367, "size": 5, "choices": [2, 3], "source": "info"}
    assert [(part["keys"], part["start"], part["first"]) for part in gives["parts"]] == [
        (["x"], 0, [-1]),
        (["y"], 1, [0]),
    ]


def _flip(options):
    options["sign"] = -1.0


class Misread(ms.nn.Cell):
    """MindSpore's parser drops what a helper writes to a dict."""

    def __init__(self):
        super().__init__()
        self.dense = ms.nn.Dense(4, 2)

    def construct(self, obs):
        options = {"sign": 1.0}
        _flip(options)
        return options["sign"] * self.dense(obs)


@pytest.mark.parametrize("file", ["policy.mindir", "policy.onnx"])
def test_a_model_that_the_exporter_misreads_is_refused(file):
    with pytest.raises(msrl.MsrlError, match="acts unlike the policy"):
        msrl.DQNAgent("CartPole-v1", model=Misread(), recipe=False).export(file)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("cfg", [{"use_sde": True}, {"recurrent": "lstm"}])
def test_a_variant_of_a_continuous_policy_is_exported(cfg):
    agent = msrl.PPOAgent("Pendulum-v1", cfg=cfg, recipe=False)
    assert agent.export("policy.onnx").stat().st_size and agent.export("policy.mindir").stat().st_size
