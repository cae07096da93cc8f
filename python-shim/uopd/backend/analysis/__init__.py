"""Facts about a kernel and about the device, shared by the schedules and the rewrites.

chip         what the daemon reports of its device
axes         how an index moves along each axis
numbers      the range of a value, and a fence against tinygrad's simplifier
factors      a product as two operands
bfloat16s    a float as a sum of bfloat16 pieces
divisions    simpler divisions by a symbolic size
wraps        modulos that never wrap, and indices evaluated at every point
merging      one axis for two, where that adds no division
masked_sums  shorter sums, where a mask lets few terms through
kernel       a kernel's stores, axes, reductions and reads
comparisons  the floats whose last bits matter
boxes        whether a condition holds anywhere in a box of indices
windows      the sliding windows of a convolution
scatters     the sums that are scatters
matmul       the matmuls in a kernel
matrices     the operands that are plain matrices
gemv         the GEMVs in a kernel
packing      an order for the terms of a quantised matmul
attention    a kernel as an attention pass, with its online softmax
masks        the masks between attention's scores and its weights
"""
