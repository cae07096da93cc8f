"""What tinygrad may ask of each kind of device.

A renderer is pickled into compile processes as its target alone, and those may not open a device.
So all that it knows of the device is in `target.arch`: "ARCHITECTURE,WAVE_SIZE,WORKGROUPS".
"""

from __future__ import annotations

import re

from tinygrad.codegen.opt import tc
from tinygrad.dtype import dtypes
from tinygrad.helpers import ALLOW_TF32, Target
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from uopd.backend import text, tile_text
from uopd.library import Device, UopdError

MAX_THREADS = 512
MAX_LOCAL_BYTES = 48 << 10
MAX_BLOCKS = 2**31 - 1

# tinygrad rewrites the ops that a renderer leaves out. A CPU gets polynomials, which vectorise, for
# library calls. Multiply-adds are fused by text.py, which knows how often a product is used.
COMMON_OPS = set(text.ARITHMETIC) - {Ops.CAST, Ops.BITCAST, Ops.MULACC}
GPU_OPS = COMMON_OPS - {Ops.FDIV}
CPU_OPS = COMMON_OPS - {Ops.RECIPROCAL, Ops.EXP2, Ops.LOG2, Ops.SIN}


def arch_of(device: Device) -> str:
    return f"{device.architecture},{device.wave_size},{device.workgroups}"


def matrix_units(architecture: str) -> list[tc.TensorCore]:
    """The tensor cores that are native there. A CPU that poses as a GPU has those of sm_80."""
    if architecture == "cpu":
        return tc.cuda_sm80
    if version := re.match(r"sm_(\d+)", architecture):
        return tc.get_cuda(version[0]) if int(version[1]) >= 80 else []
    for prefixes, cores in (
        ("gfx11", tc.amd_rdna3),
        ("gfx120", tc.amd_rdna4),
        (("gfx94", "gfx95"), tc.amd_cdna_161616),
    ):
        if architecture.startswith(prefixes):
            return [core for core in cores if core.dtype_out is dtypes.float32]
    return []


def block_index(index: UOp) -> UOp | None:
    """Under NOLOCALS tinygrad picks a block's shape at launch, but a program fixes its own."""
    return index.replace(arg=f"g{index.arg}") if index.arg.startswith("idx") else None


class UOPDRenderer(Renderer):
    shared_max = MAX_LOCAL_BYTES
    global_max = (MAX_BLOCKS,) * 3
    local_max = (MAX_THREADS,) * 3
    extra_matcher = PatternMatcher([(UPat(Ops.SPECIAL, name="index"), block_index)])

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not (parts := re.fullmatch(r"(\w+),(\d+),(\d+)", target.arch)):
            raise UopdError(
                f'the arch "{target.arch}" is not ARCHITECTURE,WAVE_SIZE,WORKGROUPS, '
                "such as sm_90,32,132; with plain DEV=UOPD the daemon says what it has"
            )
        self.architecture, self.wave_size, self.workgroups = parts[1], int(parts[2]), int(parts[3])
        self.suffix = target.arch  # BEAM's cache tells one device from another by this alone
        gpu = self.wave_size > 1
        self.has_local, self.has_shared, self.has_threads = gpu, gpu, not gpu
        ops = GPU_OPS if gpu else CPU_OPS
        self.code_for_op = {op: str for op in text.ARITHMETIC if op in ops}  # only keys are read
        self._matrix_units = matrix_units(self.architecture) if gpu else []

    @property
    def tensor_cores(self) -> list[tc.TensorCore]:  # type: ignore[override]
        """tinygrad itself heeds ALLOW_TF32 only on devices that it knows by name."""
        return [
            core for core in self._matrix_units if ALLOW_TF32 or core.dtype_in is not dtypes.float32
        ]

    def render(self, uops: list[UOp]) -> str:
        return tile_text.render(uops) or text.render(uops)
