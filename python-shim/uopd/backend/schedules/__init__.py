"""Each schedule offers candidates for a kernel, and the cheapest wins.

choice        the schedules of each kind of device
ranking       the one comparison
cost          what a schedule offers, and the common parts of a cost
plain         kernels left as they are, or to tinygrad
scatter       masked sums that are scatters
elements      kernels on a GPU that give each thread a few results
rows          reductions on a GPU
streams       products of weights with a few rows, on a GPU
tiles         contractions on a GPU, costed by tile_cost
product       those of plain matrices, which the device stages
gangs         kernels on a CPU, built from gang
panels        contractions on a CPU
packed_gangs  products of packed weights on a CPU

The others take what regions/ has redrawn: prompts and serial a product, and the rest a sweep.
"""
