"""The releases' examples, and the Python of their pages, still run. Two are edited first, as marked below."""

import pytest

from tests.former_defaults import PLAIN
from tests.released.cases import FIXTURES
from tests.released.store import programs
from tests.released.test_runs import python

RELEASED = {
    f"{file.parents[1].name}/{file.stem}": file.read_text(encoding="utf-8")
    for file in sorted(FIXTURES.glob("*/programs/*.txt"))
}


def is_run_elsewhere(name):
    """A page, an example or a later release that begins with the same program runs it in its own test."""
    later = [*RELEASED][[*RELEASED].index(name) + 1 :]
    others = [*programs().values(), *(RELEASED[each] for each in later)]
    return any(other.startswith(RELEASED[name]) for other in others)


# That page asserts that PPO's defaults fail on large rewards, so it gets the changelog's upgrade step.
WALKTHROUGH = "format-1-075a0fc/walkthrough"
RELEASED[WALKTHROUGH] = RELEASED[WALKTHROUGH].replace('"info_keys"', f'**{PLAIN}, "info_keys"')
# That example learns for minutes, only to print its scores.
TQC = "format-1-075a0fc/tqc"
RELEASED[TQC] = RELEASED[TQC].replace("total_steps: int = 15_000", "total_steps: int = 1_500")
CHANGED = [name for name in RELEASED if not is_run_elsewhere(name)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGED)
def test_a_released_program_runs(name, tmp_path):
    (tmp_path / "program.py").write_text(RELEASED[name], encoding="utf-8")
    python("program.py", folder=tmp_path)
