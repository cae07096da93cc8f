"""Tries the ways to split a kernel that pay only at some sizes, and takes the cheapest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from uopd.backend.analysis.axes import points
from uopd.backend.analysis.bfloat16s import LONGEST_SUM, PIECE
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel
from uopd.backend.analysis.matmul import Contraction, contraction_of, is_contraction
from uopd.backend.analysis.numbers import FLOAT
from uopd.backend.regions import float32_matmuls, masked_matmuls, operand_copies, split_k
from uopd.backend.regions.parts import Part, Scratch, Way, cycles_of
from uopd.backend.regions.shared_work import with_a_factor_stored, with_window_work_stored
from uopd.backend.regions.splitting import cut
from uopd.backend.schedules import cost, ranking
from uopd.backend.schedules.matmul_waves import matrix_unit

DOUBT = 0.1  # of the cost of a split
SLOW_CYCLES = 16_000  # from here on it pays to cost other ways


def cheapest(kernel: Kernel, scratch: Scratch, chip: Chip) -> Way:
    return Search(scratch, chip).cheapest(kernel)


class Search:
    def __init__(self, scratch: Scratch, chip: Chip) -> None:
        self.scratch, self.chip = scratch, chip

    def way(self, parts: Sequence[Part], *names: str) -> Way:
        return Way(names, parts, cycles_of(parts, self.chip) * (1 + DOUBT * (len(parts) > 1)))

    def chain(self, ways: Iterable[Way], *names: str) -> Way:
        """Gives one that takes them in turn."""
        parts: list[Part] = []
        for way in ways:
            parts, names = [*parts, *way.parts], (*names, *way.names)
        return self.way(parts, *names)

    def best(self, *ways: Way) -> Way:
        return ranking.best(ways, self.chip)

    def cheapest(self, kernel: Kernel) -> Way:
        whole, chip = self.way([kernel]), self.chip
        contraction = contraction_of(kernel) if is_contraction(kernel) else None
        if contraction and any(matmul.exposed for matmul in contraction.matmuls):
            return self.best(self.arranged(kernel), self.with_masks_checked(kernel, contraction))
        if not chip.is_gpu:
            return whole
        if contraction is None or not matrix_unit(PIECE, chip):
            return self.arranged(kernel)
        if contraction.dtype is not FLOAT and self.is_too_long(contraction):
            return self.in_short_sums(contraction)
        if not chip.pays(whole.cycles, SLOW_CYCLES):
            return whole
        if staged := float32_matmuls.dequantising(contraction, self.scratch, chip):
            return self.best(whole, self.way(staged, "wgmma"))
        plain = self.arranged(kernel)
        if contraction.dtype is not FLOAT or not chip.pays(plain.cycles, 2 * SLOW_CYCLES):
            return plain
        if self.is_too_long(contraction):
            return self.best(plain, self.in_short_sums(contraction))
        in_pieces = self.arranged(float32_matmuls.in_pieces(contraction, chip))
        return self.best(plain, self.chain([in_pieces], "pieces"))

    def is_too_long(self, contraction: Contraction) -> bool:
        """Whether the matrix units would sum a float32 product with less than its precision."""
        wide = (each for each in contraction.matmuls if each.dtype is FLOAT)
        return not self.chip.allows_tf32 and any(points(each.k) > LONGEST_SUM for each in wide)

    def in_short_sums(self, contraction: Contraction) -> Way:
        kernel = masked_matmuls.with_masked_operands(contraction)
        longest = max(kernel.reductions, key=lambda each: points(each.src[1:]))
        kernels = split_k.no_longer_than(LONGEST_SUM, kernel, longest, self.scratch)
        return self.chain(map(self.cheapest, kernels), "split-k")

    def with_masks_checked(self, kernel: Kernel, contraction: Contraction) -> Way:
        """A product with company, or one that is added in place, is stored first."""
        in_place = any(read.src[0] is kernel.target.src[0] for read in kernel.reads)
        if in_place or len(contraction.matmuls) > 1:
            kernel = Kernel(contraction.store.end(*contraction.store.ranges).sink())
            first = next(each for each in contraction.matmuls if each.exposed).reduction
            return self.chain(map(self.cheapest, cut(kernel, first, self.scratch)))
        before, matmul, after = masked_matmuls.checked(contraction, self.scratch, self.chip)
        return self.chain([self.way(before), self.cheapest(matmul), self.way(after)], "masks")

    def arranged(self, kernel: Kernel) -> Way:
        """Gives it with copies of its operands, and in parts, as far as each pays."""
        scratch, chip, whole = self.scratch, self.chip, self.way([kernel])
        if not chip.is_gpu or not chip.pays(whole.cycles, SLOW_CYCLES):
            return whole
        copying = (self.way(way, name) for name, way in operand_copies.ways(kernel, scratch, chip))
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


def last_of(way: Way) -> Kernel:
    assert isinstance(way.parts[-1], Kernel)
    return way.parts[-1]
