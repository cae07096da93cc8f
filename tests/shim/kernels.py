"""Helpers for tests that look at single kernels."""

import re

from tinygrad import Tensor, UOp
from tinygrad.codegen import to_program
from tinygrad.helpers import Target
from tinygrad.uop.ops import KernelInfo, Ops

from uopd.backend.renderer import UOPDRenderer

CPU, HOPPER = "cpu,1,4", "sm_90,32,132"


def renderer(arch):
    return UOPDRenderer(Target("UOPD", arch=arch))


def last_kernel(tensor):
    return [call for call in tensor.schedule_linear().src if call.src[0].op is Ops.SINK][-1]


def text_of(tensor, arch=HOPPER):
    return to_program(last_kernel(tensor).src[0], renderer(arch)).src[2].arg


def lines_of(text, op):
    return re.findall(rf"^ *(?:%\d+ = )?{op}\b(.*)$", text, re.MULTILINE)


def custom(body, out, *inputs):
    """`out` after a kernel in UOps, unoptimised. `body` maps the buffers to its effect."""

    def kernel(*buffers):
        return UOp.sink(body(*buffers), arg=KernelInfo(name=body.__name__, opts_to_apply=()))

    return Tensor.custom_kernel(out, *inputs, fxn=kernel)[0]
