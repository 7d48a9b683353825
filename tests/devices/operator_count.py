"""Counts the operators that a graph runs. On a card each one is a launch."""

import contextlib
from collections import Counter
from unittest import mock

from msrl.engine import lower
from msrl.engine.ir import HostCall

# Nodes that only order others, or take tuples apart. They have no kernel on any device.
STRUCTURE = {"Call", "Depend", "Load", "MakeTuple", "Partial", "Switch", "TupleGetItem", "UpdateState"}


@contextlib.contextmanager
def counting():
    """Graphs that the native engine compiles inside this block count each run of a node, by its operator."""
    runs, original = Counter(), lower.lower_operator

    def lower_and_count(builder, node, inputs):
        def count():
            runs[node.operator] += 1

        if node.operator not in STRUCTURE:
            builder.block.append(HostCall(count, [], []))
        return original(builder, node, inputs)

    with mock.patch.object(lower, "lower_operator", lower_and_count):
        yield runs
