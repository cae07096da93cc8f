"""The tinygrad device UOPD, which is a small compiler. docs/compiler.md describes it.

Each of these uses only those above it.

settings    the shim's switches
disk        keeps results for later processes
workers     shares slow work among processes
runs        remembers what became of a whole run
analysis    reads a kernel: what it computes, and how it moves through memory
ir          typed instructions, tiles, pipelines and loaders
emit        writes those, or tinygrad's UOps, as program text
schedules   each offers candidates for a kernel, and the cheapest wins
regions     fuses across kernels, and splits within them
callers     maps a step's kernels over several callers
renderer    says what tinygrad may ask of each kind of device
compiler    the passes, in order
connection  a session with a daemon, and the programs loaded into it
tinygrad    the device and the patches; all may use its modules `private` and `forms`

tinygrad's compile processes come here by unpickling a renderer, and so get the patches too.
"""

import uopd_finder  # noqa: F401
from uopd.backend.tinygrad import patches

patches.apply()
