"""A sample of ONNX's own backend tests. `make onnx-backend-tests` runs them all."""

from __future__ import annotations

import collections

from scripts import onnx_backend_tests as backend

STRIDE = 50


def test_a_sample_of_the_backend_tests_is_right_or_refused(files, tmp_path):
    cases = backend.counted_cases()[::STRIDE]
    outcomes = {case.name: backend.outcome(case, tmp_path, files.daemon.socket) for case in cases}
    counts = collections.Counter(verdict for verdict, _ in outcomes.values())
    others = {name: each for name, each in outcomes.items() if each[0] != backend.RIGHT}
    assert not counts[backend.WRONG], others
    assert counts[backend.RIGHT] >= 0.75 * len(cases), others  # a sample strays from the whole
