"""Runs matrix products and convolutions in tiles on a GPU. docs/tiles.md describes it.

tile_contraction   finds the products in a kernel
tile_cost          picks a tiling
tile_layout        says which thread, register and cell holds each element
tile_kernel        writes a program that stages its own tiles
tile_product       writes one that leaves that to the device
tile_block         has what those two share, and writes with tile_expression and tile_builder
tile_text          carries the program through tinygrad
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import USE_TC

from uopd.backend import text, tile_cost
from uopd.backend.tile_block import Block
from uopd.backend.tile_builder import UnsupportedError
from uopd.backend.tile_contraction import Contraction, recognise, size
from uopd.backend.tile_kernel import Kernel
from uopd.backend.tile_layout import UNITS, Tiling, Unit
from uopd.backend.tile_product import ProductKernel, Shape
from uopd.backend.tile_text import Tiled, identity

if TYPE_CHECKING:
    from uopd.backend.renderer import UOPDRenderer

# Below these, a product is bound by memory or by its own start, and rows serve it better.
LEAST_SIDE = 16
LEAST_DEPTH = 8
LEAST_WORK = 1 << 22  # multiply-adds
# The devices with a schedule for `product`, and whether it suits matrices that run across k.
STAGE_PRODUCTS = {"sm_90": True, "gfx942": False}


def choose(k: Scheduler) -> Scheduler | None:
    """None if the kernel is no contraction, or would not gain."""
    axes, renderer = k.rngs, cast("UOPDRenderer", k.ren)
    if len(axes) < 3 or size(axes) < LEAST_WORK or not k.reduceops:
        return None
    try:
        contraction = recognise(k.ast)
        unit = matrix_unit(contraction.dtype, renderer)
        if unit is None:
            contraction, unit = replace(contraction, dtype=dtypes.float32), UNITS["fma"]
        tiling, cycles = tiling_for(contraction, unit, renderer.workgroups)
        tiled = as_products(contraction, cycles, renderer) or packed(
            tiling, Kernel(contraction, tiling, not renderer.architecture.startswith("gfx"))
        )
    except UnsupportedError:
        return None
    k = k.copy()
    k.applied_opts.append(tiled)
    return k


def matrix_unit(dtype: DType, renderer: UOPDRenderer) -> Unit | None:
    """The first of the device's matrix instructions that sums `dtype` in float32."""
    for core in renderer.tensor_cores if USE_TC else ():
        shape = core.dims, core.threads, core.elements_per_thread[0], dtype is dtypes.float32
        name = text.LAYOUTS.get(shape, "")
        if (core.dtype_in, core.dtype_out) == (dtype, dtypes.float32) and name in UNITS:
            return UNITS[name]
    return None


def tiling_for(contraction: Contraction, unit: Unit, workgroups: int) -> tuple[Tiling, float]:
    """The fastest, and its cycles."""
    narrow = min(size(contraction.m), size(contraction.n)) < LEAST_SIDE
    shallow = any(size(product.k) < LEAST_DEPTH for product in contraction.products)
    if narrow or shallow or not (fitting := tile_cost.of_tilings(contraction, unit, workgroups)):
        raise UnsupportedError
    return fitting[0]


def as_products(contraction: Contraction, rival: float, renderer: UOPDRenderer) -> Tiled | None:
    """None unless the device has a schedule for `product` that takes under `rival` cycles."""
    across_k = STAGE_PRODUCTS.get(renderer.architecture)
    if across_k is None or contraction.dtype is dtypes.float32:
        return None
    if not (shape := shape_for(contraction, rival, renderer.workgroups)):
        return None
    try:
        return packed(shape, ProductKernel(contraction, shape, across_k))
    except UnsupportedError:
        return None


def shape_for(contraction: Contraction, rival: float, workgroups: int) -> Shape | None:
    cycles = tile_cost.of_products(contraction, workgroups)
    return min((s for s in cycles if cycles[s] < rival), key=cycles.__getitem__, default=None)


def packed(tiling: Tiling | Shape, kernel: Block) -> Tiled:
    labels = tuple((identity(uop), value.label) for uop, value in kernel.parameters.items())
    return Tiled(str(tiling), kernel.builder.text(), labels)
