"""Writes a program as the text that docs/programs.md describes."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.ir.values import DTYPES, Program, Value

NAME_SIZE = 63
SHAPING = {"block", "thread"}  # they give the grid its size, used or not


def parameters_of(program: Program) -> list[UOp]:
    """Returns the parameters in the order of a call's arguments. Scalars that have no slot yet come
    last, by name."""

    def rank(parameter: UOp) -> tuple[bool, int, str]:
        return parameter.arg.slot < 0, parameter.arg.slot, parameter.arg.name or ""

    return sorted(program.parameters, key=rank)


def live(instructions: Sequence[Value]) -> list[Value]:
    """Returns the instructions that are left once dead code is removed."""
    used: set[object] = set()
    kept = []
    for value in reversed(instructions):
        if value.is_effect or value in used or value.op in SHAPING:
            used.update(value.operands)
            kept.append(value)
    return kept[::-1]


def text_of(program: Program, kernel: str, schedule: str) -> str:
    """Returns the program's text. Its name is KERNEL__SCHEDULE, which messages and traces show."""
    suffix = f"__{schedule}" if schedule else ""
    lines = [f"program {kernel[: NAME_SIZE - len(suffix)]}{suffix}"]
    indent = ""
    labels: dict[object, str] = {}
    declared = [program.parameters[uop] for uop in parameters_of(program)]
    for value in declared + live(program.body):
        words = [labels.get(operand) or str(operand) for operand in value.operands]
        if value.op in ("load", "store") and words[-1] == "0":
            words.pop()
        if value.op == "end":
            indent = indent[2:]
        start = indent
        if not value.is_effect:
            labels[value] = f"%{len(labels)}"
            start += f"{labels[value]} = "
        lines.append(" ".join((start + value.op + type_of(value), *words)))
        if value.op in ("range", "loop"):
            indent += "  "
    return "\n".join((*lines, ""))


def type_of(value: Value) -> str:
    if value.dtype is dtypes.void:
        return ""
    return f" {DTYPES[value.dtype]}x{value.lanes}" if value.lanes > 1 else f" {DTYPES[value.dtype]}"
