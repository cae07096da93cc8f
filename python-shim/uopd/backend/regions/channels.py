"""Lays private buffers out with their channels last, which is how a matmul wants to read them.

tinygrad keeps an image as [batch, channel, pixel]. As [batch, pixel, channel], a 1x1 convolution is
a matmul of plain matrices, and a larger one reads the same matrix a few lines further on. Heads
move likewise, between attention and the projection that follows it.

A move is one permutation of a buffer's elements, applied to every access. So it changes no value,
and can only be a bad guess. Buffers that meet in a kernel move together, if that costs less.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.axes import (
    in_memory_order,
    is_fixed,
    points,
    size,
    spacing,
    stride_of,
)
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import read_kernel
from uopd.backend.analysis.matmul import contraction_of, is_contraction
from uopd.backend.analysis.windows import divided
from uopd.backend.regions import attention, costed_splits
from uopd.backend.regions.body import Body, body_of
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.parts import Callee, callee_of, calls_of, kernel_of
from uopd.backend.regions.scores import Group
from uopd.backend.settings import applied
from uopd.backend.workers import Shared

LEAST_CHANNELS = 8  # with fewer, an axis is more likely a window's


class Move(NamedTuple):
    """Takes a digit of the index, which has a `size`, from one stride to a smaller one."""

    size: int
    old: int
    new: int

    def of(self, index: UOp) -> UOp:
        gate = index.get_valid()
        above, below = divided(index.get_idx(), self.old, gate)
        between, last = (below // self.new, below % self.new) if self.new > 1 else (below, 0)
        outer, digit = above // self.size, above % self.size
        moved = (outer * self.old + between * self.new) * self.size + digit * self.new + last
        return moved.valid(gate)


def channels_last(
    flow: Flow, large: set[int], attentions: Sequence[Group], renderer: Renderer, chip: Chip
) -> Flow:
    """Looks for moves that suit the `large` calls, and leave each attention its plan."""
    in_attention = {number for group in attentions for number in group.calls}
    moved = with_best_moves(flow, large, in_attention, set(), renderer, chip)
    attention.plan_ahead(moved, attentions, renderer, chip)
    spoilt = [each for each in attentions if not attention.has_plan(moved, each, renderer, chip)]
    fixed = {number for group in spoilt for number in group.calls}
    return with_best_moves(flow, large, in_attention, fixed, renderer, chip) if fixed else moved


def with_best_moves(
    flow: Flow,
    large: set[int],
    in_attention: set[int],
    fixed: set[int],
    renderer: Renderer,
    chip: Chip,
) -> Flow:
    """Calls that are `in_attention` will be replaced, and are taken to cost the same either way.
    Those that are `fixed` must stay as they are."""
    moves: dict[UOp, Move] = {}
    numbers = sorted(large - in_attention)
    wishes_by_operand.ahead(((flow.calls[n].src[0],) for n in numbers), "choosing layouts")
    for number in numbers:
        for buffer, move in wishes(flow, number):
            if is_movable(flow, buffer, move):
                moves.setdefault(buffer, move)
    options = with_moves(flow, [*groups(flow, moves)])

    def cycles(option: Mapping[int, UOp], calls: Mapping[int, UOp] | Sequence[UOp]) -> float:
        costed = (calls[number] for number in option.keys() - in_attention)
        return costed_splits.cycles(costed, renderer, chip)

    # All are asked for at once, even the large calls that no move touches and the next pass costs.
    costed = [(flow.calls[n], new[n]) for new in options for n in new.keys() - in_attention]
    others = [flow.calls[n] for n in numbers if chip.has("splitting")]
    costed_splits.cycles(itertools.chain(*costed, others), renderer, chip)
    replacements: dict[int, list[UOp]] = {}
    for new in options:
        is_free = new.keys().isdisjoint(replacements) and new.keys().isdisjoint(fixed)
        if is_free and chip.pays(cycles(new, flow.calls), cycles(new, new)):
            applied["channels"] += 1
            replacements |= {number: [call] for number, call in new.items()}
    return flow.replaced(replacements)


def buffer_of(call: UOp, access: UOp) -> UOp:
    return call.src[1 + access.src[0].arg.slot]


def wishes(flow: Flow, number: int) -> Iterator[tuple[UOp, Move]]:
    """A matmul has wishes only if one operand is weights, which no call of the run makes."""
    call = flow.calls[number]
    for own, other, moves in wishes_by_operand(call.src[0]):
        image, weights = buffer_of(call, own), buffer_of(call, other)
        is_image = flow.maker(image) is not None or image.max_numel() > weights.max_numel()
        if is_image and flow.maker(weights) is None:
            yield from ((buffer_of(call, access), move) for access, move in moves)


@Shared
def wishes_by_operand(ast: UOp) -> list[tuple[UOp, UOp, list[tuple[UOp, Move]]]]:
    """Gives each operand, the other one, and what would suit the matmul if that were weights: to
    read its terms side by side, and to store its results along the weights' own axis."""
    kernel, found = read_kernel(ast), []
    if kernel is None or not is_contraction(kernel):
        return []
    whole = contraction_of(kernel)
    for matmul in whole.matmuls:
        sides = whole.n, whole.m
        for own, other, side in zip(matmul.operands, matmul.operands[::-1], sides, strict=True):
            wanted = (own.main, matmul.k), (whole.store.src[0], side)
            moves = [(each, move) for each, axes in wanted if (move := gathering(each, axes))]
            found.append((own.main, other.main, moves))
    return found


def gathering(access: UOp, axes: tuple[UOp, ...]) -> Move | None:
    """Gives the move that brings the first of the axes that lies apart next to those before it,
    or None if they all lie side by side."""
    if stride_of(access, in_memory_order(axes, access)) == 1:
        return None
    long = [axis for axis in axes if is_fixed(axis) and size(axis) >= LEAST_CHANNELS]
    long = list(in_memory_order(long, access))
    for count, axis in enumerate(long):
        stride = stride_of(access, (axis,))
        if stride != points(long[:count]):
            return Move(size(axis), stride, points(long[:count])) if stride else None
    return None


def is_movable(flow: Flow, buffer: UOp, move: Move) -> bool:
    """Says whether the move is a permutation of the buffer, and all accesses to that are known.
    Several kernels may each write a part, as those of a concatenation do."""
    if move.old % move.new or buffer.max_numel() % (move.old * move.size):
        return False
    if not flow.is_internal(buffer) or not all(map(flow.body, flow.users[buffer])):
        return False
    return not flow.reads(flow.users[buffer][0], buffer)  # or it brings contents from before


def groups(flow: Flow, wished: Mapping[UOp, Move]) -> Iterator[dict[UOp, Move]]:
    """Gathers the buffers that meet in kernels. One with no wish of its own follows another that a
    kernel goes through in step with it."""
    seen: set[UOp] = set()
    for first in wished:
        if first in seen:
            continue
        group, queue = {first: wished[first]}, [first]
        seen.add(first)
        for buffer in queue:
            for other, is_in_step in neighbours(flow, buffer, group[buffer]):
                follows = is_in_step and is_movable(flow, other, group[buffer])
                if other not in seen and (other in wished or follows):
                    group[other] = wished.get(other, group[buffer])
                    seen.add(other)
                    queue.append(other)
        yield group


def neighbours(flow: Flow, buffer: UOp, move: Move) -> Iterator[tuple[UOp, bool]]:
    for number in flow.users[buffer]:
        body, call = flow.body(number), flow.calls[number]
        assert body
        own = [access for access in body.accesses if buffer_of(call, access) is buffer]
        for access in body.accesses:
            other = buffer_of(call, access)
            is_alike = other.max_numel() == buffer.max_numel()
            yield other, is_alike and any(in_step(access, each, move) for each in own)


def in_step(left: UOp, right: UOp, move: Move) -> bool:
    shared = (spacing(left, axis) == spacing(right, axis) == move.old for axis in left.ranges)
    return left.src[1] is right.src[1] or any(shared)


def with_moves(flow: Flow, groups: Sequence[Mapping[UOp, Move]]) -> list[dict[int, UOp]]:
    """Returns, for each group, the calls that would replace its users."""

    def task(number: int, group: Mapping[UOp, Move]) -> tuple[UOp, tuple[tuple[int, Move], ...]]:
        ast, *arguments = flow.calls[number].src
        return ast, tuple((at, group[each]) for at, each in enumerate(arguments) if each in group)

    def call_of(number: int, callee: Callee) -> UOp:
        call = flow.calls[number]
        return calls_of([callee], call, dict(enumerate(call.src[1:])))[0]

    tasks = [{n: task(n, group) for each in group for n in flow.users[each]} for group in groups]
    moved.ahead((each for own in tasks for each in own.values()), "moving channels")
    return [{n: call_of(n, moved(*each)) for n, each in own.items()} for own in tasks]


@Shared
def moved(ast: UOp, moves: tuple[tuple[int, Move], ...]) -> Callee:
    body = body_of(ast)
    assert isinstance(body, Body)
    by_slot, new = dict(moves), dict[UOp, UOp]()
    for uop in body.stores[0].toposort():
        new[uop] = uop.replace(src=tuple(new[source] for source in uop.src))
        if uop in body.accesses and (move := by_slot.get(uop.src[0].arg.slot)):
            new[uop] = uop.replace(src=(uop.src[0], move.of(new[uop].src[1])))
    return callee_of(kernel_of(new[body.stores[0]]).sink)
