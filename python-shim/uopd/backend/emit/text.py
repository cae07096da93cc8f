"""Writes a program as the text that docs/programs.md describes."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad.dtype import dtypes
from tinygrad.uop.ops import UOp

from uopd.backend.ir.values import DTYPES, Program, Value

NAME_SIZE = 63
SHAPING = {"block", "thread"}  # they give the grid its size, used or not


def parameters_of(program: Program) -> list[UOp]:
    """In the order of a call's arguments. Scalars that have no slot yet come last, by name."""
    return sorted(program.parameters, key=lambda u: (u.arg.slot < 0, u.arg.slot, u.arg.name or ""))


def live(instructions: Sequence[Value]) -> list[Value]:
    used: set[object] = set()
    kept = []
    for value in reversed(instructions):
        if value.is_effect or value in used or value.op in SHAPING:
            used.update(value.operands)
            kept.append(value)
    return kept[::-1]


def text_of(program: Program, kernel: str, schedule: str) -> str:
    """It is named KERNEL__SCHEDULE, which messages and traces show."""
    suffix = f"__{schedule}" if schedule else ""
    lines, indent = [f"program {kernel[: NAME_SIZE - len(suffix)]}{suffix}"], ""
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
