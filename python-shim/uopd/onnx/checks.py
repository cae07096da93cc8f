"""Tests, on seeded inputs, what a saved model promises: that its entries give the file's results,
that padding changes none of them, and that rows which run together do not mix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uopd.frozen import Frozen
from uopd.library import UopdError
from uopd.onnx.graph import Array, Arrays, Sizes, all_nodes
from uopd.onnx.reference import RefusalError
from uopd.onnx.samples import Sample, Sampler, Style
from uopd.onnx.sizes import listed
from uopd.onnx.tolerance import mismatch
from uopd.onnx.values import BFLOAT16

Axes = Mapping[str, Sequence[str | None]]  # for each port, the names of its axes


@dataclass(frozen=True)
class Entry:
    sizes: Sizes
    input_axes: Axes
    output_axes: Axes
    shorter: Sequence[Sizes]  # some sizes that are padded to it


class Checker:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.reference = sampler, sampler.reference
        # A scale that is taken from all of an array moves every code, and noise does so too.
        nodes = all_nodes(sampler.graph.proto)
        self.allows_noise = all(node.op_type != "DynamicQuantizeLinear" for node in nodes)

    def _mismatch(self, found: Arrays, sample: Sample, noise: bool = True) -> str | None:
        shaken = self.reference.shaken(sample.inputs) if noise else ()
        return mismatch(found, sample.outputs, self.reference.rounding, shaken)

    def check_entry(self, name: str, model: Frozen, sample: Sample) -> None:
        """Runs an entry as a caller would, which pads the sample if it is shorter."""
        try:
            results = model(**{name: _bits(array) for name, array in sample.inputs.items()})
        except UopdError as error:
            raise UopdError(f'entry "{name}" fails on inputs that are valid: {error}') from error
        found = dict(results) if isinstance(results, dict) else {"out": results}
        for output, right in sample.outputs.items():
            if right.dtype == BFLOAT16 and found[output].dtype == np.uint16:
                found[output] = found[output].view(BFLOAT16)
        if fault := self._mismatch(found, sample):
            raise UopdError(f'entry "{name}" differs from {self.reference.name}: {fault}')

    def check_padding(self, entry: Entry, styles: Sequence[Style]) -> None:
        """Compares the file's results for shorter inputs with its results for those padded."""
        for seed, sizes in enumerate(entry.shorter):
            for style in styles:
                sample = self.sampler.sample(sizes, style, seed)
                try:
                    whole = self.reference(self._padded(sample.inputs, entry.sizes))
                    cut = _take(whole, entry.output_axes, _first(sizes))
                    fault = self._mismatch(cut, sample, self.allows_noise)
                except RefusalError as refusal:
                    fault = str(refusal)
                if fault:
                    raise UopdError(
                        f"padding {listed(sizes)} to {listed(entry.sizes)} changes its results: "
                        f"{fault}; leave out --pad, and give --dim each size that is needed"
                    )

    def _padded(self, inputs: Arrays, sizes: Sizes) -> Arrays:
        padded = {}
        for name, array in inputs.items():
            whole = np.zeros(self.sampler.graph.inputs[name].shape_at(sizes), array.dtype)
            whole[tuple(map(slice, array.shape))] = array
            padded[name] = whole
        return padded

    def has_independent_rows(
        self, entry: Entry, axis: str, least: int, styles: Sequence[Style]
    ) -> bool:
        """Says whether the last `least` rows along an axis give the same results whatever the
        other rows hold, and give them alone too. The first rows must keep theirs as well."""
        ports = (*entry.input_axes.values(), *entry.output_axes.values())
        if any(list(names).count(axis) != 1 for names in ports):
            return False
        first, last = {axis: slice(least)}, {axis: slice(-least, None)}
        try:
            for style in styles:
                own = self.sampler.sample(entry.sizes, style)
                other_style = Style.NEGATIVE if style is Style.NORMAL else Style.NORMAL
                others = self.sampler.sample(entry.sizes, other_style, seed=1).inputs
                for rows in first, last:
                    mixed = {name: array.copy() for name, array in others.items()}
                    for name, part in _take(mixed, entry.input_axes, rows).items():
                        part[...] = _take(own.inputs, entry.input_axes, rows)[name]
                    found = _take(self.reference(mixed), entry.output_axes, rows)
                    expected = _take(own.outputs, entry.output_axes, rows)
                    if mismatch(found, expected, self.reference.rounding):
                        return False
                alone = _take(own.inputs, entry.input_axes, last)
                if self._mismatch(
                    expected, Sample(alone, self.reference(alone)), self.allows_noise
                ):
                    return False
        except RefusalError:
            return False
        return True


def _bits(array: Array) -> Array:
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def _first(sizes: Sizes) -> dict[str, slice]:
    return {name: slice(size) for name, size in sizes.items()}


def _take(arrays: Arrays, axes: Axes, parts: Mapping[str, slice]) -> dict[str, Array]:
    """Returns views of arrays, sliced along the axes that `parts` names."""
    views = {}
    for name, array in arrays.items():
        named = axes[name] if array.ndim == len(axes[name]) else ()
        index: Any = (*(parts.get(axis or "", slice(None)) for axis in named), ...)
        views[name] = array[index]
    return views
