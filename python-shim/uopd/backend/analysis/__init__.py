"""One reading of a kernel and of the device, which all that stands above shares.

chip         what the daemon reports of its device
axes         how an index moves along each axis
divisions    simpler divisions by a symbolic size
numbers      the range of a value, and a fence against tinygrad's simplifier
factors      a product as two operands
comparisons  the floats whose last bits matter
kernel       a kernel's stores, axes, reductions and reads
windows      the sliding windows of a convolution's gradient
contraction  the matrix products in a kernel
"""
