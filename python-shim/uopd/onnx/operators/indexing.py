"""Gathers and scatters. None changes its input, and each refuses an index outside its table."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tinygrad.dtype import dtypes
from tinygrad.tensor import Tensor

from uopd.onnx.operators.table import Indices, Site, along, only, operator, tinygrads, widened
from uopd.onnx.values import shape_of

REDUCTIONS: dict[str, Any] = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def take(site: Site, x: Tensor, indices: Indices, axis: int) -> Tensor:
    """Does as NumPy's `take`. Known indices are not negative, and if evenly spaced are a slice."""
    axis %= x.ndim
    before = (slice(None),) * axis
    if isinstance(indices, np.ndarray):
        shape = (*shape_of(x)[:axis], *indices.shape, *shape_of(x)[axis + 1 :])
        if not indices.size:
            return Tensor.zeros(*shape, dtype=x.dtype, buffer=False)
        steps = set(np.diff(indices.ravel()).tolist()) or {1}
        if len(steps) == 1 and (step := steps.pop()) > 0:
            first, last = int(indices.flat[0]), int(indices.flat[-1])
            return x[(*before, slice(first, last + 1, step))].reshape(shape)
        indices = site.tensor(indices.astype(np.int32))
    return x[(*before, indices)]


def _from_start(site: Site, indices: Indices, rows: int) -> Any:
    """Checks indices, and counts the negative ones from the start."""
    checked = site.checked(indices, rows)
    return (checked < 0).where(checked + rows, checked) if isinstance(checked, Tensor) else checked


def _flat_index(site: Site, indices: Indices, shape: tuple[int, ...]) -> Any:
    """Turns each tuple along the last axis into one index, for an array of that shape."""
    flat = _from_start(site, indices[..., 0], shape[0])
    for place, rows in enumerate(shape[1:], 1):
        flat = flat * rows + _from_start(site, indices[..., place], rows)
    return flat if isinstance(flat, Tensor) else np.asarray(flat)


# ---- Gathers ----


@operator("Gather", arrays=[1])
def gather(site: Site, x: Tensor, indices: Indices, axis: int = 0) -> Tensor:
    return take(site, x, site.checked(indices, shape_of(x)[axis]), axis)


@operator("ArrayFeatureExtractor", arrays=[1])
def extract_features(site: Site, x: Tensor, indices: Indices) -> Tensor:
    rows = x if x.ndim > 1 else x.unsqueeze(0)
    return take(site, rows, site.checked(indices.reshape(-1), shape_of(x)[-1], least=0), -1)


@operator("GatherElements", arrays=[1])
def gather_elements(site: Site, x: Tensor, indices: Indices, axis: int = 0) -> Tensor:
    return x.gather(axis, site.tensor(_from_start(site, indices, shape_of(x)[axis])))


@operator("GatherND", arrays=[1])
def gather_nd(site: Site, x: Tensor, indices: Indices, batch_dims: int = 0) -> Tensor:
    shape, end = shape_of(x), batch_dims + int(indices.shape[-1])
    flat = _flat_index(site, indices, shape[batch_dims:end])
    if batch_dims:
        batches = (Tensor if isinstance(flat, Tensor) else np).arange(math.prod(shape[:batch_dims]))
        starts = batches * math.prod(shape[batch_dims:end])
        flat = flat + starts.reshape(shape[:batch_dims] + (1,) * (flat.ndim - batch_dims))
    return take(site, x.reshape(math.prod(shape[:end]), *shape[end:]), flat, 0)


@operator("OneHot", known=[1])
def one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Any:
    """tinygrad's takes the low 32 bits of an index, so those beyond the depth are clipped first."""
    classes = int(only(depth))
    within = indices.cast(dtypes.int64).clip(-classes - 1, classes)
    return tinygrads("OneHot")(within, classes, values, axis)


@operator("ReverseSequence")
def reverse_sequence(
    site: Site, x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    steps = shape_of(x)[time_axis]
    site.checked(lengths, steps + 1, least=0)
    time, ends = along(Tensor.arange(steps), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, (time < ends).where(ends - 1 - time, time).expand(x.shape))


@operator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(site: Site, scores: Tensor, labels: Tensor, *weights: Tensor, **attributes: Any) -> Any:
    ignored = attributes.get("ignore_index")
    used = labels if ignored is None else labels.eq(ignored).where(0, labels)
    site.checked(used, shape_of(scores)[1], least=0)
    return tinygrads(site.node.op_type)(widened(scores), labels, *weights, **attributes)


# ---- Scatters ----


def _last_hit(indices: Tensor, rows: int) -> Tensor:
    """For each row, returns the last place along the last axis that names it, or -1."""
    hits = indices.unsqueeze(-2).eq(Tensor.arange(rows).unsqueeze(-1))
    return hits.where(Tensor.arange(int(indices.shape[-1])), -1).max(-1).contiguous()


@operator("ScatterND", arrays=[1])
def scatter_nd(
    site: Site, x: Tensor, indices: Indices, updates: Tensor, reduction: str = "none"
) -> Tensor:
    if not updates.numel():
        return x
    indexed = shape_of(x)[: int(indices.shape[-1])]
    flat = _flat_index(site, indices, indexed).reshape(-1)
    table, updates = x.reshape(math.prod(indexed), -1), updates.reshape(flat.shape[0], -1)
    rows = shape_of(table)[0]
    if reduction != "none":
        spread = site.tensor(flat).unsqueeze(1).expand(updates.shape)
        return _reduce_into(table, spread, updates, 0, reduction).reshape(x.shape)
    if isinstance(flat, Tensor):
        sources = _last_hit(flat, rows)
    else:
        known = np.full(rows, -1, np.int32)
        known[flat] = np.arange(flat.size)
        sources = site.tensor(known)
    chosen = take(site, updates, sources.maximum(0), 0)
    return (sources >= 0).unsqueeze(1).where(chosen, table).reshape(x.shape)


def _reduce_into(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    if reduction != "mean":
        return x.scatter_reduce(axis, indices, updates, REDUCTIONS[reduction])
    wide = dtypes.int64 if dtypes.is_int(x.dtype) else widened(x).dtype
    x, updates = x.cast(wide), updates.cast(wide)
    total = x.scatter_reduce(axis, indices, updates, "sum")
    count = x.const_like(1).scatter_reduce(axis, indices, updates.const_like(1), "sum")
    return total // count if dtypes.is_int(wide) else total / count


@operator("ScatterElements", "Scatter", arrays=[1])
def scatter_elements(
    site: Site, x: Tensor, indices: Indices, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if not updates.numel():
        return x
    rows = shape_of(x)[axis]
    places = site.tensor(_from_start(site, indices, rows))
    if reduction != "none":
        return _reduce_into(x, places, updates, axis, reduction)
    x, places, updates = (each.transpose(axis, -1) for each in (x, places, updates))
    sources = _last_hit(places, rows)
    chosen = updates.gather(-1, sources.maximum(0)).pad_to(x.shape)
    return (sources >= 0).pad_to(x.shape).where(chosen, x).transpose(axis, -1)


@operator("TensorScatter")
def tensor_scatter(
    site: Site,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    mode: str = "linear",
    axis: int = -2,
) -> Tensor:
    room, length = shape_of(cache)[axis], shape_of(update)[axis]
    sources = along(Tensor.arange(room), axis, cache.ndim)
    if starts is not None:
        sources = sources - along(starts, 0, cache.ndim)
        if mode == "circular":
            sources = sources % room
        else:
            site.checked(starts, room - length + 1, least=0)
    chosen = update.gather(axis, sources.expand(cache.shape))
    return ((sources >= 0) & (sources < length)).where(chosen, cache)
