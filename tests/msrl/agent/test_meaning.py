"""Weights go only where they mean the same, by whichever way they are loaded."""

import shutil

import mindspore as ms
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import nn

import msrl
from msrl.algorithms import DQNTrainer
from msrl.blocks.state import named_state
from msrl.blocks.storage.network_folder import NetworkFolder
from msrl.errors import UsageError
from tests.former_defaults import as_before
from tests.msrl.blocks.envs.host.kit import with_spaces
from tests.released.cases import FIXTURES

SEEN, MOVE = Box(-2, 2, (3,)), Box(-8, 8, (1,))
LAST = ["net.layers.2"]


def policy(algorithm, seen=SEEN, move=None, model=None, **settings):
    move = move or (Discrete(2) if algorithm in ("DQN", "C51", "SQL") else MOVE)
    settings = as_before(algorithm, {"net_arch": [4], "buffer_size": 100, "action_limit": None} | settings)
    return (
        msrl.algorithms.trainer_class(algorithm).build(with_spaces(seen, move), settings, model=model).policy
    )


def saved(network, folder):
    """A file that has been copied out of its place."""
    (file,) = NetworkFolder(folder, {"policy_net": network}).save(1)
    return shutil.copy(file, folder / "copy.ckpt")


@pytest.mark.parametrize(
    ("algorithm", "there", "here", "cause"),
    [
        ("DQN", {}, {"activation": "elu"}, "activation is 'relu' there and 'elu' here"),
        ("DQN", {}, {"scale_observations": True}, "scale_observations"),
        (
            "DQN",
            {"scale_observations": True},
            {"scale_observations": True, "seen": Box(0, 2, (3,))},
            "bounds",
        ),
        ("DQN", {}, {"seen": Discrete(3)}, "the observation has other values"),
        ("DQN", {}, {"move": Discrete(2, start=1)}, "the action has other values"),
        ("C51", {}, {"v_max": 10}, "v_max"),
        ("TD3", {"action_limit": 2}, {}, "action_limit is 2.0 there and None here"),
        ("TD3", {}, {"move": Box(0, 8, (1,))}, "the action has other bounds"),
    ],
)
def test_weights_that_would_be_misread_are_refused(algorithm, there, here, cause, tmp_path):
    file, taker = saved(policy(algorithm, **there), tmp_path), policy(algorithm, **here)
    weight = taker.trainable_params()[0]
    weight.asnumpy()[:] = 7
    with pytest.raises(UsageError, match=cause):
        msrl.load_model(taker, file)
    assert (weight.asnumpy() == 7).all()


def test_what_means_the_same_or_is_left_out_may_differ(tmp_path):
    file = saved(policy("DQN"), tmp_path / "dqn")
    assert not msrl.load_model(policy("SQL", seen=Box(-9, 9, (3,)), gamma=0.5), file).kept
    assert msrl.load_model(policy("DQN", move=Discrete(5)), file, omit_keys=LAST).loaded
    assert msrl.load_model(policy("DQN", seen=Discrete(7)), file, omit_keys=["net.layers.0"]).loaded
    with pytest.raises(UsageError, match="the observation has other values"):
        msrl.load_model(policy("DQN", seen=Discrete(3)), file, omit_keys=LAST)
    with pytest.raises(UsageError, match="normalize_observations"):
        msrl.load_model(policy("DQN", normalize_observations=True), file, omit_keys=["net.normalizer"])
    assert not msrl.load_model(policy("DDPG", action_limit=20), saved(policy("TD3"), tmp_path / "td3")).kept
    own = saved(policy("DQN", model=nn.Dense(3, 2)), tmp_path / "own")
    assert not msrl.load_model(policy("DQN", model=nn.Dense(3, 2), activation="tanh"), own).kept


def test_an_older_file_is_checked_by_the_run_around_it():
    run = FIXTURES / "format-1" / "dqn-prioritized"
    agent = msrl.DQNAgent("CartPole-v1", cfg={"net_arch": [8], "activation": "silu"}, recipe=False)
    for path in (run, run / "best", next(run.glob("best/*/policy_net/*.ckpt"))):
        with pytest.raises(UsageError, match="activation is 'relu' there and 'silu' here"):
            agent.load_weights(path)
    with pytest.raises(UsageError, match="activation"):
        DQNTrainer.build("CartPole-v1", agent.settings).load_and_eval(run / "checkpoints" / "000002")


def test_plain_mindspore_sees_the_weights_alone(tmp_path):
    network = policy("DQN")
    stored = ms.load_checkpoint(str(saved(network, tmp_path)), crc_check=True)
    assert stored.keys() == named_state(network).keys()
    assert all(np.array_equal(stored[key].asnumpy(), x.asnumpy()) for key, x in named_state(network).items())
