"""Stands in for `tinygrad.llm.kernels.amd`, which tinygrad 0.14.0's wheel imports but leaves out.

That module has kernels for tinygrad's own AMD device. On every other, the LLM app uses only these.
"""

from tinygrad.nn import Linear

__all__ = ["Linear", "amd_custom_kernels_supported", "flash_attention", "gated_delta_prefill"]

flash_attention = gated_delta_prefill = None  # called only where the kernels are supported


def amd_custom_kernels_supported(device: object) -> bool:
    return False
