"""What the daemon reports of its device, from which schedules take their limits and costs.

tinygrad pickles a renderer into its compile processes as its target alone, and those may not open a
device. So a chip is also a string, the target's `arch`: "sm_90,32,132,cache_bytes=52428800,...".

A chip also holds the settings that change what the compiler makes. Every cache has the chip in its
key, so none can give an answer that was worked out under other settings.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from uopd.library import UopdError

THREADS = 512  # of a GPU's workgroup
WAVE = 32  # threads that can shuffle, on any GPU
VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that a GPU's caches move
LINE_BYTES = 128  # a workgroup's own cache serves one line in a cycle
LOCAL_BYTES = 48 << 10  # of a block
PRIVATE_BYTES = 8 << 10  # of a thread
MOST_BLOCKS = 2**31 - 1

SM80_FORMS = "nv_k16.f16.f32/nv_k16.f16.f16/nv_k16.bf16.f32/nv_k8.f16.f32/nv_k8.f16.f16/"
SM80_FORMS += "nv_tf32.f32.f32"
RDNA3_FORMS = "rdna3.f16.f32/rdna3.bf16.f32"
CDNA_FORMS = "cdna_k16.f16.f32/cdna_k16.bf16.f32"


@dataclass(frozen=True)
class Chip:
    """A chip describes a device. Rates are those of one workgroup in one cycle, and the defaults
    stand for what the daemon does not report."""

    architecture: str
    wave_size: int
    workgroups: int
    memory_bytes: int = 14
    cache_bytes: int = 50 << 20  # the cache's size, for all workgroups together
    vector_multiply_adds: int = 128
    matrix_multiply_adds: int = 2048
    staging_bytes: int = 0  # of local memory for the wire's stages; 0 if it emulates them
    matrix_forms: str = ""  # "LAYOUT.IN.OUT" for each native `wmma`, with slashes between
    simd_width: int = 8  # float32s in a CPU's SIMD vector; narrower vectors count as 8
    wait_ns: int = 1000  # how long a wait for other workgroups' results takes
    lacks_tma: int = 0  # 1 if there is no TMA, so that threads must fill the stages themselves

    allows_tf32: int = 0  # tinygrad's ALLOW_TF32
    uses_matrix_units: int = 1  # tinygrad's TC
    without: str = ""  # the switches that are off, with slashes between
    # For tests, with slashes between. Any word waives the sizes below which a rewrite does not pay.
    # A number seeds a random choice among the legal ones, and a pattern prefers those it names.
    force: str = ""

    @staticmethod
    def reported(architecture: str, wave: int, workgroups: int, figures: Mapping[str, Any]) -> Chip:
        """Returns the chip that the daemon describes. `figures` are those of its status, in which 0
        means unknown."""
        if architecture.startswith("cpu:"):
            return CARDS[architecture.removeprefix("cpu:")]
        if architecture == "cpu":
            simd_width = 16 if wave == 1 and figures.get("vector_multiply_adds", 0) >= 32 else 8
            forms = SM80_FORMS if wave > 1 else ""
            return Chip(architecture, wave, workgroups, matrix_forms=forms, simd_width=simd_width)
        cycles = figures.get("cycles_per_second", 0) * figures.get("units", 0)
        known = {
            **figures,
            "memory_bytes": round(figures["memory_bytes_per_second"] / cycles) if cycles else 0,
            "matrix_forms": "/".join(map(".".join, figures.get("matrix_forms", ()))),
        }
        rest = {field.name: known[field.name] for field in OPTIONAL_FIELDS if known.get(field.name)}
        return Chip(architecture, wave, workgroups, **rest)

    @staticmethod
    def parse(arch: str) -> Chip:
        kinds: dict[str, Any] = {field.name: type(field.default) for field in OPTIONAL_FIELDS}
        if parts := re.fullmatch(r"(\w+),(\d+),(\d+)((?:,\w+=[^,]*)*)", arch):
            try:
                given = re.findall(r",(\w+)=([^,]*)", parts[4])
                rest = {name: kinds[name](value) for name, value in given}
                return Chip(parts[1], int(parts[2]), int(parts[3]), **rest)
            except (KeyError, ValueError):
                pass
        raise UopdError(
            f'the arch "{arch}" is not ARCHITECTURE,WAVE_SIZE,WORKGROUPS, '
            "such as sm_90,32,132; with plain DEV=UOPD the daemon says what it has"
        )

    def __str__(self) -> str:
        given = ((field, getattr(self, field.name)) for field in OPTIONAL_FIELDS)
        rest = "".join(f",{field.name}={value}" for field, value in given if value != field.default)
        return f"{self.architecture},{self.wave_size},{self.workgroups}{rest}"

    @property
    def is_gpu(self) -> bool:
        return self.wave_size > 1

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def has_stages(self) -> bool:
        """Says whether TMA can feed the matrix units. Without it, stages fill too slowly."""
        return bool(self.staging_bytes and self.uses_matrix_units and not self.lacks_tma)

    @property
    def threads(self) -> int:
        """Returns how many threads a GPU's worker runs at once."""
        return self.workgroups * THREADS

    def pays(self, amount: float, least: float) -> bool:
        """Says whether there is enough of something to be worth a rewrite that is legal at any
        size. Under UOPD_FORCE there always is."""
        return amount >= least or bool(self.force)

    def has(self, switch: str) -> bool:
        return switch not in self.without.split("/")

    def multiplies(self, layout: str, operands: str, sums: str = "f32") -> bool:
        """Says whether the chip has a matrix instruction. All three arguments are named as on the
        wire."""
        return f"{layout}.{operands}.{sums}" in self.matrix_forms.split("/")


OPTIONAL_FIELDS = fields(Chip)[3:]  # those that an arch gives by name

# The cards that the CPU can pose as, by emulating their matrix instructions: an A100, an H100, an
# RX 7900 XTX and an MI300X.
CARDS = {
    card.architecture: card
    for card in (
        Chip("sm_80", 32, 107, 10, 40 << 20, 64, 1024, matrix_forms=SM80_FORMS),
        Chip("sm_90", 32, 131, 13, 50 << 20, 128, 2048, 210 << 10, SM80_FORMS),
        Chip("gfx1100", 32, 47, 8, 6 << 20, 128, 512, matrix_forms=RDNA3_FORMS, wait_ns=2000),
        Chip("gfx942", 64, 303, 8, 4 << 20, 64, 1024, matrix_forms=CDNA_FORMS, wait_ns=13200),
    )
}
