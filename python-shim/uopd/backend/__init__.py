"""The tinygrad device UOPD. docs/tinygrad.md says how to use it.

device      sessions, memory and single calls
renderer    what tinygrad may ask of each kind of device
text        linearized UOps to program text
schedule    each kernel's schedule
coalesce    wide loads and stores
capture     a TinyJit capture as plain data
graph       its replay from stored batches
patches     every change that the shim makes to tinygrad

tinygrad's compile processes come here by unpickling a renderer, and so get the patches too.
"""

import uopd_finder  # noqa: F401
from uopd.backend import patches

patches.apply()
