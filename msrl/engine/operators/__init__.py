"""Rules that write MindSpore's operators in the engine's few forms. Importing a module fills the table."""

from msrl.engine.operators import (
    activations,
    collectives,
    effects,
    elementwise,
    indexing,
    layers,
    reductions,
    shapes,
)
from msrl.engine.operators.table import RULES, lower_operator

__all__ = [
    "RULES", "activations", "collectives", "effects", "elementwise", "indexing", "layers", "lower_operator",
    "reductions", "shapes",
]  # fmt: skip
