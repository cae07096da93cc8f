"""Dimensions that are tied, derived, zero or unnamed."""

from __future__ import annotations

import json

import numpy as np
import pytest
from onnx_files import ints, normal

import uopd

ENCODER = """(int64[b, n] ids, int64[c, m] mask) => (float[b, n, 4] y) {
    e = Gather(table, ids)
    f = Cast<to=1>(mask) g = Unsqueeze(f, last) h = Mul(e, g)
    sum = ReduceSum(h, middle) y = Add(e, sum)
}"""

DECODER = """(float[n, 4] x, float[past, 4] cache, float["TOTAL"] mask)
    => (float[n, 4] y, float[all, 4] present) {
    present = Concat<axis=0>(cache, x)
    keys = Transpose(present) scores = MatMul(x, keys) masked = Add(scores, mask)
    p = Softmax(masked) y = MatMul(p, present)
}"""


def encoder(files):
    return files.write(ENCODER, table=normal(10, 4), last=ints(2), middle=ints(1))


def test_of_axes_that_are_named_apart_the_possible_sizes_convert(files):
    model = encoder(files).convert(n=[2, 4], m=[2, 4])
    assert model.entries == ("b=1,n=2,c=1,m=2", "b=1,n=4,c=1,m=4")
    files.agree(model, ids=ints([1, 2, 3, 9]), mask=ints([1, 1, 1, 0]))


def test_an_axis_that_is_not_given_follows_the_one_that_it_is_tied_to(files):
    model = encoder(files).convert(b=[1, 3], n=[5])
    assert model.entries == ("b=1,n=5,c=1,m=5", "b=3,n=5,c=3,m=5")


def test_tied_axes_are_padded_as_one(files):
    model = encoder(files).convert(pad=True, n=[1, 4], m=[1, 4])
    files.agree(model, ids=ints([1, 2, 3]), mask=ints([1, 1, 0]))
    with pytest.raises(uopd.UopdError, match='is 3 in input "ids", but 2 in "mask"'):
        model(ids=ints([1, 2, 3]), mask=ints([1, 1]))


@pytest.mark.parametrize(
    ("total", "given"), [("total", {"total": [2, 5]}), ("total", {}), ("past + n", {})]
)
def test_a_decoder_runs_from_an_empty_cache_on(files, total, given):
    model = files.write(DECODER.replace("TOTAL", total)).convert(n=[2], past=[0, 3], **given)
    assert len(model.entries) == 2
    for past in 0, 3:
        files.agree(model, x=normal(2, 4), cache=normal(past, 4), mask=normal(past + 2))


def test_the_command_takes_a_size_of_zero(files):
    files.write("(float[n, 2] x) => (float[n, 2] y, float[1, 1] s) { y = Neg(x) s = ReduceSum(x) }")
    files.daemon.run("-m", "uopd.onnx", str(files.source), str(files.saved), "--dim", "n=0,2")
    files.agree(uopd.load(files.saved, files.daemon.socket), x=normal(0, 2))


def test_an_entry_may_have_only_empty_outputs(files):
    model = files.write("(float[n] x) => (float[n] y) { y = Neg(x) }").convert(n=[0, 1])
    assert model(x=normal(0))["y"].shape == (0,)


def test_many_unnamed_axes_convert(files):
    names = [f"past_key_values_{number}_decoder_key" for number in range(5)]
    inputs = ", ".join(f"float[?, ?] {name}" for name in names)
    files.write(f"({inputs}) => (float[?, ?] y) {{ y = Sum({', '.join(names)}) }}")
    files.agree(files.convert(), **{name: normal(1, 1) for name in names})


def test_sizes_of_which_none_is_possible_are_refused_with_the_cause(files):
    with pytest.raises(uopd.UopdError, match=r"n=2,c=1,m=3.*broadcast"):
        encoder(files).convert(n=[2], m=[3])


def test_an_output_axis_is_named_for_the_dimension_that_it_follows(files):
    files.write("(float[a, b] x) => (float[p, q] y) { y = Transpose(x) }")
    files.convert(a=[1, 2], b=[2, 3])
    assert json.loads(files.saved.read_text())["entries"][0]["outputs"][0]["axes"] == ["b", "a"]
    assert np.array_equal(
        files.convert(pad=True, a=[4], b=[4])(x=normal(2, 3))["y"], normal(2, 3).T
    )
