"""Each schedule offers candidates for a kernel, and the cheapest wins.

choice   lists the schedules of each kind of device
ranking  the one comparison
cost     what a schedule offers, and the common parts of a cost
plain    leaves a kernel as it is, or to tinygrad
scatter  masked sums that are scatters
serial   redoes some lines of a matmul, a term at a time

On a GPU:

matmul            the matmul's algorithm; the modules matmul_* give it blocks, and cost them
matmul_direct     the block for quantised weights times a few rows
attention         attention's algorithm; the modules attention_* give it blocks
decode_attention  attention from a few rows to many keys; decode_attention_mma has steps on mma
gemv              a few rows times weights that are read once
reduce            reductions whose threads share a result
norm              rows that are reduced, and then stored whole
elementwise       kernels that give each thread a few results

On a CPU:

simd            most kernels, in the ways that simd_layout describes
simd_matmul     matmuls and convolutions
simd_gemv       quantised weights, for a token or a prompt
simd_attention  attention
"""
