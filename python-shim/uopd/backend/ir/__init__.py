"""What schedules build their programs from: typed instructions, and tiles of them.

values      a program, its instructions, and indices as sums of terms
builder     adds instructions, each once, and joins neighbouring accesses
arithmetic  one set of bits for each elementwise op
expression  the elementwise parts of a tinygrad kernel, at several points at once
layout      which thread, register and cell holds each element of a tile
tile        tiles, and what is done with them: map, product, reduce, and loops that carry them
grid        from the numbers of blocks and threads to the points of a kernel's axes
block       a block's place in the output, and the loads and stores of its tiles
"""
