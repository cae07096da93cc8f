"""Helpers for tests that look at single kernels."""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

from tinygrad import Tensor, UOp
from tinygrad.codegen import to_program, to_program_cache
from tinygrad.engine.realize import runtime_cache
from tinygrad.helpers import Target
from tinygrad.uop.ops import KernelInfo, Ops

from uopd.backend.renderer import UOPDRenderer
from uopd.backend.schedules import choice, tiles

CPU = "cpu,1,4"
SM75 = "sm_75,32,40,matrix_forms=nv_k8.f16.f32/nv_k8.f16.f16"
SM80_FORMS = "matrix_forms=nv_k8.f16.f32/nv_k16.f16.f32/nv_k16.bf16.f32/nv_tf32.f32.f32"
SM80 = f"sm_80,32,108,{SM80_FORMS}"
HOPPER = f"sm_90,32,132,staging_bytes=149504,{SM80_FORMS}"
GFX1100 = "gfx1100,32,48,matrix_forms=rdna3.f16.f32/rdna3.bf16.f32"
GFX1201 = "gfx1201,32,32,matrix_forms=rdna4.f16.f32/rdna4.bf16.f32"
GFX942 = "gfx942,64,304,staging_bytes=49152,matrix_forms=cdna_k16.f16.f32/cdna_k16.bf16.f32"


def renderer(arch):
    return UOPDRenderer(Target("UOPD", arch=arch))


def last_kernel(tensor):
    return [call for call in tensor.schedule_linear().src if call.src[0].op is Ops.SINK][-1]


def text_of(tensor, arch=HOPPER):
    return to_program(last_kernel(tensor).src[0], renderer(arch)).src[2].arg


def schedule_of(tensor, arch=HOPPER):
    return text_of(tensor, arch).partition("\n")[0].rpartition("__")[2]


@contextmanager
def choosing(pick):
    """Every kernel, however small, takes the candidate that `pick` returns of all, cheapest first.
    If that is None, it takes the cheapest."""
    ranked, schedules = choice.ranked, [each._replace(least_work=0) for each in choice.SCHEDULES]

    def reranked(candidates):
        return [*filter(None, [pick(ranked(candidates))]), *ranked(candidates)]

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(choice, SCHEDULES=schedules, ranked=reranked))
        stack.enter_context(mock.patch.multiple(tiles, LEAST_SIDE=0, LEAST_DEPTH=0))
        for cache in (to_program_cache, runtime_cache):
            cache.clear()
            stack.callback(cache.clear)
        yield


def tiling_of(candidate):
    return candidate.write.args[1] if "_on_" in candidate.name else None


def lines_of(text, op):
    return re.findall(rf"^ *(?:%\d+ = )?{op}\b(.*)$", text, re.MULTILINE)


def custom(body, out, *inputs):
    """`out` after a kernel in UOps, unoptimised. `body` maps the buffers to its effect."""

    def kernel(*buffers):
        return UOp.sink(body(*buffers), arg=KernelInfo(name=body.__name__, opts_to_apply=()))

    return Tensor.custom_kernel(out, *inputs, fxn=kernel)[0]
