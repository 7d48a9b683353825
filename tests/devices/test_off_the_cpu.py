"""The code paths of a GPU or an Ascend card, on the CPU: no call from a graph, and no shared memory."""

import mindspore as ms
import pytest
from mindspore import Tensor, ops

import msrl
from msrl.blocks.state import named_state
from msrl.callbacks import Callback

SETTINGS = {"env_backend": "gymnasium", "learning_starts": 8, "batch_size": 4, "net_arch": [4]}
SETTINGS |= {"eval_episodes": 2, "buffer_size": 64}


@pytest.fixture
def like_a_card(monkeypatch):
    """msrl is told of a GPU, and `asnumpy` gives a read-only copy. MindSpore computes on the CPU."""
    get_context, asnumpy = ms.get_context, Tensor.asnumpy

    def copied(tensor):
        array = asnumpy(tensor).copy()
        array.flags.writeable = False
        return array

    monkeypatch.setattr(ms, "get_context", lambda key: "GPU" if key == "device_target" else get_context(key))
    monkeypatch.setattr(Tensor, "asnumpy", copied)
    monkeypatch.setattr(ops.PyFunc, "__call__", lambda *_: pytest.fail("PyFunc is for the CPU alone"))


def state(agent):
    return {key: parameter.asnumpy().tobytes() for key, parameter in named_state(agent.trainer).items()}


def test_training_saving_loading_and_evaluating(like_a_card, tmp_path):
    def fail(params):
        raise ZeroDivisionError

    failing = Callback()
    failing.episode_end = fail
    with msrl.DQNAgent("CartPole-v1", cfg=SETTINGS, exp_name=tmp_path / "run", device="GPU") as agent:
        assert not agent.trainer.step_limit.asnumpy().flags.writeable
        assert agent.trainer.collector.host_loop
        result = agent.train(20, eval_every=20, progress=False)
        assert (result.steps, result.engine) == (20, "graph")
        saved = state(agent)

        # An error sends the agent back to its checkpoint, and the compiled graphs must see what is loaded.
        ends = []
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                agent.train(25, failing, progress=False)
            agent.train(20, progress=False)
            changed = {key for key, value in state(agent).items() if value != saved[key]}
            assert all(key.startswith(("msrl.env.", "statistics.running")) for key in changed)
            assert agent.trainer.evaluate().asnumpy() == result.eval_return
            with pytest.raises(ZeroDivisionError):
                agent.train(25, failing, progress=False)
            ends.append(state(agent))
        assert ends[0] == ends[1] != saved
        assert 20 < agent.steps <= 25
        assert agent.trainer.load_and_eval(max((agent.path / "checkpoints").iterdir())) == result.eval_return
