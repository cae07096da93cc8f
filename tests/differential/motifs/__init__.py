"""The pieces that random programs are composed of.

Each motif takes operands that earlier ones made, where their shapes fit, and most have variants
that nearly match what a rewrite looks for. The references for gradients are written out by hand.
"""

from importlib import import_module

from differential.program import Program

__all__ = ["Program"]

# The order in which motifs register decides which program a seed gives.
for kind in "products", "reductions", "comparisons", "softmaxes", "windows":
    import_module(f"{__name__}.{kind}")
