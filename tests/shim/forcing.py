"""Makes the passes over large kernels take small ones, and shows what they made."""

from dataclasses import replace

import numpy as np
from tinygrad import Device, Tensor
from tinygrad.codegen import to_program
from tinygrad.engine.realize import run_linear
from tinygrad.helpers import Context, Target
from tinygrad.uop.ops import Ops

from uopd.backend.analysis.chip import CARDS, Chip


def forcing(device, *force, without="", card=None, **figures):
    """A context in which `device` is the default one, and takes the rewrites and schedules that
    `force` names wherever they are legal. It poses as the `card`, with these `figures`.
    To pose as a GPU, pass `devices["cpu:gpu", "interpret"]`."""
    arch = str(replace(CARDS[card] if card else Chip.parse(Device[device].arch), **figures))
    return Context(
        DEV=[Target(device, arch=arch), Target("UOPD", arch=arch)],
        UOPD_FORCE=",".join(map(str, force)) or "any",
        UOPD_WITHOUT=f"cache,{without}",
    )


def run(*tensors):
    """Their values, and the family of each kernel's schedule."""
    values, names = run_named(*tensors)
    return values, [name.partition("_")[0] for name in names]


def run_named(*tensors):
    """Their values, and the whole name of each kernel's schedule."""
    tensors = [each.contiguous() for each in tensors]
    linear, variables = Tensor.linear_with_vars(*tensors)
    bodies = [call.src[0] for call in linear.src if call.src[0].op is not Ops.COPY]
    texts = [to_program(body, Device[tensors[0].device].renderer).src[2].arg for body in bodies]
    run_linear(linear, variables)
    names = (text.partition("\n")[0].rpartition("__")[2] for text in texts)
    return [each.float().numpy() for each in tensors], list(names)


def random_tensor(random, dtype, *shape):
    """And its values in float64."""
    tensor = Tensor(random.standard_normal(shape).astype(np.float32)).cast(dtype).realize()
    return tensor, tensor.float().numpy().astype(np.float64)
