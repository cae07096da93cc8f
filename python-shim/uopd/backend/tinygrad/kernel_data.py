"""Writes an unscheduled kernel as JSON, and reads it back. docs/batch-files.md has the format.

What is read may come from anyone. It can name only the ops, axes and fields that are listed here,
and all its text must be plain names, since tinygrad puts a variable's name into Python source.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

from tinygrad.dtype import AddrSpace, DType, Invalid, dtypes
from tinygrad.uop.ops import AxisType, GroupOp, KernelInfo, Ops, ParamArg, UOp

from uopd.backend.ir.values import DTYPES

MOST_UOPS, MOST_NESTING = 1 << 18, 4  # in a kernel, and of the arrays in a uop's argument
NAME = re.compile(r"[A-Za-z_]\w{0,254}", re.ASCII)

STRUCTURE = (
    "sink param buffer const stack range end index load store reduce cast bitcast after group"
)
OPS = {*(Ops[name.upper()] for name in STRUCTURE.split()), *GroupOp.ALU, *GroupOp.Movement}
AXES = AxisType.WEAK, AxisType.REDUCE, AxisType.LOOP, AxisType.GLOBAL  # those that any device has
SPACES = AddrSpace.GLOBAL, AddrSpace.ALU, AddrSpace.REG
UNSIZED = {dtypes.void: "void", dtypes.weakint: "int", dtypes.weakfloat: "float"}

# For each tag, what its names stand for.
NAMED: dict[str, dict[str, Any]] = {
    "dtype": {name: dtype for dtype, name in (DTYPES | UNSIZED).items()},
    "op": {each.name.lower(): each for each in OPS},
    "axis": {each.name.lower(): each for each in AXES},
    "space": {each.name.lower(): each for each in SPACES},
    "value": {"invalid": Invalid},
}
NAMES = {id(each): (tag, name) for tag, names in NAMED.items() for name, each in names.items()}
RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "param": (ParamArg, ("slot", "dtype", "vmin_vmax", "multiple_of", "name", "addrspace")),
    "kernel": (KernelInfo, ("name", "opts_to_apply")),
}


class NotPortableError(Exception):
    """The kernel holds something that is not the same on every device, and this says what."""


def name_of(thing: object) -> str:
    if id(thing) not in NAMES:
        raise NotPortableError(f"it has {thing}")
    return NAMES[id(thing)][1]


def named(tag: str, name: object) -> Any:
    if not isinstance(name, str) or name not in NAMED[tag]:
        raise ValueError(f"{name!r:.40} is no {tag}")
    return NAMED[tag][name]


def at(items: list[Any], index: object, what: str) -> Any:
    if type(index) is not int or not 0 <= index < len(items):
        raise ValueError(f"there is no {what} {index!r:.40}")
    return items[index]


@functools.lru_cache(maxsize=4096)
def data_of(sink: UOp) -> list[Any]:
    numbers = {uop: number for number, uop in enumerate(sink.toposort())}
    if len(numbers) > MOST_UOPS or any(uop.tag is not None for uop in numbers):
        raise NotPortableError(f"it is scheduled already, or has over {MOST_UOPS} uops")
    return [
        [name_of(uop.op), name_of(uop.dtype), [numbers[each] for each in uop.src]]
        + ([] if uop.arg is None else [written(uop.arg)])
        for uop in numbers
    ]


def written(argument: Any) -> Any:
    if argument is None or isinstance(argument, bool):
        return argument
    if id(argument) in NAMES:
        return dict([NAMES[id(argument)]])
    if type(argument) is int:
        return argument if argument.bit_length() < 64 else {"integer": str(argument)}
    if isinstance(argument, float):
        return {"float": repr(float(argument))}
    if isinstance(argument, str) and NAME.fullmatch(argument):
        return argument
    if isinstance(argument, tuple):
        return list(map(written, argument))
    if isinstance(argument, ParamArg) and not isinstance(argument.device, tuple):
        return {"param": fields_of(dataclasses.replace(argument, device=None), "param")}
    if type(argument) is KernelInfo:
        renamed = dataclasses.replace(argument, name=argument.function_name)
        return {"kernel": fields_of(renamed, "kernel")}
    raise NotPortableError(f"it has {argument!r:.80}")


def fields_of(record: Any, tag: str) -> dict[str, Any]:
    found = {
        field.name: getattr(record, field.name)
        for field in dataclasses.fields(record)
        if getattr(record, field.name) != field.default
    }
    if others := found.keys() - RECORDS[tag][1]:
        raise NotPortableError(f"it sets {', '.join(sorted(others))}")
    return {name: written(value) for name, value in found.items()}


def kernel_of(data: Any, device: str) -> UOp:
    """Raises ValueError, which says what is wrong and where, for what is not a kernel."""
    if not isinstance(data, list) or not 0 < len(data) <= MOST_UOPS:
        raise ValueError(f"expected an array of 1 to {MOST_UOPS} uops")
    uops: list[UOp] = []
    for each in data:
        try:
            uops.append(uop_of(uops, device, *each))
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"uop {len(uops)}: {error}") from error
    if uops[-1].op is not Ops.SINK or not isinstance(uops[-1].arg, KernelInfo):
        raise ValueError("its last uop is not a kernel's sink")
    return uops[-1]


def uop_of(
    earlier: list[UOp], device: str, op: Any, dtype: Any, sources: Any, argument: Any = None
) -> UOp:
    inputs = tuple(at(earlier, number, "earlier uop") for number in sources)
    kind: DType = named("dtype", dtype)
    argument = read(argument, MOST_NESTING)
    if isinstance(argument, ParamArg) and argument.addrspace is AddrSpace.GLOBAL:
        argument = dataclasses.replace(argument, device=device)
    if op == "const" and isinstance(argument, float):
        argument = dtypes.weakfloat.const(argument)  # tells 0.0 from -0.0
    return UOp(named("op", op), kind, inputs, argument)


def read(data: Any, depth: int) -> Any:
    if depth < 0:
        raise ValueError("its argument is nested too deeply")
    if data is None or isinstance(data, int) or (isinstance(data, str) and NAME.fullmatch(data)):
        return data
    if isinstance(data, list):
        return tuple(read(each, depth - 1) for each in data)
    tag, value = next(iter(data.items())) if isinstance(data, dict) and len(data) == 1 else ("", "")
    if tag in NAMED:
        return named(tag, value)
    if tag in ("integer", "float") and isinstance(value, str):
        return int(value) if tag == "integer" else float(value)
    if tag in RECORDS and isinstance(value, dict) and value.keys() <= {*RECORDS[tag][1]}:
        return RECORDS[tag][0](**{name: read(each, depth - 1) for name, each in value.items()})
    raise ValueError(f"{data!r:.60} is no argument")
