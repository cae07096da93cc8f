"""Reads an AMD code object that holds one kernel. LLVM's "AMDGPU Usage" describes the format."""

import struct
from pathlib import Path

LOADED_SEGMENT, DYNAMIC_SYMBOLS, RELOCATIONS = 1, 11, 4


class CodeObject:
    def __init__(self, path):
        self.file = Path(path).read_bytes()
        (flags,) = struct.unpack_from("<I", self.file, 48)
        self.family = {0x4C: "cdna", 0x48: "rdna4", 0x4E: "rdna4"}.get(flags & 0xFF, "rdna3")
        self.image = self._load()
        ((self.kernel, descriptor),) = self._descriptors()
        self.local_bytes, self.scratch_bytes, entry, self.resources, self.properties = (
            struct.unpack_from("<II8xq28xIH", self.image, descriptor)
        )
        self.entry = descriptor + entry

    def _table(self, offset_at, count_at, layout):
        (offset,) = struct.unpack_from("<Q", self.file, offset_at)
        (count,) = struct.unpack_from("<H", self.file, count_at)
        return list(
            struct.iter_unpack(layout, self.file[offset:][: count * struct.calcsize(layout)])
        )

    def _load(self):
        image = bytearray()
        for kind, _, offset, address, _, stored, size, _ in self._table(32, 56, "<IIQQQQQQ"):
            if kind == LOADED_SEGMENT:
                image = image.ljust(address + size, b"\0")
                image[address : address + stored] = self.file[offset : offset + stored]
        return image

    def _descriptors(self):
        sections = self._table(40, 60, "<4xI16xQQI20x")
        for kind, offset, size, link in sections:
            assert kind != RELOCATIONS, "the code needs relocating"
            if kind == DYNAMIC_SYMBOLS:
                names = self.file[sections[link][1] :]
                for name, address in struct.iter_unpack("<I4xQ8x", self.file[offset:][:size]):
                    if (text := names[name : names.index(0, name)].decode()).endswith(".kd"):
                        yield text.removesuffix(".kd"), address

    def metadata(self, key):
        """A number or truth value of the kernel's note, which is in MessagePack."""
        at = self.file.index(bytes([0xA0 + len(key)]) + key.encode()) + 1 + len(key)
        tag = self.file[at]
        if width := {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(tag):
            return int.from_bytes(self.file[at + 1 :][:width], "big")
        return {0xC2: False, 0xC3: True}.get(tag, tag)
