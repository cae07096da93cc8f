"""The tinygrad device UOPD, which is a small compiler. docs/compiler.md describes it.

Each of these uses only those above it.

settings   the shim's switches
disk       keeps results for later processes
analysis   one reading of a kernel, and of the device
ir         typed instructions and tiles
emit       from those, or from tinygrad's UOps, to the wire
schedules  each offers candidates for a kernel, and the cheapest wins
regions    fuses across kernels, and splits within them
renderer   what tinygrad may ask of each kind of device
compiler   the passes, in order
runtime    the device, its memory, and replays
rules      a quick start for tinygrad's rewrite rules
shortcuts  around work that tinygrad repeats at each call
templates  schedule a small graph as one of its form was before
patches    every change that the shim makes to tinygrad

tinygrad's compile processes come here by unpickling a renderer, and so get the patches too.
"""

import uopd_finder  # noqa: F401
from uopd.backend import patches

patches.apply()
