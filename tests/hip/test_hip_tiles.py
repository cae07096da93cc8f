"""Tiled contractions as AMD machine code: what they spill, and what they compute."""

import time

import numpy as np
import pytest
from cards import TARGETS
from forcing import forcing
from shim.kernels import text_of
from shim.products import check_product
from test_hip_machine_code import batch_of
from tinygrad import Context, Device, Tensor
from tinygrad.helpers import Target
from workloads import WORKLOADS, texts_of

from uopd.backend.renderer import arch_of

SECONDS = 900
pytestmark = [pytest.mark.timeout(SECONDS), pytest.mark.parametrize("target", TARGETS)]


def test_real_layers_use_the_matrix_instructions_and_spill_no_registers(card, target):
    card.env["STAND_IN_TARGET"] = target
    layers = (
        "square matmul",
        "linear layer",
        "3x3 convolution",
        "prompt in Q4_K and half",
        "causal attention",
    )
    with card.serve("compile").session() as session:
        with Context(DEV=Target("UOPD", arch=arch_of(session)), UOPD_WITHOUT="cache"):
            texts = [max(texts_of(WORKLOADS[name]()), key=len) for name in layers]
        assert all(" wmma " in text for text in texts)
        session.run(batch_of(session, texts))
        session.synchronize()
        while session.status()["compiling"]:
            time.sleep(0.05)
    natives = card.code_objects("native")
    assert [code.scratch_bytes for code in natives] == [0] * len(layers)


def multiply_small_tiles():
    """Returns the largest error, for half and for float32."""
    # The emulator stores the wrong registers if gfx942's matrix sums go to local memory.
    with forcing("UOPD", "*_on_*x1", without="splitting"):
        return errors_of_small_tiles()


def errors_of_small_tiles():
    x, y = (np.random.default_rng(0).integers(-8, 8, shape) for shape in ((40, 72), (72, 24)))
    errors = []
    for dtype in (np.float16, np.float32):
        a, b = Tensor(x.astype(dtype)).realize(), Tensor(y.astype(dtype)).realize()
        assert "_on_" in text_of(a @ b, Device.default.renderer.target.arch).splitlines()[0]
        errors.append(np.abs(a.matmul(b, dtype="float").numpy() - x @ y).max())
    return errors


def test_tiles_agree_with_numpy_in_the_emulator(card, emulator, target):
    card.env |= {"STAND_IN_TARGET": target, "STAND_IN_EMULATOR": emulator}
    assert card.serve("compile").call(multiply_small_tiles, timeout=SECONDS) == [0, 0]


def test_the_product_op_agrees_with_numpy_in_the_emulator(card, emulator, target):
    """Saved models hold it."""
    card.env |= {"STAND_IN_TARGET": target, "STAND_IN_EMULATOR": emulator}
    check_product([card.serve("compile")], seed=4, most_depth=8, most_beyond=8)
