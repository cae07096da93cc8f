"""A step's kernels before they are scheduled, each with the bytes that it takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

from tinygrad.device import Buffer
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp

from uopd.backend.analysis.axes import size
from uopd.backend.analysis.kernel import (
    Kernel,
    UnsupportedError,
    indexed,
    is_buffer,
    is_plain,
    simplified,
)
from uopd.backend.regions.body import storage
from uopd.backend.regions.parts import Scratch, callee_of, calls_of


def is_integer(uop: UOp) -> bool:
    """Says whether a uop in a kernel is one of the step's integer inputs."""
    return uop.op is Ops.PARAM and uop.arg.addrspace is AddrSpace.ALU


@lru_cache(maxsize=4096)
def has_integer(uop: UOp) -> bool:
    return any(map(is_integer, uop.toposort()))


def base_of(argument: UOp) -> Buffer:
    return cast(Buffer, argument.buffer).base


def is_whole(argument: UOp) -> bool:
    buffer = cast(Buffer, argument.buffer)
    return buffer.nbytes == buffer.base.nbytes and buffer.dtype is buffer.base.dtype


@lru_cache(maxsize=4096)
def slots_written(body: UOp) -> Sequence[int]:
    if body.op is not Ops.SINK:
        return tuple(body.arg.outs) if body.op is Ops.PROGRAM else (0,)
    targets = (storage(uop.src[0]) for uop in body.toposort() if uop.op is Ops.STORE)
    return [target.arg.slot for target in targets if is_buffer(target)]


@lru_cache(maxsize=1024)
def kernel_in(sink: UOp) -> Kernel:
    if not is_plain(sink):
        raise UnsupportedError("it is a custom kernel, whose loops and threads are its own")
    kernel = Kernel(simplified(indexed(sink)))
    if len(kernel.stores) > 1:
        raise UnsupportedError("it has several stores")
    return kernel


class Launch(NamedTuple):
    """A launch is one call of a kernel or a copy."""

    call: UOp

    @property
    def body(self) -> UOp:
        return self.call.src[0]

    @property
    def arguments(self) -> dict[int, UOp]:
        """Gives the buffer, or the view of one, for each slot."""
        return {slot: each for slot, each in enumerate(self.call.src[1:]) if not each.is_bound_var}

    @property
    def buffers(self) -> set[Buffer]:
        return set(map(base_of, self.arguments.values()))

    @property
    def written(self) -> set[Buffer]:
        return {base_of(self.arguments[slot]) for slot in slots_written(self.body)}

    @property
    def name(self) -> str:
        """Gives its own name, or else its kind and the sizes of its axes, as tinygrad does."""
        if (name := getattr(self.body.arg, "name", KernelInfo.name)) != KernelInfo.name:
            return str(name)
        axes = [uop for uop in self.body.toposort() if uop.op is Ops.RANGE]
        reduces = any(axis.arg[-1] is AxisType.REDUCE for axis in axes)
        return "_".join(("r" if reduces else "E", *(str(size(axis)) for axis in axes)))

    def kernel(self) -> Kernel:
        """Raises UnsupportedError unless it is one store at each point of some axes."""
        if self.body.op is Ops.COPY:
            return kernel_in(copy_of(self.arguments[0], self.arguments[1], 0).body)
        return kernel_in(self.body)

    def accesses_to(self, buffer: Buffer) -> list[UOp]:
        """Raises UnsupportedError if it takes only a part of the buffer."""
        slots = {slot for slot, each in self.arguments.items() if base_of(each) is buffer}
        if not all(is_whole(self.arguments[slot]) for slot in slots):
            raise UnsupportedError("it takes a view")
        return [each for each in self.kernel().accesses if each.src[0].arg.slot in slots]

    def without_races(self) -> Iterator[Launch]:
        """Yields it as it is, unless it reads what it stores at another point, and so counts on
        running in one thread. Then one kernel works the values out, and a second stores them."""
        kernel = self.kernel()
        if not kernel.reads_other_results:
            yield self
            return
        place = Scratch(kernel.target.src[0]).array(kernel.target.dtype, (*kernel.axes,))
        stores = place.store(kernel.value), kernel.target.store(place)
        callees = [callee_of(sink_of(store, kernel.axes)) for store in stores]
        yield from map(Launch, calls_of(callees, self.call, self.arguments))


@dataclass(frozen=True)
class Recording:
    """A recording is all of a step's launches. Its inputs are buffers that have no memory."""

    launches: tuple[Launch, ...]
    inputs: tuple[UOp, ...]

    @cached_property
    def written(self) -> set[Buffer]:
        return {buffer for launch in self.launches for buffer in launch.written}

    @cached_property
    def users(self) -> dict[Buffer, list[Launch]]:
        found = defaultdict(list)
        for launch in self.launches:
            for buffer in launch.buffers:
                found[buffer].append(launch)
        return found

    def accesses_to(self, buffer: Buffer) -> list[UOp]:
        return [access for launch in self.users[buffer] for access in launch.accesses_to(buffer)]

    @cached_property
    def storages(self) -> dict[Buffer, UOp]:
        """Gives the uop of each buffer that it names."""
        arguments = (each for launch in self.launches for each in launch.arguments.values())
        return {base_of(each): storage(each) for each in (*self.inputs, *arguments)}


def parameter_for(slot: int, argument: UOp) -> UOp:
    return UOp.param(slot, argument.dtype, (argument.max_numel(),), argument.device)


def copy_of(target: UOp, source: UOp, start: int) -> Launch:
    """Returns a kernel that fills the target with the source's elements from `start` on."""
    axis = UOp.range(target.max_numel(), 0)
    store = parameter_for(0, target).index(axis).store(parameter_for(1, source).index(axis + start))
    return Launch(sink_of(store, [axis]).call(target, source))


def zeros_in(target: UOp) -> Launch:
    axis = UOp.range(target.max_numel(), 0)
    store = parameter_for(0, target).index(axis).store(UOp.const(0).cast(target.dtype))
    return Launch(sink_of(store, [axis]).call(target))


def sink_of(store: UOp, axes: Sequence[UOp]) -> UOp:
    sink: UOp = (store.end(*axes) if axes else store).sink(arg=KernelInfo())
    return sink
