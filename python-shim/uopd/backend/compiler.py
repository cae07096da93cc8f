"""The compiler's passes, in order.

`reshape` works on all the kernels of a run, and splits and fuses them by the rewrites in regions/.
`compile_kernel` works on one kernel: it simplifies it, chooses a schedule, and writes the program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from tinygrad.codegen import to_program_key
from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.device import Device
from tinygrad.helpers import (
    BEAM,
    DEBUG,
    NOOPT,
    SPEC,
    TRANSCENDENTAL,
    TUPLE_ORDER,
    Context,
    disable_gc,
    getenv,
    to_tuple,
)
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import KernelInfo, Ops, UOp, graph_rewrite
from tinygrad.uop.spec import spec_tensor, type_verify

from uopd.backend import disk
from uopd.backend.analysis.axes import points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import (
    Kernel,
    Sharing,
    UnsupportedError,
    indexed,
    is_plain,
    read_ahead,
    simplified,
)
from uopd.backend.analysis.numbers import FENCING_CHOICES, HIDING_PADDING
from uopd.backend.emit.program import as_program_uop, check_memory, estimates_of
from uopd.backend.ir.values import Program
from uopd.backend.renderer import UOPDRenderer
from uopd.backend.runs import remembered
from uopd.backend.schedules import choice, plain, ranking
from uopd.backend.schedules.cost import Candidate, Work, estimates
from uopd.backend.settings import applied

if TYPE_CHECKING:
    from uopd.backend.regions.flow import Flow

LARGE = 1 << 18  # terms of a reduction, from which on it is worth splitting or fusing
MANY_UOPS = 400  # from which on tinygrad would take quadratic time to sort them by their structure
Lowering = Callable[[UOp, Renderer], UOp]  # tinygrad's, from a sink to a PROGRAM


@dataclass(frozen=True)
class Scheduled(KernelInfo):
    """Keeps the schedule's name with a kernel, while tinygrad lowers it."""

    schedule: str = ""


def chip_of(renderer: Renderer) -> Chip:
    return cast(UOPDRenderer, renderer).chip


def is_hands_off() -> bool:
    """Says whether the user has asked for tinygrad's own kernels, or for its polynomials in place
    of the device's transcendental functions."""
    return bool(NOOPT) or TRANSCENDENTAL >= 2


def is_searching() -> bool:
    return bool(BEAM or getenv("JITBEAM"))


def devices_of(calls: Iterable[UOp]) -> list[str | tuple[str, ...]]:
    """Lists uopd's devices among those of the calls. Those of a sharded call count as one."""
    bodies = Ops.SINK, Ops.PROGRAM
    every = dict.fromkeys(call.src[1].device for call in calls if call.src[0].op in bodies)
    return [
        device
        for device in every
        if device and all(name.partition(":")[0] == "UOPD" for name in to_tuple(device))
    ]


def reshape(linear: UOp, held: set[UOp], inputs: set[UOp] | None = None) -> UOp:
    """Splits and fuses a run's kernels, for each of uopd's devices in turn.

    `held` are the buffers that outlive the run. A TinyJit capture also has `inputs`, and only there
    are small kernels fused. A BEAM search gets the kernels as they are."""
    if is_hands_off() or is_searching():
        return linear
    calls = list(linear.src)
    for device in devices_of(calls):
        renderer = Device[to_tuple(device)[0]].renderer
        calls = rewrite_for_device(calls, held, inputs, device, renderer)
    return linear.replace(src=tuple(calls))


def rewrite_for_device(
    calls: list[UOp],
    held: set[UOp],
    inputs: set[UOp] | None,
    device: str | tuple[str, ...],
    renderer: Renderer,
) -> list[UOp]:
    chip = chip_of(renderer)
    has_large = any(is_large(call.src[0], chip) for call in calls)
    fuses = inputs is not None and chip.is_gpu
    if not (has_large or fuses):
        return calls
    given = inputs or set()

    def rewrite() -> list[UOp]:
        from uopd.backend.regions.flow import Flow

        return through_regions(Flow(calls, held | given, given, device), has_large, fuses, renderer)

    return remembered(calls, (held, given), (device, renderer, chip, fuses), rewrite)


def through_regions(flow: Flow, has_large: bool, fuses: bool, renderer: Renderer) -> list[UOp]:
    from uopd.backend.regions import fusion, hoisting, norms, pairs

    chip, original = chip_of(renderer), flow
    if has_large:
        read_ahead(call.src[0] for call in flow.calls)
        flow = rewrite_large_kernels(flow, renderer)
        flow = hoisting.hoisted(flow, flow.users.keys() - original.users.keys())
    if fuses:
        read_ahead(call.src[0] for call in flow.calls)
    if fuses and chip.has("pairs"):
        flow = pairs.pair(norms.joined(flow, norms.MANY_ROWS, renderer, chip), chip)
    if fuses and chip.has("fusion"):
        # A planned program hides what it compares, and new scratch is not among the script's.
        compared = (each.reaching_comparisons(with_maxima=True) for each in (original, flow))
        flow = flow.of(fusion.fuse(flow, set().union(*compared), chip))
    if fuses and chip.has("pairs"):
        flow = norms.joined(flow, 1, renderer, chip)
    return list(flow.calls)


def rewrite_large_kernels(flow: Flow, renderer: Renderer) -> Flow:
    """Splits large kernels and fuses attention. Attention is written last, so that it too can store
    its results in the layout that their reader wants."""
    from uopd.backend.regions import (
        attention,
        channels,
        common_sums,
        costed_splits,
        layouts,
        lookups,
        repeats,
        scores,
        splitting,
    )

    chip = chip_of(renderer)
    in_attention: set[int] = set()  # the calls that attention will replace, which are not split

    def large(flow: Flow) -> dict[int, UOp]:
        calls = enumerate(flow.calls)
        return {
            number: call
            for number, call in calls
            if is_large(call.src[0], chip) and flow.is_own(call)
        }

    def groups(flow: Flow) -> list[scores.Group]:
        wanted = set(large(flow).values()) if chip.has("attention") else set()
        attention.plan_ahead(
            flow, scores.groups_of(flow, wanted, lambda _: True, chip), renderer, chip
        )
        has_plan = functools.partial(attention.has_plan, flow, renderer=renderer, chip=chip)
        return list(scores.groups_of(flow, wanted, has_plan, chip))

    def splits(flow: Flow, rule: splitting.Rule) -> dict[int, list[UOp]]:
        wanted = large(flow).items() if chip.has("splitting") else ()
        calls = {number: call for number, call in wanted if number not in in_attention}
        return splitting.split(calls, rule, renderer, chip)

    def with_copies(flow: Flow, replacements: dict[int, list[UOp]]) -> Flow:
        changed = flow.replaced(replacements)
        return layouts.forward_copies(changed, set(changed.calls) - set(flow.calls), chip)

    if chip.has("splitting"):
        flow = lookups.moved_to_readers(flow, renderer, chip)
    flow = flow.replaced(splits(flow, splitting.untangled))
    if chip.has("splitting"):
        flow = repeats.without_repeats(common_sums.stored_first(flow, large(flow)))
    attentions = groups(flow)
    in_attention.update(number for group in attentions for number in group.calls)
    if chip.is_gpu and chip.has("channels"):
        flow = channels.channels_last(flow, set(large(flow)), attentions, renderer, chip)
    flow = with_copies(flow, splits(flow, costed_splits.cheapest))
    fused: dict[int, list[UOp]] = {}
    if in_attention:
        for group in groups(flow):
            fused |= attention.fuse(flow, group, renderer, chip)
    return repeats.without_repeats(with_copies(flow, fused))


def is_large(ast: UOp, chip: Chip) -> bool:
    """Says whether a kernel has a reduction, and enough work that splitting it might pay for a wait
    between its parts."""
    return terms_of(ast) > 0 and chip.pays(terms_of(ast), LARGE)


@functools.lru_cache(maxsize=4096)
def terms_of(ast: UOp) -> int:
    """Counts the terms of a kernel's largest reduction, for all its results together."""
    sums = [uop for uop in ast.toposort() if uop.op is Ops.REDUCE] if is_plain(ast) else []
    outputs = ast.src[0].ended_ranges if sums else ()
    return max((points({*outputs, *each.src[0].ranges}) for each in sums), default=0)


def is_unscheduled(ast: UOp) -> bool:
    """Says whether a kernel's schedule is left to uopd, and is not set by the user, by a search or
    by the kernel itself."""
    if ast.op is not Ops.SINK or ast.tag is not None or not isinstance(ast.arg, KernelInfo):
        return False
    has_options = ast.arg.applied_opts or ast.arg.opts_to_apply is not None
    return not (is_hands_off() or ast.arg.beam or has_options)


@disable_gc()
def compile_kernel(ast: UOp, renderer: Renderer, lower: Lowering) -> UOp:
    """Returns tinygrad's PROGRAM for a kernel, from the disk cache if it is there."""
    return disk.kept(key_on_disk(ast, renderer), lambda: lowered(ast, renderer, lower))


def key_on_disk(ast: UOp, renderer: Renderer) -> tuple[object, ...]:
    return *to_program_key(ast, renderer), SPEC.value


def lowered(ast: UOp, renderer: Renderer, lower: Lowering) -> UOp:
    if SPEC:
        type_verify(ast, spec_tensor)
    fenced = graph_rewrite(indexed(ast), FENCING_CHOICES)
    scheduler = Scheduler(simplified(fenced, split_axes=True), renderer)
    scheduler.convert_loop_to_global()
    asked = scheduler.ast
    schedule, written = choose(scheduler)
    name = None if ast.arg.name == KernelInfo.name else ast.arg.name
    result = scheduler if isinstance(written, Program) else Scheduler(written, renderer)
    sink = result.get_optimized_ast(name)
    if schedule != "tinygrad":
        sink = sink.replace(arg=replace(sink.arg, estimates=estimates_of(Kernel(asked))))
    if isinstance(written, Program):
        return as_program_uop(written, sink, schedule, renderer)
    sink = graph_rewrite(sink, HIDING_PADDING)
    # tinygrad's spec is for unscheduled kernels, and the daemon verifies the scheduled ones.
    with Context(SPEC=0, TUPLE_ORDER=TUPLE_ORDER.value and len(asked.backward_slice) < MANY_UOPS):
        return lower(sink.replace(arg=Scheduled(**vars(sink.arg), schedule=schedule)), renderer)


def choose(scheduler: Scheduler) -> tuple[str, Program | UOp]:
    """Returns the name and the code of the cheapest schedule that can be written. DEBUG=3 shows why
    others were refused."""
    chip = chip_of(scheduler.ren)
    refusals: list[str] = []
    info = scheduler.ast.arg
    if isinstance(info, Sharing):
        chip = replace(chip, workgroups=max(int(chip.workgroups * info.share), 1))
    fallback = Candidate("tinygrad", Work(chip, 0, ()), lambda: tinygrads_choice(scheduler))
    try:
        kernel = Kernel(scheduler.ast)
        candidates = list(choice.offers(kernel, chip, refusals))
        candidates.append(fallback._replace(work=plain.of_tinygrad(kernel, chip)))
    except UnsupportedError as reason:
        candidates, refusals = [fallback], [str(reason)]
    refused = set()
    for candidate in ranking.ranked(candidates, chip):
        if candidate.family in refused:
            continue
        try:
            written = candidate.write()
            if isinstance(written, Program):
                check_memory(written)
        except UnsupportedError as reason:
            refused.add(candidate.family)
            refusals.append(f"not {candidate.name}: {reason}")
            continue
        if DEBUG >= 3:
            print(
                f"uopd: {candidate.name}, about {candidate.cycles:.0f} cycles", *refusals, sep="; "
            )
        applied[candidate.family] += 1
        estimates[candidate.name] = candidate.work
        return candidate.name, written
    raise AssertionError("tinygrad's schedule takes any kernel")


def tinygrads_choice(scheduler: Scheduler) -> UOp:
    if not any(uop.op is Ops.STAGE for uop in scheduler.ast.backward_slice):
        scheduler = hand_coded_optimizations(scheduler)
    info = replace(
        scheduler.ast.arg,
        dont_use_locals=scheduler.dont_use_locals,
        applied_opts=tuple(scheduler.applied_opts),
    )
    return scheduler.ast.replace(arg=info)
