"""DQN with a memory, and its replay of sequences."""

import numpy as np
import pytest
from mindspore import Tensor, ops

from examples.tasks import Cue
from msrl.algorithms import DQNTrainer
from msrl.algorithms.dqn import QPolicy
from msrl.errors import UsageError

SETTINGS = {
    "recurrent": "lstm",
    "lstm_hidden_size": 16,
    "net_arch": [16],
    "n_envs": 2,
    "env_kwargs": {"delay": 4},
}
SETTINGS |= {
    "sequence_length": 8,
    "burn_in": 3,
    "batch_size": 64,
    "n_step": 2,
    "buffer_size": 500,
    "gamma": 0.5,
}
SETTINGS |= {
    "learning_starts": 400,
    "target_update_interval": 100,
    "total_steps": 4000,
    "learning_rate": 0.003,
}


@pytest.fixture(scope="module")
def rig(make_rig):
    return make_rig("DQN", Cue, SETTINGS | {"double_q": True, "dueling": True})


def test_replayed_sequences_give_the_values_that_acting_gave(rig):
    rig.start().run(400)  # nothing is learnt yet, so every stored state is still right
    buffer, policy = rig.trainer.msrl.buffer, rig.trainer.policy
    for _ in range(3):
        batch = buffer.sample()
        rows = batch["row"].asnumpy().reshape(8, 8)
        assert (np.diff(rows, axis=0) == 2).all() and rows.min() >= 2 * 3 and rows.max() < 400
        expected, _ = policy.step(batch["obs"].obs, batch["state"])
        np.testing.assert_allclose(policy.q_values(batch["obs"]).asnumpy(), expected.asnumpy(), atol=1e-5)

        # Two steps on, unless the episode or the sequence ends sooner.
        goes_on = buffer.table.read(batch["row"])["terminated"].asnumpy().reshape(8, 8) == 0
        goes_on[-1] = False
        last = buffer.table.read(Tensor((rows + 2 * goes_on).ravel().astype(np.int32)))
        expected, _ = policy.step(last["next_obs"], policy.step(last["obs"], last["state"])[1])
        np.testing.assert_allclose(
            policy.q_values(batch["next_obs"]).asnumpy(), expected.asnumpy(), atol=1e-5
        )
        discount = 0.5 ** (1 + goes_on.ravel()) * (1 - last["terminated"].asnumpy())
        np.testing.assert_allclose(batch["discount"].asnumpy(), discount)


def test_no_sequence_runs_from_the_newest_steps_into_the_oldest(rig):
    rig.start().run(700)
    buffer = rig.trainer.msrl.buffer
    ages = np.stack([(int(buffer.cursor) - 1 - buffer.sample()["row"].asnumpy()) % 500 for _ in range(20)])
    assert (np.diff(ages.reshape(20, 8, 8), axis=1) == -2).all() and ages.max() < 500 - 2 * 3


@pytest.mark.slow
def test_it_remembers_the_cue(rig):
    for seed in range(3):
        rig.start(seed).run(4000)
        assert rig.trainer.evaluate().asnumpy() == 1


def test_what_would_lack_the_state_is_refused(rig):
    with pytest.raises(UsageError, match="needs its state"):
        rig.trainer.policy.q_values(ops.zeros((1, 2)))
    mine = type("Mine", (DQNTrainer,), {"policy_class": type("MyPolicy", (QPolicy,), {})})
    with pytest.raises(UsageError, match="MyPolicy must derive from RecurrentQPolicy"):
        mine.build(Cue, SETTINGS)
    with pytest.raises(UsageError, match="buffer_size should be at least 22"):
        DQNTrainer.build(Cue, SETTINGS | {"buffer_size": 20})
