"""Keeps CI short: eager mode, the GPU plugin and the emulated card each take a third of the cases."""

import pytest

from tests.devices.cases import CASES


def in_turns(turn):
    """The first case and every third. The others are left to `scripts/test.sh --thorough`."""
    return [
        pytest.param(case, marks=[pytest.mark.thorough] if k and k % 3 != turn else [])
        for k, case in enumerate(CASES)
    ]
