"""The table of operators: tinygrad's, under those of the modules here, which add to and mend them.

To add one, write a function of Tensors in the module for its kind, and mark it with `@operator`.
"""

from uopd.onnx.operators import (
    arithmetic,
    attention,
    indexing,
    normalisation,
    optimisers,
    quantisation,
    recurrent,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
from uopd.onnx.operators.table import Operator, Site, find_operator

__all__ = [
    "Operator",
    "Site",
    "arithmetic",
    "attention",
    "find_operator",
    "indexing",
    "normalisation",
    "optimisers",
    "quantisation",
    "recurrent",
    "sampling",
    "sequences",
    "shapes",
    "signals",
    "windows",
]
