"""Tiled contractions as AMD machine code: what they spill, and what they compute."""

import re
import time

import numpy as np
import pytest
from cards import TARGETS
from redrawing import redrawing
from shim.kernels import text_of
from shim.products import check_product
from test_hip_machine_code import batch_of
from tinygrad import Device, Tensor
from uopd.backend.schedules.product import SHAPES

from uopd.backend.renderer import arch_of

SECONDS = 900
pytestmark = [pytest.mark.timeout(SECONDS), pytest.mark.parametrize("target", TARGETS)]


def test_the_largest_tiles_spill_no_registers(card, target):
    card.env["STAND_IN_TARGET"] = target
    large = [
        Tensor.empty(2048, 4096, dtype="half") @ Tensor.empty(4096, 2048, dtype="half"),
        Tensor.empty(2048, 4096, dtype="half") @ Tensor.empty(2048, 4096, dtype="half").T,
        Tensor.empty(16, 128, 56, 56).conv2d(Tensor.empty(128, 128, 3, 3), padding=1),
    ]
    with card.serve("compile").session() as session:
        arch = arch_of(session)
        texts = [text_of(tensor, arch) for tensor in large]
        assert all(re.search("_on_|_product_", text.splitlines()[0]) for text in texts)
        session.run(batch_of(session, texts))
        session.synchronize()
        while session.status()["compiling"]:
            time.sleep(0.05)
    natives = card.code_objects("native")
    assert [code.scratch_bytes for code in natives] == [0] * len(large)


def multiply_small_tiles():
    """Returns the largest error, for half and for float32."""
    # The emulator stores the wrong registers if gfx942's matrix sums go to local memory.
    with redrawing("UOPD", "*_on_*x1", without="splitting"):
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


def test_products_agree_with_numpy_in_the_emulator(card, emulator, target):
    """In ping-pong on gfx942. The others emulate the op, for which one shape will do."""
    card.env |= {"STAND_IN_TARGET": target, "STAND_IN_EMULATOR": emulator}
    daemon = card.serve("compile")
    for seed in range(2 * len(SHAPES)) if target == "gfx942" else [len(SHAPES) - 1]:
        check_product([daemon], seed, 130 if target == "gfx942" else 8, most_beyond=8)
