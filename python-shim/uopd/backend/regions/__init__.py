"""Fuses across tinygrad's kernels, and splits within them, into what one schedule can take.

body    a kernel as an expression, and one such computed inside another
pairs   two reductions of the same rows, in one kernel
fusion  small results, computed where they are used
"""
