"""The benchmark's workloads by name, with the sizes that tinygrad and PyTorch both use."""

from typing import Any, NamedTuple


class Entry(NamedTuple):
    builder: str  # a function of workloads.py, and of workloads_torch.py if PyTorch has it too
    tolerance: float  # the largest difference allowed in an output, over its largest value
    sizes: dict[str, Any]
    small: dict[str, Any]  # what changes on a CPU
    by_norm: bool = False  # the tolerance is for the norm of the differences, over the output's


def model(blocks: int, dim: int, hidden: int, heads: int, kv_heads: int, vocab: int) -> Any:
    return dict(locals())


LLM_1B = model(16, 2048, 8192, 32, 8, 128256)
FEW_BLOCKS = {"blocks": 2, "vocab": 8192}

REFERENCE = {
    "roundtrip": Entry("roundtrip", 0, {}, {}),
    "chain": Entry("chain", 1e-5, {"steps": 512, "n": 256}, {}),
    "lstm": Entry("lstm", 1e-4, {"steps": 64, "hidden": 128}, {}),
    # Adam takes a whole step on a gradient that is only rounding, so single weights may part.
    "train": Entry("train", 5e-2, {"batch": 128}, {"batch": 16}, by_norm=True),
    "llm135m": Entry("decode", 5e-3, model(30, 576, 1536, 9, 3, 49152), {}),
    "llm1b": Entry("decode", 5e-3, LLM_1B, FEW_BLOCKS),
    "gemm": Entry("gemm", 2e-3, {"n": 4096}, {"n": 512}),
    "attention": Entry(
        "attention", 1e-2, {"batch": 4, "heads": 16, "n": 2048, "dim": 64}, {"batch": 1, "n": 256}
    ),
    "stream": Entry("stream", 1e-6, {"n": 1 << 27}, {"n": 1 << 23}),
    "explore": Entry("explore", 1e-5, {}, {}),
}

# Models that no schedule was tuned on.
HELD_OUT = {
    "quantised": Entry("quantised", 5e-3, model(24, 896, 4864, 14, 2, 151936), FEW_BLOCKS),
    "batch8": Entry("decode", 5e-3, {**model(32, 960, 2560, 15, 5, 49152), "batch": 8}, FEW_BLOCKS),
    "experts": Entry(
        "experts",
        5e-3,
        {**model(24, 1024, 512, 16, 8, 49152), "experts": 32, "chosen_experts": 8},
        FEW_BLOCKS,
    ),
}

# Large matrix products inside real models.
PRODUCTS = {
    "prompt": Entry("prompt", 5e-3, {**LLM_1B, "tokens": 512}, {**FEW_BLOCKS, "tokens": 16}),
    "resnet50": Entry("resnet50", 1e-3, {"batch": 32, "side": 224}, {"batch": 1, "side": 64}),
}

WORKLOADS = REFERENCE | HELD_OUT | PRODUCTS
GROUPS = {"all": WORKLOADS, "held-out": HELD_OUT, "products": PRODUCTS}
