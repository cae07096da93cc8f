"""Finds all that a tinygrad function does in one step, as calls on buffers.

The function is called twice. The rehearsal runs, so that whatever it makes lazily exists, and
what it does to state is then undone. The recording runs nothing, and is the step. Work can escape a
recording in several ways; each is brought in, or is an error that names it:

    an inner TinyJit replays by itself         its function is called in its place
    an assignment is left unrealized           it is realized with the outputs
    a weight is still a lazy expression        it gets a buffer, which later assignments then reach
    `zero_grad` drops gradients made earlier   they are kept, and set to zero
    state moves to another Tensor              an error
    Python reads an input and keeps the value  an error
    something else runs on the device          an error
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad.device import Buffer
from tinygrad.engine import jit
from tinygrad.engine.realize import capturing
from tinygrad.helpers import GlobalCounters, all_int
from tinygrad.tensor import Tensor, is_numpy_ndarray
from tinygrad.uop.ops import Ops, UOp, buffers

from uopd.backend.tinygrad.rollback import Rollback, homes_written
from uopd.backend.tinygrad.tensors import (
    awaits_assignment,
    buffers_under,
    described,
    home_of,
    live_tensors,
)
from uopd.library import UopdError

Arguments = Mapping[str, Tensor | UOp]


@dataclass(frozen=True)
class Trace:
    linear: UOp
    arguments: Arguments
    results: Mapping[str, Tensor]
    existing: set[Buffer]  # those with contents from before the recording
    written: set[UOp]  # the buffers that it assigns to
    read: Sequence[Tensor]  # those from before the recording that the function used


def trace(function: Callable[..., Any], examples: Mapping[str, Any]) -> Trace:
    if capturing:
        raise UopdError("freeze cannot be called inside a TinyJit")
    arguments = _arguments(examples)
    rollback = Rollback()
    state: Iterable[UOp | None] = rollback.earlier_homes
    try:
        with replaced(jit._TinyJit, "__call__", _call_unjitted):
            read_on_host = _rehearse(function, arguments, rollback)
            recorded = _record(function, _arguments(examples))
        state = recorded.written
    finally:
        rollback.restore(state)
    if read_on_host:
        raise UopdError(
            f"the function reads the values of {quoted(read_on_host)} on the host, so a frozen "
            "model would always use those of the example; make each a constant, or an integer input"
        )
    return recorded


def buffers_used(linear: UOp) -> set[UOp]:
    return buffers_under(argument for call in linear.src for argument in call.src[1:])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in sorted(names))


@contextlib.contextmanager
def replaced(owner: type, name: str, replacement: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _call_unjitted(self: jit._TinyJit[Any], *args: Any, **kwargs: Any) -> Any:
    if self.fxn is None:
        raise UopdError("the function calls an unpickled TinyJit, which has no function to freeze")
    returned = self.fxn(*args, **kwargs)
    if tensors := jit.get_parameters(returned):
        Tensor.realize(*tensors)
    return returned


# ---- Inputs and outputs ----


def _arguments(examples: Mapping[str, Any]) -> dict[str, Tensor | UOp]:
    """Copies, so that each input has a buffer to itself and the examples are left alone."""
    arguments: dict[str, Tensor | UOp] = {}
    for name, example in examples.items():
        if isinstance(example, UOp) and example.is_bound_var:
            arguments[name] = example
            continue
        if isinstance(example, int | UOp):
            raise UopdError(
                f'input "{name}": an integer needs its range, as in Variable("{name}", 0, 99)'
                ".bind(5); for a constant, use functools.partial"
            )
        tensor = example if isinstance(example, Tensor) else _tensor_of(example)
        _check_tensor(f'input "{name}"', tensor)
        arguments[name] = tensor.clone().realize()
    return arguments


def _tensor_of(example: Any) -> Tensor:
    """tinygrad takes no NumPy scalar, and makes a constant of an array with no axes."""
    if hasattr(example, "__array__") and not is_numpy_ndarray(example):
        example = example.__array__()
    if is_numpy_ndarray(example):
        native = example.astype(example.dtype.newbyteorder("="), copy=False)
        return Tensor(native.reshape(-1)).reshape(example.shape)
    return Tensor([example]).reshape(()) if isinstance(example, float) else Tensor(example)


def _check_tensor(what: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise UopdError(f"{what}: expected a Tensor, found {type(tensor).__name__}")
    if not all_int(tensor.shape):
        raise UopdError(f"{what} has a symbolic shape; pad it to its greatest size")
    if not tensor.numel():
        raise UopdError(f"{what} has no elements; leave it out")
    if isinstance(tensor.device, tuple):
        raise UopdError(f"{what} is sharded, but a frozen model lives on one device")


def _results(returned: Any) -> dict[str, Tensor]:
    if returned is None:
        return {}
    if not isinstance(returned, Tensor | Mapping):
        raise UopdError(
            f"the function returned a {type(returned).__name__}; "
            "expected a Tensor, a dict of Tensors by name, or None"
        )
    results = {}
    for name, tensor in ({"out": returned} if isinstance(returned, Tensor) else returned).items():
        _check_tensor(f'output "{name}"', tensor)
        results[name] = tensor.clone() if tensor.uop.is_virtual else tensor.contiguous()
    return results


# ---- One call ----


class _Call:
    """One call of the function, with all that it assigns to realized."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        tensors = live_tensors()
        self.before = [(weakref.ref(tensor), tensor.uop) for tensor in tensors]
        self.gradients = [(weakref.ref(t), t.grad) for t in tensors if t.grad is not None]
        self.gradients_used = False
        self.gradient_copies: dict[int, Tensor] = {}  # by the id of a lazy one that the step reads
        del tensors  # which of them the function drops says what it keeps in Python
        schedule = Tensor.linear_with_vars

        def watch(*realized: Tensor) -> tuple[UOp, dict[str, int]]:
            self.note_gradients(realized)
            return schedule(*realized, *self.copy_lazy_gradients(realized))

        with replaced(Tensor, "linear_with_vars", watch):
            self.results = _results(function(**arguments))
        self.note_gradients(self.results.values())
        self.made_gradients = self.new_gradients()
        if pending := [*self.results.values(), *self.assigned(), *self.made_gradients]:
            Tensor.realize(*pending, *self.copy_lazy_gradients(pending))
        if cleared := list(self.clear_gradients()):
            Tensor.realize(*cleared)

    def survivors(self) -> Iterator[tuple[Tensor, UOp]]:
        """The Tensors from before the call that still live, each with what it then was."""
        return ((tensor, old) for held, old in self.before if (tensor := held()) is not None)

    def note_gradients(self, realized: Iterable[Tensor]) -> None:
        if not self.gradients_used:
            gradients = {t.grad.uop.base for t in live_tensors() if t.grad is not None}
            graph = UOp.sink(*(t.uop for t in realized)).toposort() if gradients else ()
            self.gradients_used = not gradients.isdisjoint(graph)

    def copy_lazy_gradients(self, realized: Iterable[Tensor]) -> list[Tensor]:
        """If the step clears a gradient that it has read, the copy is what it clears."""
        lazy = [old for _, old in self.gradients if home_of(old.uop) is None]
        lazy = [old for old in lazy if id(old) not in self.gradient_copies and not capturing]
        graph = UOp.sink(*(tensor.uop for tensor in realized)).toposort() if lazy else ()
        copies = {id(old): old.clone() for old in lazy if old.uop in graph}
        self.gradient_copies |= copies
        return list(copies.values())

    def assigned(self) -> list[Tensor]:
        """tinygrad sums lazy gradients for weights that no optimiser has. Those are not state."""
        lazy = {id(old) for _, old in self.gradients if home_of(old.uop) is None}
        return [
            tensor
            for tensor, old in self.survivors()
            if tensor.uop is not old and awaits_assignment(tensor.uop) and id(tensor) not in lazy
        ]

    def new_gradients(self) -> list[Tensor]:
        """Gradients that the step makes and does not use are there for another step to use."""
        if self.gradients_used:
            return []
        earlier = {id(old) for _, old in self.gradients}
        found = [tensor.grad for tensor, _ in self.survivors() if tensor.grad is not None]
        return [new.replace(new.clone()) for new in found if id(new) not in earlier]

    def clear_gradients(self) -> Iterator[Tensor]:
        """A frozen step cannot make a gradient None, but zeros do as well."""
        for held, old in self.gradients:
            if (tensor := held()) is not None and tensor.grad is None:
                old = self.gradient_copies.get(id(old), old)
                tensor.grad = old.assign(0) if home_of(old.uop) is not None else old.zeros_like()
                yield tensor.grad


# ---- The rehearsal ----


def _rehearse(function: Callable[..., Any], arguments: Arguments, rollback: Rollback) -> set[str]:
    """Runs the function. Returns the inputs from which Python read something."""
    used: set[UOp] = set()
    origins = {t.uop.base: {name} for name, t in arguments.items() if isinstance(t, Tensor)}
    read_on_host: set[str] = set()
    schedule, read = Tensor.linear_with_vars, Tensor._buffer

    def inputs_behind(sources: set[UOp]) -> set[str]:
        return {name for source in sources for name in origins.get(source, ())}

    def watch_schedule(*tensors: Tensor) -> tuple[UOp, dict[str, int]]:
        sources = buffers_under(tensor.uop for tensor in tensors)
        linear, variables = rollback.schedule(schedule, tensors)
        used.update(sources)
        names = inputs_behind(sources)
        for made in (buffers_used(linear) - sources) | buffers_under(t.uop for t in tensors):
            origins[made] = origins.get(made, set()) | names
            used.add(made)
        return linear, variables

    def watch_read(tensor: Tensor) -> Buffer:
        read_on_host.update(inputs_behind(buffers_under([tensor.uop])))
        return read(tensor)

    with (
        replaced(Tensor, "linear_with_vars", watch_schedule),
        replaced(Tensor, "_buffer", watch_read),
    ):
        gradients = _Call(function, arguments).made_gradients
    if gradients:  # there were none, and zeros do as well
        Tensor.realize(*(gradient.assign(0) for gradient in gradients))
    _give_weights_buffers(used)
    return read_on_host


def _give_weights_buffers(used: set[UOp]) -> None:
    """Realizes each lazy Tensor that the step used, unless it should stay an expression: one that
    is computed from another Tensor must follow it, and one that is dequantised from bytes, as
    quantised weights are, would grow several times."""
    tensors = live_tensors()
    held = {tensor.uop.base for tensor in tensors}
    weights = []
    for tensor in tensors:
        base = tensor.uop.base
        if base.is_virtual or home_of(base) is not None or not all_int(base.shape):
            continue
        graph = base.toposort(gate=lambda uop, base=base: uop is base or uop not in held)
        sources = [uop for uop in graph if uop.op is Ops.BUFFER]
        stands_alone = not any(s in held and s.device for uop in graph for s in uop.src)
        if stands_alone and sources and all(s in used and s.dtype.itemsize > 1 for s in sources):
            weights.append(tensor)
    if weights:
        Tensor.realize(*weights)


# ---- The recording ----


class _Recorder:
    """What tinygrad gives schedules to, in place of running them."""

    def __init__(self) -> None:
        self.calls: list[UOp] = []

    def add_linear(self, linear: UOp, variables: dict[str, int]) -> None:
        self.calls += linear.src


# These look at every Tensor there is.
_SEARCHES = "_apply_map_to_tensors", "Tensor.backward", "Tensor.__setitem__"


def _noting_reads(read: set[int]) -> property:
    """A stand-in for `Tensor.uop` that notes the id of each Tensor that is used."""
    slot = vars(Tensor)["uop"]

    def get(tensor: Tensor) -> UOp:
        user = sys._getframe(1)
        is_ours = user.f_globals.get("__name__", "").startswith("uopd.")
        if not (is_ours or user.f_code.co_qualname.startswith(_SEARCHES)):
            read.add(id(tensor))
        uop: UOp = slot.__get__(tensor)
        return uop

    return property(get, slot.__set__)


def _record(function: Callable[..., Any], arguments: Arguments) -> Trace:
    """As TinyJit's second call, but without the run that follows it."""
    read: set[int] = set()
    written: set[UOp] = set()
    scheduled: set[UOp] = set()
    schedule = Tensor.linear_with_vars

    def watch_schedule(*tensors: Tensor) -> tuple[UOp, dict[str, int]]:
        written.update(homes_written(tensors))
        scheduled.update(UOp.sink(*(tensor.uop for tensor in tensors)).toposort())
        return schedule(*tensors)

    capturing.append(recorder := _Recorder())
    kernels_run = GlobalCounters.kernel_count
    try:
        with (
            replaced(Tensor, "linear_with_vars", watch_schedule),
            replaced(Tensor, "uop", _noting_reads(read)),
        ):
            call = _Call(function, arguments)
    except jit.JitError as error:
        raise UopdError(
            "the function reads a Tensor's value on the host, as item() and numpy() do, "
            f"which a frozen model cannot: {error}"
        ) from error
    finally:
        capturing.clear()
    if GlobalCounters.kernel_count > kernels_run:
        raise UopdError(
            "the function runs kernels that tinygrad does not capture, as under "
            "Context(CAPTURING=0), so a frozen model would leave them out"
        )
    linear = UOp(Ops.LINEAR, src=tuple(recorder.calls))
    _check_state_stays(call, buffers_used(linear))
    # A recording runs nothing, so a buffer that exists by now has contents from before it.
    found = list(buffers.values())
    existing = {b.base for b in found if isinstance(b, Buffer) and b.is_allocated()}
    read -= set(map(id, arguments.values()))
    used = [t for t, old in call.survivors() if id(t) in read and _is_part_of(old, scheduled)]
    return Trace(linear, arguments, call.results, existing, written, used)


def _is_part_of(uop: UOp, graph: set[UOp]) -> bool:
    """The body of a `@function` has parameters in the place of buffers, so those alone may show."""
    sources = buffers_under([uop])
    return sources <= graph if sources else uop in graph


def _moved_state(call: _Call, used: set[UOp]) -> Iterator[UOp]:
    """What the step reads and Python then lets go of, or buries in a longer lazy expression."""
    staying = [t.uop for t, old in call.survivors() if home_of(old) in (None, home_of(t.uop))]
    if dropped := (used & buffers_under(old for _, old in call.before)) - buffers_under(staying):
        yield from (old for _, old in call.before if buffers_under([old]) & dropped)
    gradients = {id(gradient) for _, gradient in call.gradients}
    for tensor, old in call.survivors():
        changed = tensor.uop is not old and home_of(tensor.uop) is None
        if changed and id(tensor) not in gradients and old in tensor.uop.toposort():
            yield old


def _check_state_stays(call: _Call, used: set[UOp]) -> None:
    if moved := list(_moved_state(call, used)):
        state = min(moved, key=lambda uop: len(uop.toposort()))
        raise UopdError(
            f"the function reads a Tensor ({described(state)}) and then puts another in its place, "
            "so that state would never move in a frozen model; change it with assign()"
        )
