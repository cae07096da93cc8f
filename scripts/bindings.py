"""Writes python-shim/uopd/abi.py from protocol/uopd.h, as clang reads it.

Run it after a change to the header; a test fails until then.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
HEADER, MODULE = ROOT / "protocol" / "uopd.h", ROOT / "python-shim" / "uopd" / "abi.py"

Node = dict[str, Any]

PREAMBLE = '''"""protocol/uopd.h for ctypes. scripts/bindings.py writes this file."""

import ctypes as c
import enum
from typing import Any
'''
SCALARS = {"void": "None", "size_t": "c.c_size_t", "enum uopd_status": "c.c_int"}


def class_name(tag: str) -> str:
    return tag.removeprefix("uopd_").title().replace("_", "")


def ctype(spelling: str, in_struct: bool = False) -> str:
    """A function takes most pointers untyped, so that bytes and `byref` pass at no cost."""
    spelling = " ".join(re.sub(r"\bconst\b", "", spelling).replace("*", " * ").split())
    if array := re.fullmatch(r"(.*?) ?\[(\d+)\]", spelling):
        return f"{ctype(array[1], in_struct)} * {array[2]}"
    if spelling == "char *":
        return "c.c_char_p"
    if pointer := re.fullmatch(r"struct (\w+) \*", spelling):
        return f"c.POINTER({class_name(pointer[1])})"
    if in_struct and spelling.endswith(" *"):
        return f"c.POINTER({ctype(spelling[:-2], in_struct)})"
    if "*" in spelling:
        return "c.c_void_p"
    return SCALARS.get(spelling) or f"c.c_{spelling.removesuffix('_t')}"


def children(node: Node, kind: str) -> list[Node]:
    return [child for child in node.get("inner", []) if child["kind"] == kind]


def enumeration(node: Node) -> Iterator[str]:
    yield f"class {class_name(node['name'])}(enum.IntEnum):"
    value = -1
    for member in children(node, "EnumConstantDecl"):
        given = children(member, "ConstantExpr")
        value = int(given[0]["value"]) if given else value + 1
        yield f"    {member['name'].removeprefix('UOPD_')} = {value}"


def structure(node: Node) -> Iterator[str]:
    yield f"class {class_name(node['name'])}(c.Structure):"
    yield "    _fields_ = ("
    for field in children(node, "FieldDecl"):
        yield f"        ({field['name']!r}, {ctype(field['type']['qualType'], in_struct=True)}),"
    yield "    )"


def signature(node: Node) -> str:
    result = node["type"]["qualType"].partition("(")[0]
    types = [result, *(each["type"]["qualType"] for each in children(node, "ParmVarDecl"))]
    return f"    {node['name']!r}: [{', '.join(map(ctype, types))}],"


def source() -> str:
    dump = ["clang", "-fsyntax-only", "-Xclang", "-ast-dump=json", "-xc", str(HEADER)]
    unit = json.loads(subprocess.check_output(dump))
    unit["inner"] = [node for node in unit["inner"] if node.get("name", "").startswith("uopd_")]
    lines = [PREAMBLE]
    for node in children(unit, "EnumDecl"):
        lines += enumeration(node)
    for node in children(unit, "RecordDecl"):
        lines += structure(node) if node.get("completeDefinition") else ()
    lines += ["# name: [result, arguments...]", "FUNCTIONS: dict[str, list[Any]] = {"]
    lines += [*map(signature, children(unit, "FunctionDecl")), "}"]
    tidy = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(MODULE)]
    return subprocess.check_output(tidy, input="\n".join(lines), text=True, cwd=ROOT)


if __name__ == "__main__":
    MODULE.write_text(source())
