"""Helpers for tests that look at single kernels."""

import re

from tinygrad import Tensor, UOp
from tinygrad.codegen import to_program
from tinygrad.helpers import Target
from tinygrad.uop.ops import KernelInfo, Ops

from uopd.backend.renderer import UOPDRenderer

CPU = "cpu,1,4"
SM75 = "sm_75,32,40,matrix_forms=nv_k8.f16.f32/nv_k8.f16.f16"
SM80_FORMS = "matrix_forms=nv_k8.f16.f32/nv_k16.f16.f32/nv_k16.bf16.f32/nv_tf32.f32.f32"
SM80 = f"sm_80,32,108,{SM80_FORMS}"
HOPPER = f"sm_90,32,132,staging_bytes=215040,{SM80_FORMS}"
GFX1100 = "gfx1100,32,48,matrix_forms=rdna3.f16.f32/rdna3.bf16.f32"
GFX1201 = "gfx1201,32,32,matrix_forms=rdna4.f16.f32/rdna4.bf16.f32"
GFX942 = "gfx942,64,304,matrix_forms=cdna_k16.f16.f32/cdna_k16.bf16.f32"


def renderer(arch):
    return UOPDRenderer(Target("UOPD", arch=arch))


def last_kernel(tensor):
    return [call for call in tensor.schedule_linear().src if call.src[0].op is Ops.SINK][-1]


def text_of(tensor, arch=HOPPER):
    """This ignores UOPD_FORCE. To force a schedule, add ",force=PATTERN" to the `arch`."""
    return to_program(last_kernel(tensor).src[0], renderer(arch)).src[2].arg


def schedule_of(tensor, arch=HOPPER):
    return text_of(tensor, arch).partition("\n")[0].rpartition("__")[2]


def lines_of(text, op):
    return re.findall(rf"^ *(?:%\d+ = )?{op}\b(.*)$", text, re.MULTILINE)


def custom(body, out, *inputs):
    """`out` after a kernel in UOps, unoptimised. `body` maps the buffers to its effect."""

    def kernel(*buffers):
        return UOp.sink(body(*buffers), arg=KernelInfo(name=body.__name__, opts_to_apply=()))

    return Tensor.custom_kernel(out, *inputs, fxn=kernel)[0]
