"""Shows that the differential test has teeth: without any one of these guards, it fails.

Each is undone in a copy of the shim. The usual seeds then run until one fails, but only those
whose programs have one of the motifs that could show it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import ROOT


class Mutant(NamedTuple):
    module: str
    guard: str
    undone: str
    motifs: str
    second: tuple[str, str, str] | None = None  # another guard, which would make up for the first

    def edits(self, shim):
        for module, guard, undone in filter(None, (self[:3], self.second)):
            yield shim / "uopd" / "backend" / f"{module}.py", guard, undone


MUTANTS = {
    "a compared sum is copied": Mutant(
        "regions/fusion",
        "if is_compared or source.body.compares_own_sum:",
        "if False:",
        "ranking whole_and_fraction",
    ),
    "a compared multiply-add is fused": Mutant(
        "emit/uops", "user in self.summing and uop.dtype", "uop.dtype", "whole_and_fraction"
    ),
    "compared scores are computed twice, and not rounded": Mutant(
        "regions/scores",
        "if is_compared and len(group.readers) > 1:",
        "if False:",
        "nearest_centre",
        ("analysis/attention", "unrounded: bool = False", "unrounded: bool = True"),
    ),
    "a softmax's maximum is taken for its sum": Mutant(
        "analysis/attention",
        "op is Ops.MAX and (columns or statistics)",
        "op is Ops.MAX and columns",
        "softmax",
    ),
    "integers are summed as floats": Mutant(
        "analysis/attention",
        "if not {each.dtype for each in (reduction, *inner, *operands)} <= {*FLOATS}:",
        "if False:",
        "hashing",
    ),
    "wide integers are taken for codes": Mutant(
        "ir/dequantise", "CODE_BITS = 8", "CODE_BITS = 24", "quantised"
    ),
    "float32 loses its last piece": Mutant(
        "analysis/bfloat16s", "most = 1 if allows_tf32 else 2", "most = 1", "product selection"
    ),
    "a first piece may overflow": Mutant(
        "analysis/bfloat16s",
        "if count_of(value) == PIECES[FLOAT]:",
        "if False:",
        "product selection",
    ),
    "small pieces spoil an infinity": Mutant(
        "ir/mma",
        "return negated(larger(negated(larger(value, lowest)), lowest))",
        "return value",
        "product",
    ),
    "TF32 outlasts its context": Mutant(
        "renderer",
        "    @property\n    def chip(",
        "    @__import__('functools').cached_property\n    def chip(",
        "product few_rows",
    ),
    "a maximum that is seen lags": Mutant(
        "analysis/attention",
        "return others.keys().isdisjoint((weighted, softmax.total, softmax.maximum))",
        "return True",
        "softmax",
    ),
    "a masked row has a finite maximum": Mutant(
        "analysis/attention",
        "softmax.total.ne(0).where(softmax.maximum, -math.inf)",
        "softmax.maximum",
        "padded_attention",
    ),
    "a vast mask is scaled before its maximum is taken off": Mutant(
        "analysis/attention",
        "in_half=score.dtype is dtypes.half",
        "in_half=True",
        "padded_attention",
    ),
    "a mask zeroes one factor": Mutant(
        "analysis/matmul",
        "if not {*other.mask} <= {*own.mask} and not is_always_finite(own.value)",
        "if False",
        "masked_terms",
    ),
    "factors are regrouped": Mutant(
        "analysis/factors",
        "return product(each.cast(FLOAT) for each in factors) if is_safe else None",
        "return product(factors)",
        "three_factors",
    ),
    "integers never wrap": Mutant(
        "analysis/numbers",
        "return any(map(overflows,",
        "return False and any(map(overflows,",
        "integers",
    ),
    "a GPU's codes overflow": Mutant(
        "schedules/gemv",
        "totals = self.unless_overflowed(totals, piece, round_)",
        "pass",
        "quantised",
    ),
    "a CPU's codes overflow": Mutant(
        "schedules/simd_gemv",
        'return builder.op("xor")(builder.is_finite(total), builder.true)',
        "return builder.false",
        "experts",
    ),
    "padding hides an infinity": Mutant(
        "regions/staged_matmuls",
        "if patches.mask:",
        "if False:",
        "stacked_convolutions channels_last",
    ),
}


def first_fault(mutant):
    with tempfile.TemporaryDirectory() as folder:
        shim = Path(shutil.copytree(ROOT / "python-shim", Path(folder, "shim")))
        for path, guard, undone in mutant.edits(shim):
            path.write_text(path.read_text().replace(guard, undone))
        command = sys.executable, "-m", "differential", "--stop", "--motifs", *mutant.motifs.split()
        env = os.environ | {"PYTHONPATH": f"{shim}:{os.environ['PYTHONPATH']}"}
        printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True).stdout
    return next((line for line in printed.splitlines() if line.startswith("seed ")), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="of the mutants' names")
    words, missed = parser.parse_args().words, 0
    for name, mutant in MUTANTS.items():
        if any(word in name for word in words):
            fault = first_fault(mutant)
            missed += fault is None
            print(f"{name}: {fault or 'NOT FOUND'}", flush=True)
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())
