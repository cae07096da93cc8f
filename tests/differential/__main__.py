"""Runs random programs on several devices, and prints what went wrong and what was reached."""

import argparse
import multiprocessing
import os
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

from harness import Daemon

DEVICES = "cpu", "cpu:sm_90", "cpu:sm_80", "cpu", "cpu:sm_90", "cpu:gfx1100", "cpu:gfx942"
LEAST_TAKEN = 20  # of 2,000 programs, for each of these:
REWRITES = """activations bands bounds channels chunks concatenations copies deltas experts
factors flash fusion indices inputs layouts lookups masks nests overlaps padding pairs phases
planes registers repeats scales shifts singles skips softmax split-k sums windows"""
SCHEDULES = """attention cdna columns decode dequant direct elements flat fma gemv norm nv pieces
rdna3 rows scatter serial simd tinygrad tma wgmma"""


def attempt(task, together, motifs):
    from tinygrad.helpers import Context, Target

    from differential.trial import Outcome, try_seed

    seed, device = task
    try:
        with Context(DEV=Target(f"UOPD:{device}")):
            return task, try_seed(seed, together, motifs)
    except Exception:
        return task, Outcome([traceback.format_exc(limit=-3)], set(), Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--devices", nargs="+", default=DEVICES, help="seeds take them in turn")
    parser.add_argument("--together", action="store_true", help="as rows of shared runs")
    parser.add_argument("--motifs", nargs="+", help="only programs that have one of these")
    parser.add_argument("--stop", action="store_true", help="at the first program that fails")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.programs)
    taken, elements, passed, failures, skipped = Counter(), Counter(), 0, 0, 0
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        daemons = [
            stack.enter_context(Daemon(name, "interpret" if name.startswith("cpu") else "auto"))
            for name in options.devices
        ]
        sockets = ",".join(daemon.socket for daemon in daemons)
        os.environ.update(DEV="UOPD", UOPD_SOCKET=sockets, UOPD_WITHOUT="cache", PARALLEL="0")
        pool = stack.enter_context(multiprocessing.Pool(options.jobs, maxtasksperchild=50))
        tasks = [(seed, seed % len(daemons)) for seed in seeds]
        for (seed, device), outcome in pool.imap_unordered(
            partial(attempt, together=options.together, motifs=options.motifs), tasks
        ):
            if outcome is None:
                skipped += 1
                continue
            taken.update(outcome.taken)
            elements.update(outcome.elements)
            passed += not outcome.faults
            failures += bool(outcome.faults)
            for fault in outcome.faults:
                print(f"seed {seed} on {options.devices[device]}: {fault}", flush=True)
            if failures and options.stop:
                break
    for kind, listed in (("rewrites", REWRITES), ("schedules", SCHEDULES)):
        print(f"programs that took the {kind}:", *(f"{n} {taken[n]};" for n in listed.split()))
    print("elements:", *(f"{count} {kind};" for kind, count in elements.items()))
    rare = [name for name in f"{REWRITES} {SCHEDULES}".split() if taken[name] < LEAST_TAKEN]
    print(f"taken fewer than {LEAST_TAKEN} times:", ", ".join(rare) or "none")
    print(f"{passed} passed, {failures} failed")
    return passed + skipped < len(seeds)


if __name__ == "__main__":
    sys.exit(main())
