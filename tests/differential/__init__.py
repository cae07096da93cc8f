"""Random programs on uopd, against NumPy. `make test-differential` runs many of them.

bounded   the reference: float64 values, each with a bound on how far rounding may move it
graph     a program's values, each of which can be built as a Tensor and has its reference
program   composes a program from motifs
motifs    the pieces that programs are composed of
trial     one seed's program, run in each way and compared
"""
