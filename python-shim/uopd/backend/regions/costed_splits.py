"""Tries the ways to split a kernel that pay only at some sizes, and takes the cheapest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tinygrad.dtype import dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import points, reads_of
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.gemv import gemv_of
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import (
    Contraction,
    Matmul,
    contraction_of,
    is_contraction,
    outer_reductions,
)
from uopd.backend.regions import experts, masked_matmuls, operand_copies, split_k, staged_matmuls
from uopd.backend.regions.parts import Part, Scratch, Way, built, cycles_of, least_cycles
from uopd.backend.regions.shared_work import (
    with_a_factor_stored,
    with_an_index_stored,
    with_window_work_stored,
)
from uopd.backend.regions.splitting import cut, splits_of
from uopd.backend.schedules import cost, ranking
from uopd.backend.schedules.matmul_common import LONGEST_SUM, is_too_long

DOUBT = 0.1  # the fraction that is added to a split's estimate, so that a near tie stays whole
MOST_MATMULS, MOST_REDUCTIONS = 5, 32  # in one kernel
SLOW_CYCLES = 16_000  # for a kernel that takes this long, it pays to cost other ways


def cheapest(kernel: Kernel, scratch: Scratch, chip: Chip) -> Way:
    return Search(scratch, chip).cheapest(kernel)


def cycles(calls: Iterable[UOp], renderer: Renderer, chip: Chip) -> float:
    """Estimates calls, each in its cheapest way. Asking for many at once shares out the work."""
    asts = [call.src[0] for call in calls]
    return sum(each.cycles for each in splits_of(asts, cheapest, renderer, chip))


class Search:
    def __init__(self, scratch: Scratch, chip: Chip) -> None:
        self.scratch, self.chip = scratch, chip

    def way(self, parts: Sequence[Part], *names: str) -> Way:
        cycles = cycles_of(parts, self.chip)
        if len(parts) > 1:
            cycles *= 1 + DOUBT
        return Way(names, parts, cycles)

    def chain(self, ways: Iterable[Way], *names: str) -> Way:
        """Returns a way that takes the given ways in turn."""
        parts: list[Part] = []
        for way in ways:
            parts += way.parts
            names += way.names
        return self.way(parts, *names)

    def best(self, *ways: Way) -> Way:
        return ranking.best(ways, self.chip)

    def cheapest(self, kernel: Kernel) -> Way:
        chip = self.chip
        if kernels := with_an_index_stored(kernel, self.scratch):
            return self.chain(map(self.cheapest, kernels), "indices")
        if surplus := surplus_reductions(kernel):
            return self.chain(map(self.cheapest, cut(kernel, surplus, self.scratch)), "singles")
        whole = self.way([kernel])
        contraction = contraction_of(kernel) if is_contraction(kernel) else None
        if contraction and any(matmul.exposed for matmul in contraction.matmuls):
            return self.best(self.arranged(kernel), self.with_masks_checked(kernel, contraction))
        if not chip.is_gpu:
            return whole
        if contraction is None:
            grouped = (
                self.way(parts, "experts") for parts in experts.ways(kernel, self.scratch, chip)
            )
            return self.best(self.arranged(kernel), *grouped)
        if is_too_long(contraction, chip):
            return self.with_split_k(contraction)
        if not chip.pays(whole.cycles, SLOW_CYCLES):
            return whole
        ways = [self.arranged(kernel)]
        ways += self.staged(contraction, ways[0].cycles)
        if len(contraction.matmuls) > 1:
            ways.append(self.with_one_stored(contraction, contraction.matmuls[0], "singles"))
        return self.best(*ways)

    def staged(self, contraction: Contraction, to_beat: float) -> Iterator[Way]:
        """Yields the ways on wgmma that could be the cheapest, or all if a test is to choose."""
        chip = self.chip
        offers = staged_matmuls.ways(contraction, self.scratch, chip)
        for name, parts in sorted(offers, key=lambda offer: least_cycles(offer[1], chip)):
            if chip.force or least_cycles(parts, chip) <= to_beat:
                way = self.way(built(parts), name)
                to_beat = min(to_beat, way.cycles)
                yield way

    def with_one_stored(self, contraction: Contraction, matmul: Matmul, *names: str) -> Way:
        kernel = Kernel(contraction.store.end(*contraction.store.ranges).sink())
        return self.chain(map(self.cheapest, cut(kernel, [matmul.reduction], self.scratch)), *names)

    def with_split_k(self, contraction: Contraction) -> Way:
        """Splits the longest k into parts that the matrix units sum precisely enough."""
        kernel = masked_matmuls.with_masked_operands(contraction)
        longest = max(kernel.reductions, key=lambda each: points(each.src[1:]))
        kernels = split_k.no_longer_than(LONGEST_SUM, kernel, longest, self.scratch)
        return self.chain(map(self.cheapest, kernels), "split-k")

    def with_masks_checked(self, kernel: Kernel, contraction: Contraction) -> Way:
        """Returns a way for a contraction in which one operand's mask must keep out the other's
        infinities. A matmul that is one of several, or is added in place, is stored first."""
        in_place = any(read.src[0] is kernel.target.src[0] for read in kernel.reads)
        if in_place or len(contraction.matmuls) > 1:
            first = next(each for each in contraction.matmuls if each.exposed)
            return self.with_one_stored(contraction, first)
        before, matmul, after = masked_matmuls.checked(contraction, self.scratch, self.chip)
        return self.chain([self.way(before), self.cheapest(matmul), self.way(after)], "masks")

    def arranged(self, kernel: Kernel) -> Way:
        """Returns the kernel with its operands copied, its shared work stored and split-K, as far
        as each of those pays."""
        scratch, chip = self.scratch, self.chip
        whole = self.way([kernel])
        if not chip.is_gpu or not chip.pays(whole.cycles, SLOW_CYCLES):
            return whole
        copying = [self.way(way, name) for name, way in operand_copies.ways(kernel, scratch, chip)]
        inputs_first = operand_copies.with_inputs_copied(kernel, scratch)
        copying += (self.way(way, "inputs") for way in inputs_first)
        ways = [self.best(whole, *copying)]
        last = last_of(ways[0])
        slow = max(3 * cost.of_memory(last, chip), SLOW_CYCLES)
        if not chip.pays(self.way([last]).cycles, slow):
            return ways[0]
        for name, rule in (
            ("activations", with_window_work_stored),
            ("factors", with_a_factor_stored),
            ("split-k", lambda kernel, scratch: split_k.in_parts(kernel, scratch, chip)),
        ):
            ways += [
                self.way([*way.parts[:-1], *kernels], *way.names, name)
                for way in ways
                for kernels in rule(last_of(way), scratch)
            ]
        return self.best(*ways)


def surplus_reductions(kernel: Kernel) -> list[UOp]:
    """Returns the first of a kernel's reductions, if it has more than its schedules can hold."""
    if len(kernel.reductions) <= MOST_MATMULS:
        return []
    most = MOST_MATMULS if is_contraction(kernel) or gemv_of(kernel) else MOST_REDUCTIONS
    outer = outer_reductions(kernel.stores[0])
    return [each for each in outer if reads_of(each) and each.dtype not in dtypes.weaks][:-most]


def last_of(way: Way) -> Kernel:
    assert isinstance(way.parts[-1], Kernel)
    return way.parts[-1]
