"""Counts the operators that a graph runs. On a card each one is a launch."""

import contextlib
from collections import Counter
from functools import partial
from unittest import mock

from msrl.engine import lower
from msrl.engine.ir import HostCall

# Nodes that only order others, or take tuples apart. They have no kernel on any device.
STRUCTURE = {"Call", "Depend", "Load", "MakeTuple", "Partial", "Switch", "TupleGetItem", "UpdateState"}


@contextlib.contextmanager
def counting():
    """Graphs that the native engine compiles inside this block count each run of a node, by (graph, name)."""
    runs, nodes, original = Counter(), {}, lower.lower_operator

    def count(key):
        runs[key] += 1

    def lower_and_count(builder, node, inputs):
        if node.operator not in STRUCTURE:
            nodes[node.name] = node
            builder.block.append(HostCall(partial(count, node.name), [], []))
        return original(builder, node, inputs)

    with mock.patch.object(lower, "lower_operator", lower_and_count):
        yield runs, nodes
