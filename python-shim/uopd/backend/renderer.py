"""uopd's renderer, which tells tinygrad what a device can do and turns its UOps into text."""

from __future__ import annotations

import functools
from dataclasses import replace

from tinygrad.codegen.opt import tc
from tinygrad.dtype import dtypes
from tinygrad.helpers import ALLOW_TF32, USE_TC, Target
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, UOp, UPat

from uopd.backend.analysis.chip import LOCAL_BYTES, MOST_BLOCKS, THREADS, Chip
from uopd.backend.emit.text import text_of
from uopd.backend.emit.uops import LAYOUTS, program_of
from uopd.backend.ir.values import ARITHMETIC, DTYPES
from uopd.library import Session, UopdError

# tinygrad rewrites the ops that a renderer leaves out. Multiply-adds are fused by emit/uops.py,
# which knows which of them belong to a sum.
COMMON_OPS = set(ARITHMETIC) - {Ops.CAST, Ops.BITCAST, Ops.MULACC}
GPU_OPS = COMMON_OPS - {Ops.FDIV}
CPU_OPS = COMMON_OPS - {Ops.RECIPROCAL}


def arch_of(session: Session) -> str:
    device = session.device
    figures = session.status()["figures"]
    return str(Chip.reported(device.architecture, device.wave_size, device.workgroups, figures))


def tensor_cores(chip: Chip) -> list[tc.TensorCore]:
    """Returns those of tinygrad's tensor cores that the chip has, for tinygrad's own schedules and
    its search."""

    def is_native(core: tc.TensorCore) -> bool:
        shape = core.dims, core.threads, core.elements_per_thread[0], core.dtype_in is dtypes.float
        return chip.multiplies(LAYOUTS[shape], DTYPES[core.dtype_in], DTYPES[core.dtype_out])

    return list(filter(is_native, tc.cuda_sm89 + tc.amd_rdna3 + tc.amd_rdna4 + tc.amd_cdna_161616))


def block_index(index: UOp) -> UOp | None:
    """Makes a block index of an index that NOLOCALS leaves open. tinygrad would pick a block's
    shape at launch, but a program fixes its own."""
    return index.replace(arg=f"g{index.arg}") if index.arg.startswith("idx") else None


class UOPDRenderer(Renderer):
    shared_max = LOCAL_BYTES
    global_max = (MOST_BLOCKS,) * 3
    local_max = (THREADS,) * 3
    extra_matcher = PatternMatcher([(UPat(Ops.SPECIAL, name="index"), block_index)])

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._chip = Chip.parse(target.arch)
        self.suffix = target.arch  # BEAM's cache tells one device from another by this alone
        gpu = self.chip.is_gpu
        self.has_local, self.has_shared, self.has_threads = gpu, gpu, not gpu
        ops = GPU_OPS if gpu else CPU_OPS
        self.code_for_op = {op: str for op in ARITHMETIC if op in ops}  # only keys are read
        self._cores = tensor_cores(self.chip)

    @property
    def chip(self) -> Chip:
        """Returns the device's description, with tinygrad's present settings in it."""
        return replace(self._chip, allows_tf32=ALLOW_TF32.value, uses_matrix_units=USE_TC.value)

    @property
    def tensor_cores(self) -> list[tc.TensorCore]:  # type: ignore[override]
        """Returns the tensor cores that may be used now. tinygrad itself heeds ALLOW_TF32 only on
        devices that it knows by name."""
        return [core for core in self._cores if ALLOW_TF32 or core.dtype_in is not dtypes.float32]

    def render(self, uops: list[UOp]) -> str:
        info = uops[-1].arg
        name = info.function_name if isinstance(info, KernelInfo) else "unnamed"
        try:
            program = program_of(uops, not self._chip.is_gpu)
            return text_of(program, name, getattr(info, "schedule", ""))
        except UopdError as error:
            raise UopdError(f"uopd cannot run kernel {name}: {error}") from None


@functools.cache
def renderer_under(target: Target, without: tuple[str, ...], force: tuple[str, ...]) -> Renderer:
    """Returns a renderer for these values of UOPD_WITHOUT and UOPD_FORCE. They go into its target,
    since tinygrad keys its cache of programs by that."""
    chip = replace(Chip.parse(target.arch), without="/".join(without), force="/".join(force))
    return UOPDRenderer(replace(target, arch=str(chip)))
