"""Offers to leave a small kernel as it is, and estimates the cost of tinygrad's own schedule."""

from __future__ import annotations

from collections.abc import Iterator

from uopd.backend.analysis.axes import densest
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.schedules import cost
from uopd.backend.schedules.cost import COSTLY, Candidate, Work

LEAST_WORK = 64  # terms, below which a CPU's plain loops are as quick as anything
UNROLLED = 0.6  # what tinygrad's unrolling leaves of their cost
BLIND = 2  # how much slower tinygrad is on a GPU, where it lays threads with no regard for memory


def candidates(kernel: Kernel, chip: Chip) -> Iterator[Candidate]:
    """Offers a small kernel unchanged, since the worker packs blocks of one thread into waves."""
    if not chip.is_gpu:
        if kernel.work < LEAST_WORK:
            yield Candidate("flat", cost.on_cores(chip, 0), lambda: kernel.sink)
    elif kernel.results <= chip.threads and not (kernel.reductions or kernel.reads_other_results):
        yield Candidate("flat", in_threads(kernel, chip), lambda: kernel.sink)


def in_threads(kernel: Kernel, chip: Chip) -> Work:
    """Returns the work on a GPU if each thread takes one result."""
    return cost.of_threads(kernel, chip, {}, along=densest(kernel.target))


def of_tinygrad(kernel: Kernel, chip: Chip) -> Work:
    """Returns the kernel's work under tinygrad's own schedule."""
    if chip.is_gpu:
        work = in_threads(kernel, chip)
        return work._replace(phases=work.phases * BLIND)
    slow = sum(COSTLY.get(uop.op, 0) * kernel.terms(uop) for uop in kernel.nodes)
    loads = sum(map(kernel.terms, kernel.accesses))
    return cost.on_cores(chip, UNROLLED * (loads + slow) * kernel.results / chip.workgroups)
