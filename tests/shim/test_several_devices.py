"""Regions are redrawn for sharded models, and beside the kernels of other devices."""

import numpy as np
import pytest
from forcing import forcing, random_tensor
from tinygrad import Tensor, TinyJit, dtypes

from uopd.backend.settings import applied


@pytest.fixture(params=["cpu", "cpu:gpu"])
def pair(devices, request):
    """Two devices behind one daemon."""
    first = devices[request.param, "interpret"]
    second = f"UOPD:{int(first.partition(':')[2] or 0) + 4}"
    with forcing(first, "flash", workgroups=2):
        yield first, second


def attention(q, k, v):
    powers = np.exp(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5)
    return powers / powers.sum(-1, keepdims=True) @ v


def operands():
    random = np.random.default_rng(0)
    return zip(*(random_tensor(random, dtypes.half, 2, 40, 32) for _ in "qkv"), strict=True)


def test_attention_is_fused_in_a_model_that_is_sharded_by_heads(pair):
    tensors, arrays = operands()
    sharded, before = [each.shard(pair, 0).realize() for each in tensors], applied.copy()
    jit = TinyJit(lambda q, k, v: q.scaled_dot_product_attention(k, v).sum(0).realize())
    for _ in range(3):
        np.testing.assert_allclose(jit(*sharded).numpy(), attention(*arrays).sum(0), atol=1e-2)
    assert (applied - before)["flash"] == 2


def test_a_small_kernel_on_another_device_turns_no_region_off(pair):
    (q, k, v), arrays = operands()
    other, before = Tensor([1.0, 2.0], device=pair[1]).realize(), applied.copy()

    @TinyJit
    def step(q, other):
        out, doubled = q.scaled_dot_product_attention(k, v), other * 2
        moved = (doubled.sum().to(pair[0]) + out.float()).to(pair[1]) + 1
        Tensor.realize(moved, doubled)
        return moved

    for _ in range(3):
        np.testing.assert_allclose(step(q, other).numpy(), attention(*arrays) + 7, atol=1e-2)
    assert (applied - before)["flash"] == 2


def test_small_kernels_are_fused_in_a_sharded_capture(devices):
    names = devices["cpu:gpu", "interpret"], "UOPD:6"
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    jit, before = TinyJit(lambda x: (x - x.mean(1, keepdim=True)).realize()), applied.copy()
    for _ in range(3):
        found = jit(Tensor(x, device=names[0]).shard(names, 0).realize()).numpy()
        np.testing.assert_allclose(found, x - x.mean(1, keepdims=True), atol=1e-5)
    assert (applied - before)["fusion"]
