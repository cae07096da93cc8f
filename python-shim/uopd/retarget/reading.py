"""Reads the steps that a batch file was made from, out of its "unscheduled".

The file may come from anyone. Whatever these functions let through is only ever compiled, and the
daemon verifies the result.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.helpers import prod
from tinygrad.uop.ops import UOp

from uopd.backend.analysis.kernel import is_buffer
from uopd.backend.callers.launches import Launch, Recording, base_of
from uopd.backend.callers.pool import Capacity
from uopd.backend.tinygrad.capture import Extent, Input
from uopd.backend.tinygrad.kernel_data import NAME, at, kernel_of, named
from uopd.checks import Check
from uopd.document import RANDOM_NAMES, Array, Integer, Json, Step
from uopd.library import UopdError
from uopd.together import MOST_ROWS

MOST_ELEMENTS = 1 << 48
KEPT_KINDS = "stored", "external"


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns a member that is missing, or is of the wrong type, into an error with its place."""
    try:
        yield
    except KeyError as error:
        raise UopdError(f"{place}: {error!s:.80} is missing") from error
    except Exception as error:  # tinygrad has many ways to refuse a uop
        cause = str(error).partition("\n")[0]
        raise UopdError(f"{place}: {cause:.300}") from error


def integer(value: Any, least: int, most: int) -> int:
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"expected {least} to {most}, found {number}")
    return number


def plain_name(text: Any) -> str:
    if not NAME.fullmatch(text):
        raise ValueError(f"{text!r:.40} is not a plain name")
    return str(text)


def typed(port: Json) -> tuple[DType, tuple[int, ...]]:
    shape = tuple(integer(size, 0, MOST_ELEMENTS) for size in port["shape"])
    return named("dtype", port["dtype"]), shape


def axes_of(ports: list[Json]) -> dict[str, list[str | None]]:
    return {port["name"]: list(port["axes"]) for port in ports if "axes" in port}


def outlasts_runs(listed: Json) -> bool:
    return listed["kind"] in KEPT_KINDS or bool(listed.get("state"))


class Reader:
    """`declared` has each buffer that the file lists and that is still needed, with its listing."""

    def __init__(self, document: Json, device: str) -> None:
        self.document, self.section, self.device = document, document["unscheduled"], device
        self.listed = {each["name"]: each for each in document["buffers"]}
        self.by_name: dict[str, Buffer] = {}
        self.buffers: list[UOp] = []
        self.kernels: list[UOp] = []
        for number, each in enumerate(self.section["buffers"]):
            with reading(f"buffer {number}"):
                self.buffers.append(self.new_buffer(*each))
        for number, each in enumerate(self.section["kernels"]):
            with reading(f"kernel {number}"):
                self.kernels.append(kernel_of(each, device))
        lasting = [name for name, each in self.listed.items() if outlasts_runs(each)]
        self.stored = frozenset(map(self.named, lasting))

    @property
    def declared(self) -> dict[Buffer, Json]:
        return {self.by_name[n]: each for n, each in self.listed.items() if n in self.by_name}

    def new_buffer(self, dtype: Any, size: Any, name: Any = None) -> UOp:
        count = integer(size, 1, MOST_ELEMENTS)
        uop: UOp = UOp.new_buffer(self.device, count, named("dtype", dtype))
        if name is not None:
            listed_dtype, shape = typed(self.listed[name])
            if name in self.by_name or prod(shape) * listed_dtype.itemsize != uop.nbytes():
                raise ValueError(f'it is not the buffer "{name}" that the file lists')
            self.by_name[name] = base_of(uop)
        return uop

    def named(self, name: str) -> Buffer:
        """Also makes those that no kernel takes."""
        if name not in self.by_name:
            self.new_buffer(self.listed[name]["dtype"], prod(typed(self.listed[name])[1]), name)
        return self.by_name[name]

    def steps(self) -> dict[str, Step]:
        steps = {}
        for entry, data in zip(self.document["entries"], self.section["entries"], strict=True):
            with reading(f'entry "{entry["name"]}"'):
                steps[entry["name"]] = self.step(entry, data)
        return steps

    def step(self, entry: Json, data: Json) -> Step:
        """Returns a step that has no calls yet."""
        ports = {port["name"]: self.port(port, data) for port in entry["inputs"]}
        arrays = [name for name, port in ports.items() if not isinstance(port, Integer)]
        inputs = [at(self.buffers, number, "buffer") for number in data["inputs"]]
        given = dict(zip(arrays, inputs, strict=True))
        outputs = {
            port["name"]: Array(self.extent(port["view"], given), *typed(port))
            for port in entry["outputs"]
        }
        launches = []
        for number, call in enumerate(data["calls"]):
            with reading(f"call {number}"):
                launches.append(self.launch(*call))
        checks = [self.check(given, *each) for each in data["checks"]]
        scratch = (each for each, listed in self.declared.items() if listed["kind"] == "scratch")
        keys = (each for name, each in self.by_name.items() if name.startswith(RANDOM_NAMES[0]))
        used = {buffer for launch in launches for buffer in launch.buffers}
        return Step(
            self.device,
            ports,
            (),
            outputs,
            self.stored,
            frozenset(scratch),
            Recording((*launches,), (*inputs,)),
            checks,
            self.capacity(*data["together"]) if "together" in data else None,
            axes_of(entry["inputs"]),
            axes_of(entry["outputs"]),
            random_stream=(next((key for key in keys if key in used), None), None),
            coupled_axes=entry.get("coupled", ()),
            allows_tf32=integer(data["tf32"], 0, 255),
        )

    def port(self, port: Json, data: Json) -> tuple[DType, tuple[int, ...]] | Integer:
        if "shape" in port:
            return typed(port)
        bounds = map(operator.index, (port["least"], port["most"]))
        return Integer(plain_name(data["variables"][port["name"]]), *bounds)

    def extent(self, view: Any, given: dict[str, UOp]) -> Extent:
        name, *span = [view] if isinstance(view, str) else view
        buffer = base_of(given[name]) if name in given else self.named(name)
        start, length = span or (0, buffer.nbytes)
        offset = integer(start, 0, buffer.nbytes)
        size = integer(length, 0, buffer.nbytes - offset)
        owner = Input(list(given).index(name)) if name in given else buffer
        return Extent(owner, offset, size, self.device)

    def check(self, given: dict[str, UOp], name: Any, view: Any, dtype: Any, *bounds: Any) -> Check:
        extent, (least, most) = self.extent(view, given), map(operator.index, bounds)
        return Check(plain_name(name), extent, named("dtype", dtype), least, most)

    def capacity(self, rows: Any, *room: Any) -> Capacity:
        sizes = (None if each is None else integer(each, 1, MOST_ELEMENTS) for each in room)
        return Capacity(integer(rows, 2, MOST_ROWS), *sizes)

    def launch(self, number: Any, *data: Any) -> Launch:
        kernel, arguments = at(self.kernels, number, "kernel"), list(map(self.argument, data))
        for parameter in filter(is_buffer, kernel.toposort()):
            if at(arguments, parameter.arg.slot, "argument").dtype is not parameter.dtype:
                raise ValueError(f"argument {parameter.arg.slot} has the wrong dtype")
        return Launch(kernel.call(*arguments))

    def argument(self, data: Any) -> UOp:
        if not isinstance(data, list):
            whole: UOp = at(self.buffers, data, "buffer")
            return whole
        number, offset, name, size = data
        buffer, dtype = self.argument(operator.index(number)), named("dtype", name)
        start = integer(offset, 0, buffer.nbytes())
        end = start + dtype.itemsize * integer(size, 1, (buffer.nbytes() - start) // dtype.itemsize)
        if start % (width := buffer.dtype.itemsize) or end % width:
            raise ValueError("a view cuts an element in two")
        view: UOp = buffer[start // width : end // width].bitcast(dtype)
        return view
