"""Makes one program of a norm or a softmax, whose statistics nothing else reads:

    m = mean(x)
    s = deviation(x, m)       becomes        y = norm(x)
    y = (x - m) / s

The statistics are moved and not copied, and each is rounded as if it had been stored.
"""

from __future__ import annotations

import functools

from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import UnsupportedError, nests_safely
from uopd.backend.regions.body import Body, body_of, inlined
from uopd.backend.regions.flow import Flow
from uopd.backend.regions.pairs import reduces_rows, takes_all_apart
from uopd.backend.regions.parts import Callee, Planned, calls_of, unless_refused, written
from uopd.backend.schedules import norm
from uopd.backend.settings import applied
from uopd.backend.workers import Shared

MANY_ROWS = 64  # with fewer, `fusion` first gets to compute the statistics where they are used

Statistic = tuple[UOp, tuple[int, ...]]  # a kernel, and the norm's slot for each of its own


def joined(flow: Flow, least_rows: int, renderer: Renderer, chip: Chip) -> Flow:
    replacements: dict[int, list[UOp]] = {}
    for number, call in enumerate(flow.calls):
        body = flow.body(number)
        is_elementwise = body and not body.reductions
        makers = statistics_of(flow, number, least_rows, chip) if is_elementwise else []
        statistics = tuple(
            (each.src[0], tuple(map(call.src[1:].index, each.src[1:])))
            for each in (flow.calls[maker] for maker in makers)
        )
        if makers and (callee := callee_of(call.src[0], statistics, renderer, chip)):
            applied["norm"] += 1
            replacements |= {maker: [] for maker in makers}
            replacements[number] = calls_of([callee], call, dict(enumerate(call.src[1:])))
    return flow.replaced(replacements)


def statistics_of(flow: Flow, number: int, least_rows: int, chip: Chip) -> list[int]:
    """Lists, from the last to the first, the calls that reduce rows for this one alone."""
    call, found = flow.calls[number], list[int]()
    makers = (each for each in map(flow.maker, call.src[1:]) if each is not None and each < number)
    for maker in sorted(makers, reverse=True):
        body, earlier = flow.body(maker), flow.calls[maker]
        if (
            body
            and body.reductions
            and chip.pays(body.results, least_rows)
            and reduces_rows(body, chip)
            and {*flow.readers(maker)} <= {number, *found}
            and takes_all_apart(call, earlier, flow)
            and not any(flow.changes(each, maker, number) for each in earlier.src[1:])
        ):
            found.append(maker)
    return found


@Shared
def callee_of(
    ast: UOp, statistics: tuple[Statistic, ...], renderer: Renderer, chip: Chip
) -> Callee | None:
    def attempt() -> Callee:
        body = body_of(ast)
        for kernel, slots in statistics:
            body = with_statistic(body, body_of(kernel), slots)
        assert body
        plan = norm.plan_of(body, chip)
        write = functools.partial(norm.write, body, plan)
        return written(Planned("norm", plan.work, (*body.axes,), len(statistics), write), renderer)

    return unless_refused(attempt, "no norm")


def with_statistic(body: Body | None, statistic: Body | None, slots: tuple[int, ...]) -> Body:
    assert body and statistic
    values = inlined(body, slots[statistic.target.src[0].arg.slot], statistic, slots)
    whole = Body.of(body.sink.substitute(values, walk=True)) if values else None
    if whole is None or not all(map(nests_safely, whole.reductions)):
        raise UnsupportedError("a statistic cannot be computed within it")
    return whole
