"""Some of the shim's own tests of its schedules, as AMD machine code in the emulator."""

import json
import os
import tempfile
from pathlib import Path
from random import Random

import numpy as np
import pytest
import test_attention as attention
import test_quantised_weights as quantised
import test_splitting as splits
import test_windows as windows
from cards import TARGETS
from forcing import forcing, random_tensor
from frozen import test_mapped_steps as mapped
from tinygrad import dtypes

import uopd

SECONDS = 900
pytestmark = [pytest.mark.timeout(SECONDS), pytest.mark.parametrize("target", TARGETS)]


def fused_attention():
    with forcing("UOPD", "flash"):
        attention.test_ragged_cross_attention("tiles", 40, 70, 32, dtypes.half)
        assert attention.check_gradients(40, dtypes.half, 8e-3).count("attention") == 4


def a_token():
    with forcing("UOPD", "gemv"):
        quantised.test_a_token(None, quantised.Q4_K)
        quantised.test_a_token(None, quantised.Q8_0)


def float32_in_pieces():
    # The emulator stores the wrong registers if gfx942's matrix sums go to local memory.
    with forcing("UOPD", "pieces_?dna*x1", without="splitting"):
        # All are finite, since the emulator's products on gfx942 know no infinity.
        random = np.random.default_rng(0)
        (x, a), (y, b) = (random_tensor(random, dtypes.float, rows, 100) for rows in (20, 24))
        assert splits.check(x @ y.T, a @ b.T, 2e-5) == ["pieces"]


def a_quantised_prompt():
    with forcing("UOPD", "pieces_?dna*x1", without="splitting"):
        random = np.random.default_rng(0)
        x, a = random_tensor(random, dtypes.float, 20, 256)
        w, b = quantised.quantised(quantised.Q4_K, 24, 256)
        quantised.check(x @ w.T, a @ b.T, "pieces")


def windows_and_scatters():
    with forcing("UOPD", "elements", workgroups=1):
        windows.test_a_convolution(Random(3))
        windows.test_a_pool(Random(0))
    splits.test_an_embeddings_gradient_is_a_scatter("UOPD", dtypes.int32)


def callers_with_ragged_histories():
    socket, past = os.environ["UOPD_SOCKET"], mapped.normal(3, 2, 1, 16)
    with forcing("UOPD", "flash"), tempfile.TemporaryDirectory() as folder:
        mapped.attending(length=130).together(2).save(path := Path(folder, "m.json"))
        assert "decode" in json.dumps(mapped.section(path)["entries"][-1])
        uopd.publish("mapped", path)
        callers = [{"x": mapped.normal(3, 2, 1, 16), "at": at} for at in (70, 3)]
        mapped.check(path, socket, callers, lambda model, number: model(x=past, at=number))


CASES = fused_attention, a_token, float32_in_pieces, a_quantised_prompt, windows_and_scatters


@pytest.mark.parametrize("case", [*CASES, callers_with_ragged_histories])
def test_it_agrees_with_numpy(card, emulator, target, case):
    card.env |= {"STAND_IN_TARGET": target, "STAND_IN_EMULATOR": emulator}
    card.serve("compile").call(case, timeout=SECONDS)
