"""Rules that write MindSpore's operators in the engine's few forms. Importing a module fills the table."""

from msrl.engine.operators import (  # noqa: F401
    activations,
    collectives,
    convolution,
    effects,
    elementwise,
    indexing,
    layers,
    normalization,
    pooling,
    recurrent,
    reductions,
    shapes,
)
from msrl.engine.operators.table import RULES, lower_operator

__all__ = ["RULES", "lower_operator"]
