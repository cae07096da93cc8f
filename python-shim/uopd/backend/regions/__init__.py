"""Rewrites that fuse across tinygrad's kernels, and split within them, into what a schedule takes.

body              a kernel as an expression, and one such computed inside another
parts             kernels that replace another, and the scratch between them
flow              which calls write and read each buffer
splitting         the splits that always pay: concatenations and nested reductions
costed_splits     the search among the splits that pay only at some sizes
split_k           a long reduction, shared among workgroups
shared_work       values that many results share, stored first
operand_copies    a matmul's operands, copied to plain matrices first
staged_matmuls    matmuls on wgmma whose operands are computed, or cut into pieces
padding           the NaNs of a convolution's padding, where that is left out
experts           rows, grouped by the weights that they chose
lookups           weights from a table, moved into their readers
masked_matmuls    matmuls whose terms are masked
channels          private buffers, laid out with their channels last
layouts           results stored in the layout that their reader wants
hoisting          copies of weights, moved ahead so that nothing waits for them
scores            attention's scores, found among the kernels and inlined into their readers
attention         the plan that keeps a group of scores out of memory
attention_parts   a schedule for each attention pass, and the small kernels around it
block_masks       the tiles of scores that a mask hides or leaves alone
gradients         less work for the passes of attention's gradients
chunking          vast scores, computed a chunk at a time
common_sums       sums that several kernels take alike, stored first
repeats           kernels that compute what an earlier one did
norms             a norm or a softmax and its statistics, in one program
pairs             two reductions of the same rows, in one kernel
fusion            small results, computed where they are used
"""
