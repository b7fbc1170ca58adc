"""What each ATen operator means, by its name without the overload.

An operator that is in none of these tables is broken up by PyTorch's own decomposition, if it has one.
"""

from exporters.tracing.rules import (  # noqa: F401
    elementwise,
    indexing,
    normalisation,
    ordering,
    reductions,
    resizing,
    spatial,
    structure,
)
from exporters.tracing.rules.tables import REFUSALS, REWRITES, RULES

__all__ = ["REFUSALS", "REWRITES", "RULES"]
