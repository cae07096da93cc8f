"""Maps a step that was written for one caller over several, as `vmap` would.

Each caller is a *row*. Weights are shared, and every other buffer has a *home* with room for each
row. A kernel gains an axis of rows, and reaches only its own row's part of a home, so rows cannot
mix. A matrix-vector product thus becomes a matmul, and the usual passes then schedule it.

launches    a step's kernels, each with the bytes that it takes
positions   state that is touched only up to an integer, and so can lie in pages
homes       where a row's bytes are: side by side, in a slot, or in pages
kernels     one kernel, for all rows
pool        which state lies in pages, and how much there is room for
steps       a whole step, for all rows
"""
