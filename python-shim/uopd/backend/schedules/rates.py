"""What each kind of work costs on each architecture. `python -m scripts.bench.fit` prints a row."""

from __future__ import annotations

from typing import NamedTuple


class Rates(NamedTuple):
    """All are for one workgroup. The defaults serve the cards that nobody has fitted yet."""

    matrix_share: float = 0.9  # of the chip's multiply-adds in a cycle, that programs reach
    vector_share: float = 1
    near_bytes: float = 128  # read in a cycle from local memory, or from its own cache
    fetched_bytes: float = 56  # from the chip's cache
    written_bytes: float = 12
    trip_cycles: float = 600
    barrier_cycles: float = 220
    # Times that overlap are raised to this power and summed: 1 would add them, and a large power
    # would take the longest.
    overlap: float = 4


FITTED = {
    "sm_90": Rates(
        matrix_share=0.848,
        vector_share=1,
        near_bytes=169,
        fetched_bytes=46.3,
        written_bytes=17.9,
        trip_cycles=865,
        barrier_cycles=194,
        overlap=4.24,
    ),
}
