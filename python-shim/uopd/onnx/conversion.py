"""The steps of a conversion, in order. Those that can refuse a file quickly come first."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uopd.freezing import Live
from uopd.library import UopdError
from uopd.onnx.checks import Checker, Entry
from uopd.onnx.entries import Tracer
from uopd.onnx.graph import Graph, Sizes
from uopd.onnx.reference import RUNTIMES, Reference, RefusalError
from uopd.onnx.rehearsal import Examples, rehearse
from uopd.onnx.samples import Sampler, Style
from uopd.onnx.sizes import MAX_ENTRIES, Note, Planner, listed
from uopd.onnx.support import Support
from uopd.progress import waiting

LONGEST_NAME = 255  # bytes
MOST_DEFAULTS = 3  # each doubles the number of entries


def convert(
    path: str | os.PathLike[str],
    wanted: Mapping[str, Sequence[int]],
    pad: bool = False,
    note: Note = lambda text: None,
) -> Live:
    """Returns the model in an ONNX file, with an entry for each possible combination of the
    `wanted` sizes. It raises UopdError if that would give other results than the file defines.
    `note` is told of its progress."""
    graph = Graph(Path(path))
    support = Support(graph)
    support.require()
    planner = _first_plan(graph, wanted, pad, note)
    sampler, entries = planner.sampler, _entries(planner, pad)
    checker = Checker(sampler)
    paddable = [entry for entry in entries if entry.shorter]
    for number, entry in enumerate(paddable):
        checker.check_padding(entry, _styles(number))
    coupled = _coupled_axes(checker, entries)

    defaults = [name for name in graph.defaults if name not in support.deciding]
    variants = list(itertools.product(_ways_to_give(defaults, len(entries), note), entries))
    examples = [_examples(sampler, entry, given) for given, entry in variants]
    await_rehearsal = rehearse(Path(path), graph, examples[1:])
    tracer, steps, samples = Tracer(graph), {}, {}
    for number, (given, entry) in enumerate(variants, 1):
        name, start = _entry_name(entry.sizes, given, number), time.monotonic()
        try:
            step = tracer.step(*examples[number - 1])
        except UopdError as error:
            raise UopdError(f'entry "{name}": {error}') from error
        except Exception as error:  # tinygrad has many ways to refuse
            raise UopdError(f'entry "{name}": tinygrad cannot run it: {error!r}') from error
        steps[name] = replace(
            step, input_axes=entry.input_axes, output_axes=entry.output_axes, coupled_axes=coupled
        )
        samples[name] = [(sizes, given) for sizes in (entry.sizes, *entry.shorter[-1:])]
        note(f"[{number}/{len(variants)}] {name}: {time.monotonic() - start:.1f} s")
        with waiting("compiling the other sizes"):
            await_rehearsal()

    model = Live(steps, pad=pad)
    note(f"checking against {sampler.reference.name}")
    for name, tries in samples.items():
        for sizes, given in tries:
            checker.check_entry(name, model[name], sampler.sample(sizes, seed=1, given=given))
    return model


def _examples(sampler: Sampler, entry: Entry, given: tuple[str, ...]) -> Examples:
    positions = sampler.positions(entry.sizes) if entry.shorter else {}
    return sampler.sample(entry.sizes, given=given).inputs, positions


def _first_plan(
    graph: Graph, wanted: Mapping[str, Sequence[int]], pad: bool, note: Note
) -> Planner:
    """Plans with the first reference runtime that can run the file at some of the sizes."""
    refusals = []
    for runtime in RUNTIMES:
        try:
            return Planner(Sampler(graph, Reference(graph, runtime)), wanted, pad, note)
        except RefusalError as refusal:
            refusals.append(str(refusal))
    raise UopdError("\n  ".join(["no reference runtime can run it:", *refusals]))


def _entries(planner: Planner, pad: bool) -> list[Entry]:
    shorter = [planner.shorter(sizes) if pad else [] for sizes in planner.entries]
    others = list(itertools.chain(*shorter))
    return [
        Entry(sizes, planner.input_axes(), planner.output_axes(sizes, others), own)
        for sizes, own in zip(planner.entries, shorter, strict=True)
    ]


def _styles(number: int) -> list[Style]:
    """The first entry is the smallest, and is tried in every style. The others take one each."""
    styles = list(Style)
    return [styles[number % len(styles)]] if number else styles


def _coupled_axes(checker: Checker, entries: Sequence[Entry]) -> list[str]:
    """Returns the axes with several sizes along which rows were not found to be independent."""
    coupled = []
    for axis in entries[0].sizes:
        least = min((entry.sizes[axis] for entry in entries if entry.sizes[axis]), default=0)
        larger = [entry for entry in entries if entry.sizes[axis] > least]
        is_named = any(axis in names for names in entries[0].input_axes.values())
        if is_named and not all(
            checker.has_independent_rows(entry, axis, least, _styles(number))
            for number, entry in enumerate(larger)
        ):
            coupled.append(axis)
    return coupled


def _ways_to_give(defaults: Sequence[str], entries: int, note: Note) -> list[tuple[str, ...]]:
    """Returns each set of the inputs with defaults that a call may give. A file that has many lists
    its weights as inputs, as some exporters do, and those stay weights."""
    if len(defaults) > MOST_DEFAULTS or entries * 2 ** len(defaults) > MAX_ENTRIES:
        note(f"{len(defaults)} inputs have initializers, and are taken to be weights")
        return [()]
    counts = range(len(defaults) + 1)
    return [given for count in counts for given in itertools.combinations(defaults, count)]


def _entry_name(sizes: Sizes, given: Sequence[str], number: int) -> str:
    name = "+".join([listed(sizes) or "main", *given])
    return name if len(name.encode()) <= LONGEST_NAME else f"entry {number}"
