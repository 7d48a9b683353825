import pytest
from mindspore import nn

from msrl import jit
from msrl.blocks.commander import Commander, Schedule
from msrl.engine.jit import compiled_methods
from msrl.errors import UsageError


class Run(nn.Cell):
    def __init__(self):
        super().__init__()
        self.commander = Commander(
            fixed=Schedule(0.3),
            falling=Schedule(1.0, 0.2, 100),
            fading=Schedule(1.0, 0.2, 100, "exponential"),
            rising=Schedule(0.0, 1.0, 4, clock="updates"),
            sudden=Schedule(1.0, 0.5, 0),
        )

    @jit
    def go_on(self):
        now = self.commander()
        self.commander.count_steps(40)
        self.commander.count_update()
        return now["fixed"], now["falling"], now["fading"], now["rising"], now["sudden"]


def test_settings_follow_steps_and_updates_without_compiling_again():
    run = Run()
    for i in range(7):
        share = 0.4 * i
        expected = [0.3, 1 - 0.8 * min(share, 1), 0.2 + 0.8 * 0.01**share, min(i / 4, 1), 0.5 if i else 1]
        assert [float(value) for value in run.go_on()] == pytest.approx(expected, abs=1e-6)
    assert len(compiled_methods(run)) == 1


@pytest.mark.parametrize(("given", "meant"), [({"shape": "linaer"}, "linear"), ({"clock": "step"}, "steps")])
def test_a_misspelt_schedule_is_refused(given, meant):
    with pytest.raises(UsageError, match=f"Did you mean {meant}"):
        Schedule(1.0, 0.0, 10, **given)
