"""Makes the passes over large kernels take small ones, and shows what they made."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from kernels import choosing
from tinygrad import Device, Tensor
from tinygrad.codegen import to_program
from tinygrad.engine.realize import run_linear
from tinygrad.helpers import Context, Target
from tinygrad.uop.ops import Ops

from uopd.backend import compiler, templates
from uopd.backend.regions import attention, layouts, splitting, squares, sweep_parts
from uopd.backend.schedules import choice

CACHED = (
    compiler.is_large,
    splitting.pieces_of,
    attention.parts_of,
    layouts.joined,
    choice.cycles,
    templates.template_for,
)


@contextmanager
def redrawing(device, *patches, pick=lambda candidates: None, **figures):
    """`figures` replace those of the device's chip."""
    renderer = Device[device].renderer
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(renderer, "chip", replace(renderer.chip, **figures)),
            mock.patch.object(compiler, "LARGE", 0),
            mock.patch.object(squares, "LEAST_SCORES", 0),
            mock.patch.multiple(splitting, LEAST_WORK=0, LEAST_PARTED_WORK=0),
            Context(DEV=Target(device=device)),
            choosing(pick),
            *patches,
        ):
            stack.enter_context(patch)
        for function in CACHED:
            function.cache_clear()
            stack.callback(function.cache_clear)
        yield


def always_sweeping():
    """A patch with which a sweep seems to cost nothing."""
    planned = sweep_parts.planned

    def free(sweep, schedule, *rest):
        return planned(sweep, schedule, *rest)._replace(cycles=-1e18 * ("attention" in schedule))

    return mock.patch.object(sweep_parts, "planned", free)


def family(name):
    """Picks the cheapest candidate of that family, where there is one."""
    return lambda candidates: next((each for each in candidates if each.family == name), None)


def run(*tensors):
    """Their values, and the family of each kernel's schedule."""
    tensors = [each.contiguous() for each in tensors]
    linear, variables = Tensor.linear_with_vars(*tensors)
    bodies = [call.src[0] for call in linear.src if call.src[0].op is not Ops.COPY]
    texts = [to_program(body, Device[tensors[0].device].renderer).src[2].arg for body in bodies]
    run_linear(linear, variables)
    names = (text.partition("\n")[0].rpartition("__")[2].partition("_")[0] for text in texts)
    return [each.float().numpy() for each in tensors], list(names)


def random_tensor(random, dtype, *shape):
    """And its values in float64."""
    tensor = Tensor(random.standard_normal(shape).astype(np.float32)).cast(dtype).realize()
    return tensor, tensor.float().numpy().astype(np.float64)
