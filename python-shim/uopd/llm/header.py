"""Reads the settings of a GGUF file, and where its tensors lie."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from uopd.library import UopdError

VERSIONS = 2, 3
MOST_TENSORS, MOST_SETTINGS, MOST_AXES = 1 << 16, 1 << 12, 4
MOST_ELEMENTS, MOST_TEXT_BYTES = 1 << 22, 1 << 26  # of one setting
SCALARS = dict(zip(range(13), "BbHhIif?__Qqd", strict=True))  # each type's code in `struct`


class Stored(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # innermost first
    offset: int  # from the end of the header

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.shape) // weights * size)


class Header(NamedTuple):
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]

    @property
    def architecture(self) -> str:
        return str(self.settings.get("general.architecture"))

    def own(self, key: str, default: Any = None) -> Any:
        """Returns one of the architecture's settings."""
        return self.settings.get(f"{self.architecture}.{key}", default)


class Reader:
    """The `gguf` package's own reader takes many seconds over a large vocabulary."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def take(self, size: int) -> bytes:
        data = self.file.read(size)
        if len(data) < size:
            raise UopdError(f"it is cut short within its header, at byte {self.file.tell()}")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise UopdError(f"its header is damaged: it gives {count} {what}")
        return count

    def text(self) -> str:
        return self.take(self.count("bytes of text", MOST_TEXT_BYTES)).decode()

    def value(self, kind: GGUFValueType) -> Any:
        if kind is not GGUFValueType.ARRAY:
            return self.text() if kind is GGUFValueType.STRING else self.number(SCALARS[kind])
        element = GGUFValueType(self.number("I"))
        if element is GGUFValueType.ARRAY:
            raise UopdError("its header has an array of arrays")
        return [self.value(element) for _ in range(self.count("elements", MOST_ELEMENTS))]

    def setting(self) -> tuple[str, Any]:
        return self.text(), self.value(GGUFValueType(self.number("I")))

    def tensor(self) -> tuple[str, Stored]:
        name = self.text()
        shape = tuple(self.number("Q") for _ in range(self.count("axes", MOST_AXES, "I")))
        return name, Stored(GGMLQuantizationType(self.number("I")), shape, self.number("Q"))

    def header(self) -> Header:
        if self.file.read(4) != b"GGUF":
            raise UopdError('it is not a GGUF file, which would start with "GGUF"')
        if (version := self.number("I")) not in VERSIONS:
            raise UopdError(f"it has GGUF version {version}, and not 2 or 3 in little-endian order")
        tensors = self.count("tensors", MOST_TENSORS)
        settings = dict(self.setting() for _ in range(self.count("settings", MOST_SETTINGS)))
        return Header(settings, dict(self.tensor() for _ in range(tensors)))


def read_header(path: Path) -> Header:
    """Raises UopdError unless the file has all the bytes that its header promises."""
    with path.open("rb") as file:
        try:
            header = Reader(file).header()
            start = file.tell() + -file.tell() % header.settings.get("general.alignment", 32)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise UopdError(f"its header is damaged: {error}") from error
    needed = start + max((each.offset + each.size for each in header.tensors.values()), default=0)
    if (size := path.stat().st_size) < needed:
        raise UopdError(f"it is cut short: it has {size} bytes, and its tensors need {needed}")
    return header
