"""The release's examples, and the Python of its pages, run unchanged."""

import pytest

from tests.released.cases import RELEASE
from tests.released.store import programs
from tests.released.test_runs import python

RELEASED = {file.stem: file.read_text(encoding="utf-8") for file in (RELEASE / "programs").glob("*.txt")}
# A page or an example that still begins with the same program runs it in its own test.
CHANGED = sorted(name for name, source in RELEASED.items() if not programs().get(name, "").startswith(source))


@pytest.mark.parametrize("name", CHANGED)
def test_a_released_program_runs(name, tmp_path):
    (tmp_path / "program.py").write_text(RELEASED[name], encoding="utf-8")
    python("program.py", folder=tmp_path)
