"""Real layers get the schedules that make them fast, on each kind of device.

If tinygrad's normal forms change, or a cost does, a layer may fall to a slower schedule and still
give right answers. Then a row here fails.
"""

import pytest
from tinygrad import Context
from tinygrad.helpers import Target
from workloads import WORKLOADS, language_model, texts_of

from uopd.backend.analysis.chip import CARDS

ARCHITECTURES = {name: str(card) for name, card in CARDS.items()} | {"cpu": "cpu,1,8"}
COLUMNS = "sm_90", "sm_80", "gfx942", "gfx1100", "cpu"
SMALL = {"flat", "elements", "columns", "tinygrad"}  # kernels that copy, merge or do an epilogue
GRADIENTS = "attention rows attention attention attention"
UNFUSED = "pieces rows rows pieces"

SCHEDULES = {
    "square matmul": ("tma", "nv", "cdna", "rdna3", "simd"),
    "linear layer": ("tma", "nv", "cdna", "rdna3", "simd"),
    "float32 matmul": ("planes", "pieces", "pieces", "fma", "simd"),
    "token in half": ("rows", "rows", "rows", "rows", "rows"),
    "token in Q4_K": ("gemv", "gemv", "gemv", "gemv", "rows"),
    "token in Q8_0": ("gemv", "gemv", "gemv", "gemv", "gemv"),
    "8 tokens in Q4_K and half": ("direct", "direct", "direct", "direct", "gemv"),
    "32 tokens in Q4_K": ("wgmma", "direct", "direct", "direct", "dequant"),
    "prompt in Q4_K": ("planes", "pieces", "pieces", "fma", "dequant"),
    "prompt in Q4_K and half": ("tma", "nv", "cdna", "rdna3", "dequant"),
    "deep prompt in Q4_K and half": ("wgmma", "nv", "cdna rows", "rdna3", "dequant"),
    "3x3 convolution": ("tma", "nv", "cdna", "rdna3", "simd"),
    "1x1 convolution": ("nv", "nv", "cdna", "rdna3", "simd"),
    "bottleneck": (
        "nv wgmma tma",
        "nv nv nv",
        "cdna cdna cdna",
        "rdna3 rdna3 rdna3",
        "simd simd simd",
    ),
    "causal attention": ("attention",) * 5,
    "float32 attention": ("attention", UNFUSED, "decode", "decode", "attention"),
    "attention's gradients": (GRADIENTS,) * 5,
    "decode attention": ("decode", "decode", "decode", "decode", "rows"),
    "layer norm": ("rows rows",) * 5,
    "transpose": ("elements", "elements", "elements", "elements", "columns"),
    "embedding's gradient": ("scatter",) * 5,
}


def schedules_of(tensors):
    """Gives the family of each kernel's schedule, without the small ones unless all are."""
    texts = texts_of(tensors)
    families = [text.partition("\n")[0].rpartition("__")[2].partition("_")[0] for text in texts]
    return " ".join([each for each in families if each not in SMALL] or families)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_layer_gets_its_schedules(devices, name):
    device, found = devices["cpu:gpu", "interpret"], []
    for column in COLUMNS:
        targets = [Target(each, arch=ARCHITECTURES[column]) for each in (device, "UOPD")]
        with Context(DEV=targets, UOPD_WITHOUT="cache"):
            found.append(schedules_of(WORKLOADS[name]()))
    assert tuple(found) == SCHEDULES[name]


@pytest.mark.parametrize("most_tokens", [1, 32])
def test_a_whole_language_model_compiles_for_hopper(devices, most_tokens):
    device = devices["cpu:gpu", "interpret"]
    targets = [Target(each, arch=ARCHITECTURES["sm_90"]) for each in (device, "UOPD")]
    with Context(DEV=targets, UOPD_WITHOUT="cache"):
        assert "decode" in schedules_of(language_model(most_tokens))
