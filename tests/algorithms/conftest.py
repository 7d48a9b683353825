"""Compiling is what these tests cost. All state is in Parameters, so one trainer serves many runs."""

import numpy as np
import pytest

from msrl import algorithms
from msrl.blocks.state import named_state, write
from tests.former_defaults import as_before


class Rig:
    """A trainer, with ways to read its state, to put it back, and to run it."""

    def __init__(self, name, env, settings, *, seed=0, model=lambda seed: None, engine="native"):
        kind = algorithms.trainer_class(name) if isinstance(name, str) else name
        self.name, settings = name, as_before(name, settings)
        self._build = lambda seed: kind.build(env, settings, seed=seed, model=model(seed), engine=engine)
        self.trainer = self._build(seed)
        self._starts = {seed: self.state()}

    def state(self, trainer=None):
        parameters = named_state(self.trainer if trainer is None else trainer)
        return {key: parameter.asnumpy().copy() for key, parameter in parameters.items()}

    def learned(self):
        """The state, without what only reports on one call or one evaluation."""
        reports = ("call_", "step_limit", "scores.", "msrl.eval_env.", "statistics.mean_")
        return {key: value for key, value in self.state().items() if not key.startswith(reports)}

    def start(self, seed=0):
        """Become a new trainer of `seed`."""
        if seed not in self._starts:
            other = self._build(seed)
            self._starts[seed] = self.state(other)
            other.close()
        for key, parameter in named_state(self.trainer).items():
            write(parameter, self._starts[seed][key])
        if not self.trainer.msrl.env.compiled:
            self.trainer.msrl.env.reseed(seed)
        return self

    def run(self, steps):
        """Train to `steps` in all. Returns each call's (loss, return, steps, episodes, length, updates)."""
        self.trainer.stop_at(steps)
        calls = []
        while self.trainer.steps < steps:
            *first, others = self.trainer.train_one_episode()
            calls.append([value.asnumpy().item() for value in (*first, *others)])
        return np.array(calls)

    def assert_learned(self, expected, **tolerance):
        """The state is `expected`: bit for bit, unless `tolerance` allows floats to differ."""
        found = self.learned()
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            if tolerance and value.dtype == np.float32:
                np.testing.assert_allclose(found[key], value, err_msg=key, equal_nan=False, **tolerance)
            else:
                assert found[key].tobytes() == value.tobytes(), key


@pytest.fixture(scope="module")
def make_rig():
    rigs = []

    def make(*arguments, **keywords):
        rigs.append(Rig(*arguments, **keywords))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.trainer.close()
