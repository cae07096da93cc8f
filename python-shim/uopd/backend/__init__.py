"""The tinygrad device UOPD. docs/tinygrad.md says how to use it.

device      sessions, memory and single calls
renderer    what tinygrad may ask of each kind of device
text        linearized UOps to program text
schedule    each kernel's schedule, chosen among:
              schedule_rows   reductions on a GPU
              tiles           matrix products on a GPU, with tile_*
              schedule_cpu    the CPU's, with gang and gang_panels
fusion      fewer dependent kernels in a capture, and with fusion_pairs fewer passes over memory;
              fusion_body has what they share
indices     simpler divisions by a symbolic size
coalesce    wide loads and stores
capture     a TinyJit capture as plain data
graph       its replay from stored batches
rules       a quick start for tinygrad's rewrite rules
patches     every change that the shim makes to tinygrad

tinygrad's compile processes come here by unpickling a renderer, and so get the patches too.
"""

import uopd_finder  # noqa: F401
from uopd.backend import patches

patches.apply()
