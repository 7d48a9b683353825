"""Known kinds of fault, to put into the engine one at a time and see that generated programs catch each."""

import contextlib
from dataclasses import replace
from unittest import mock

from msrl.engine import analysis, check, ir, memory, patches, private
from msrl.engine.array import Builder
from msrl.engine.passes import copies
from msrl.engine.recording import guards
from msrl.engine.recording.branches import Branch


def _shares_in_any_order(statement, read, written):
    """Overlooks a write that comes before the last read."""
    if not isinstance(statement, ir.Kernel) or statement.routine or statement.stores[-1].combine:
        return False
    merged = ir.rewrite_stores(
        statement.stores, lambda v: replace(v, buffer=written) if v.buffer is read else v
    )
    return analysis.in_step(statement.shape, merged, [written])


def _once_by_a_short_key(builder, make, *arguments, once=Builder.once):
    """Takes two convolutions for one if their padded images and their patches are as large."""
    if make is not patches._patches_of:
        return once(builder, make, *arguments)
    x, windows = arguments
    key = x.expr, windows.padded, windows.stride, windows.dilation, windows.size
    if key not in builder._made:
        builder._made[key] = make(*arguments)
    return builder._made[key]


def _only_variables(branch, key, first, second, join=Branch._parts):
    """Forgets what a branch has written to containers."""
    return join(branch, key, first, second) if key == id(branch.frame) else branch.before[key]


@contextlib.contextmanager
def _in_all(modules, name, value):
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


FAULTS = {
    "reused_too_early": lambda: mock.patch.object(copies, "can_share", _shares_in_any_order),
    "short_key": lambda: mock.patch.object(Builder, "once", _once_by_a_short_key),
    "merged_reads": lambda: mock.patch.object(private, "without_merged_reads", contextlib.nullcontext),
    "unnoticed_changes": lambda: mock.patch.object(guards.Guards, "changed", lambda _: None),
    "unjoined_containers": lambda: mock.patch.object(Branch, "_parts", _only_variables),
    "trusted_strides": lambda: _in_all([memory, check], "make_contiguous", lambda parameter: parameter),
    "hidden_from_gradients": lambda: mock.patch.object(private, "is_recording", lambda: False),
    "no_lock": lambda: mock.patch.object(private, "taking_turns", contextlib.nullcontext),
}
