"""Every change that the shim makes to tinygrad.

Each patch wraps one function, and leaves it to do as before for any device but UOPD.
"""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tinygrad.engine.realize import capturing
from tinygrad.helpers import DEV

from uopd.backend.tinygrad import rules, shortcuts, templates
from uopd.library import UopdError
from uopd.progress import waiting

if TYPE_CHECKING:
    from tinygrad import Tensor
    from tinygrad.device import Buffer
    from tinygrad.renderer import Renderer
    from tinygrad.uop.ops import UOp, UPat

DEFAULT_JIT_BATCH_SIZE = 32
last_change = object()  # another after each `assign` or `replace`
change_counts: dict[int, int] = {}  # how many of those each Tensor in it has had, by its id


def is_ours(device: object) -> bool:
    """Of a device's name, or the names of those over which a tensor is sharded."""
    names = device if isinstance(device, tuple) else (device,)
    return any(str(name).partition(":")[0] == "UOPD" for name in names)


def compile_kernel(original: Callable[[UOp, Renderer], UOp], ast: UOp, renderer: Renderer) -> UOp:
    from uopd.backend import compiler
    from uopd.backend.renderer import UOPDRenderer

    ours = isinstance(renderer, UOPDRenderer) and compiler.is_unscheduled(ast)
    return compiler.compile_kernel(ast, renderer, original) if ours else original(ast, renderer)


def widen_accesses(original: Callable[..., UOp], sink: UOp, ctx: Renderer) -> UOp:
    """tinygrad can emulate a dtype only in the vectors that it makes itself."""
    from tinygrad.helpers import EMULATED_DTYPES

    from uopd.backend.emit.coalesce import coalesce

    ours = ctx is not None and is_ours(ctx.target.device)
    return coalesce(sink) if ours and not EMULATED_DTYPES else original(sink, ctx)


def reshaped(linear: UOp, held: set[UOp], inputs: set[UOp] | None = None) -> UOp:
    """Rewrites a run's kernels, and has the daemon start on their programs."""
    from uopd.backend import compiler
    from uopd.backend.tinygrad import early_programs

    rewritten = compiler.reshape(linear, held, inputs)
    if not compiler.is_searching():
        early_programs.create(rewritten.src, set(linear.src))
    return rewritten


def lower_capture(
    original: Callable[..., UOp], linear: UOp, held_bufs: set[UOp], input_uops: list[UOp]
) -> UOp:
    """Keeps a capture in one batch, unless the user set a size, and marks its scratch. What the
    function's first run left in tinygrad's cache of buffers is then of no use, and is freed."""
    from tinygrad.helpers import JIT_BATCH_SIZE, Context, to_tuple

    from uopd.backend.tinygrad.capture import mark_scratch

    devices = {name for call in linear.src for name in to_tuple(call.src[1].device or ())}
    if not any(map(is_ours, devices)):
        return original(linear, held_bufs, input_uops)
    from uopd.backend.tinygrad.literals import uploaded_once
    from uopd.backend.tinygrad.private import free_cached_memory

    linear, literals = uploaded_once(linear, held_bufs, input_uops)
    held_bufs = held_bufs | literals
    for name in filter(is_ours, devices):
        free_cached_memory(name)
    with waiting("preparing a capture"):
        linear = reshaped(linear, held_bufs, set(input_uops))
    chosen = "JIT_BATCH_SIZE" in os.environ or JIT_BATCH_SIZE.value != DEFAULT_JIT_BATCH_SIZE
    with Context(JIT_BATCH_SIZE=JIT_BATCH_SIZE.value if chosen else 0):
        return mark_scratch(original(linear, held_bufs, input_uops), linear)


def plan_memory(
    original: Callable[..., UOp], linear: UOp, held_bufs: set[UOp] | None = None
) -> UOp:
    """This is the last step for kernels that no TinyJit captures."""
    if any(is_ours(call.src[1].device) for call in linear.src if call.src[1:]):
        linear = reshaped(linear, held_bufs or set())
    return original(linear, held_bufs)


def view_if_aligned(original: Callable[[UOp], UOp | None], src: UOp) -> UOp | None:
    """A file may have floats at any byte. With no view of them, a kernel copies them out."""
    from tinygrad.uop.ops import Ops

    view = original(src)
    if view is None or view.op is not Ops.BITCAST or not is_ours(src.device):
        return view
    whole, offset = src.contiguous_view() or (src, 0)
    return None if offset * whole.dtype.itemsize % src.dtype.itemsize else view


def resolve_view(original: Callable[..., UOp], b: UOp, inputs: tuple[UOp, ...]) -> UOp:
    """A replay would not find its input under a view in another dtype."""
    from tinygrad.uop.ops import Ops

    if b.op in (Ops.BITCAST, Ops.MSELECT, Ops.SHRINK) and is_ours(b.device):
        return b.replace(src=(resolve_view(original, b.src[0], inputs), *b.src[1:]))
    return original(b, inputs)


def read_directly(
    original: Callable[..., memoryview],
    self: Buffer,
    allow_zero_copy: bool = False,
    force_zero_copy: bool = False,
    no_sync: bool = False,
) -> memoryview:
    """tinygrad builds and lowers a graph for each read, which takes longer than most steps do."""
    if force_zero_copy or not is_ours(self.device) or not self.is_initialized():
        return original(self, allow_zero_copy, force_zero_copy, no_sync)
    data = memoryview(bytearray(self.nbytes))
    self.allocator._copyout(data, self._buf)
    return data


def find_buffer(original: Callable[[Tensor], Buffer], self: Tensor) -> Buffer:
    """A computed tensor needs no graph. A constant has no device: to read one tinygrad would use
    its own CPU, which needs clang."""
    uop = self.uop
    lone = isinstance(uop.device, str) and is_ours(uop.device)
    if lone and uop.has_buffer_identity() and not capturing:
        return cast("Buffer", uop.buffer).ensure_allocated()
    ours = uop.device is None and is_ours(DEV.device)
    return original(self.contiguous().clone(DEV.device) if ours else self)


def note_change(original: Callable[[Tensor, Any], Tensor], self: Tensor, x: Any) -> Tensor:
    """Until there is one, a frozen call need not search its weights for work that was put off."""
    global last_change
    changed = original(self, x)
    last_change = object()
    if id(self) in change_counts:
        change_counts[id(self)] += 1
    return changed


def compile_when_hot(original: Callable[..., Any], p: UPat, fxn: Any, entry: list[Any]) -> Any:
    return functools.partial(rules.try_cold, p, fxn, original(p, fxn, entry))


class Patch(NamedTuple):
    owner: str  # a module or a class
    name: str  # of its function
    replacement: Callable[..., Any]  # takes the original function, and then that one's parameters


NEEDED = [
    Patch("tinygrad.codegen", "do_to_program", compile_kernel),
    Patch("tinygrad.codegen", "memory_coalescing", widen_accesses),
    Patch("tinygrad.engine.jit", "jit_lower", lower_capture),
    Patch("tinygrad.engine.realize", "_resolve", resolve_view),
    Patch("tinygrad.schedule", "memory_plan_rewrite", plan_memory),
    Patch("tinygrad.tensor", "_make_buffer_view", view_if_aligned),
    Patch("tinygrad.tensor.Tensor", "assign", note_change),
    Patch("tinygrad.tensor.Tensor", "replace", note_change),
]
SAVING_TIME = [
    Patch("tinygrad.device.Buffer", "as_memoryview", read_directly),
    Patch("tinygrad.tensor.Tensor", "_buffer", find_buffer),
    Patch("tinygrad.uop.ops", "upat_deferred_compile", compile_when_hot),
    Patch("tinygrad.uop.ops.UOp", "simplify", shortcuts.simplify_once),
    Patch("tinygrad.uop.ops.UOp", "_frompy", shortcuts.pack_at_once),
    Patch("tinygrad.tensor", "_apply_map_to_tensors", shortcuts.search_only_new),
    Patch("tinygrad.engine.jit", "_prepare_jit_inputs", shortcuts.recall_jit_inputs),
    Patch("tinygrad.function:", "renumber_invalid_outputs", shortcuts.renumber_if_any),
    Patch("tinygrad.schedule", "get_kernel_graph", shortcuts.kernels_from_disk),
    Patch("tinygrad.tensor", "transform_to_call", templates.call_from_template),
    Patch("tinygrad.tensor", "create_linear_with_vars", templates.kernels_from_template),
]


def apply() -> None:
    """Applies none of the patches unless all that are needed fit. One that only saves time, and
    does not fit, is left out with a warning."""
    originals = {patch: find(*patch) for patch in NEEDED}
    for patch in SAVING_TIME:
        try:
            originals[patch] = find(*patch)
        except UopdError as misfit:
            warnings.warn(f"{misfit}. Until then uopd works without it, more slowly", stacklevel=2)
    for (owner, name, replacement), original in originals.items():
        setattr(pkgutil.resolve_name(owner), name, wrap(original, replacement))
    rules.renew_matchers()


def wrap(original: Callable[..., Any], patch: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs))


def find(owner: str, name: str, patch: Callable[..., Any]) -> Any:
    expected = list(inspect.signature(patch).parameters)[1:]
    try:
        original = getattr(pkgutil.resolve_name(owner), name)
    except (ImportError, AttributeError) as error:
        problem = str(error)
    else:
        found = list(inspect.signature(original).parameters)
        if found in (expected, ["args", "kwargs"]):  # a decorator may hide the parameters
            return original
        problem = f"it takes ({', '.join(found)}), not ({', '.join(expected)})"
    raise UopdError(
        f"uopd's patch {patch.__name__} does not fit {owner}.{name} in this tinygrad: {problem}. "
        "Install tinygrad 0.14"
    )
