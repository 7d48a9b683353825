"""Passes over a Program. Each keeps its meaning, and knows nothing of the operators that it came from."""

from msrl.engine.ir import Program
from msrl.engine.passes.bands import form_bands
from msrl.engine.passes.copies import forward_copies, overwrite_dead_inputs, remove_dead_stores
from msrl.engine.passes.fusion import fuse, keep_in_registers


def optimize(program: Program, threads: int) -> None:
    remove_dead_stores(program)
    forward_copies(program)
    fuse(program)
    keep_in_registers(program)
    overwrite_dead_inputs(program)
    if threads > 1:
        form_bands(program, threads)
