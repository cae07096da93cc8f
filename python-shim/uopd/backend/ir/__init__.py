"""What schedules build their programs from.

Instructions:

values      a program, its instructions, and indices as sums of terms
builder     adds instructions, each once, and joins neighbouring accesses
arithmetic  one set of bits for each elementwise op
expression  evaluates the elementwise parts of a kernel, at several points at once
grid        from the numbers of blocks and threads to the points of a kernel's axes

Tiles:

layout      linear layouts: which thread, register and cell holds each element
tile        tiles in registers and in local memory
waves       a block whose waves each multiply a part of its tile
warpgroups  a block of warpgroups, which may be persistent
simd        a block on a CPU
pipeline    the one pipelined loop
operand     its loaders, through local memory or by TMA; register_loaders has those that use neither
mma         the one multiply-accumulate
epilogue    from a tile of sums to a kernel's stores

Attention:

softmax         the one online softmax
scores          evaluates what follows from a score, without rounding
block_mask      skips the keys that a mask hides
attention_rows  a GPU thread's rows, from their scores to their stores

Quantised weights:

fields      bit fields in words that are loaded whole
dequantise  takes a weight's expression apart into codes and scales
codes       makes floats of those codes
simd_codes  does both as suits a CPU
"""
