"""Runs one seed's program eagerly, under TinyJit and frozen, and compares each with NumPy."""

import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
from running import every_way
from tinygrad import Context

from differential.bounded import UNKNOWN
from differential.company import in_company
from differential.motifs import Program
from uopd.backend.settings import applied


class Outcome(NamedTuple):
    faults: list[str]
    taken: set[str]  # the rewrites and schedules
    elements: Counter  # how many were "checked", and for how many the reference had "no bound"


@np.errstate(all="ignore")
def try_seed(seed, together=False, motifs=None):
    """Most seeds force random rewrites, since at these sizes few would pay. If `together`, the
    program runs only as a row of shared runs. It returns None if that has none of the `motifs`."""
    program, before, faults, elements = Program(seed), applied.copy(), [], Counter()
    if motifs and set(motifs).isdisjoint(program.names):
        return None
    force = "" if seed % 10 == 9 else ",".join((str(seed), *sorted({*program.wishes})))
    with Context(UOPD_FORCE=force), warnings.catch_warnings(action="ignore"):
        # What is compiled under one setting must not serve another.
        if seed % 6 == 0 or "registers" in program.wishes:
            with Context(ALLOW_TF32=1):
                program.function(**program.tensors())
        if together:
            results = dict(
                zip(("among its like", "among others"), in_company(program, seed), strict=True)
            )
        else:
            results = every_way(program.function, **program.tensors())
    taken = set(applied - before)
    for number, output in enumerate(program.outputs):
        expected, name = output.expected, f"out{number}"
        if together and not np.array_equal(*(each[name] for each in results.values()), True):
            faults.append(f"{name} of {'+'.join(program.names)} depends on the other rows")
        elements["no bound"] += (expected.error == UNKNOWN).sum()
        elements["checked"] += (expected.error < UNKNOWN).sum()
        wrong = {way: expected.faults(found[name]) for way, found in results.items()}
        if not any(each.any() for each in wrong.values()):
            continue
        # tinygrad's own simplifier takes some liberties, which are no rewrite of uopd's.
        with Context(NOOPT=1):
            excused = expected.faults(program.function(**program.tensors())[name].numpy())
        elements["wrong in tinygrad's plain kernels too"] += excused.sum()
        for way, where in wrong.items():
            if len(places := np.argwhere(where & ~excused)):
                at = tuple(places[0].tolist())
                faults.append(
                    f"{way}, {name} of {'+'.join(program.names)} in {program.dtype}: "
                    f"{len(places)} wrong, as at {at}: {results[way][name][at]} for "
                    f"{expected.value[at]} within {expected.error[at]:.3g}"
                )
    return Outcome(faults, taken, elements)
