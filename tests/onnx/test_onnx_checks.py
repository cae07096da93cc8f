"""A conversion checks its entries, its padding, and which calls may run together."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from company import in_one_run, paused
from onnx_files import floats, ints, normal
from tinygrad import Tensor

import uopd
from uopd.onnx import main
from uopd.retarget.command import retarget

QUANTISED = """h = Add(x, bias) q, s, z = DynamicQuantizeLinear(h) y = DequantizeLinear(q, s, z)"""

# ---- Entries ----


@pytest.mark.parametrize("error", [lambda y: y * 1.001, lambda y: y.flip(0), lambda y: y / 0])
def test_a_mismatch_names_the_output_and_writes_nothing(files, error, capsys):
    files.write("(float[9] x) => (float[9] good, float[9] bad) { good = Neg(x) bad = Softmax(x) }")
    files.saved.write_text("earlier")
    softmax = Tensor.softmax
    faulty = mock.patch.object(Tensor, "softmax", lambda x, axis: error(softmax(x, axis)))
    with faulty, pytest.raises(SystemExit, match="1"):
        main([str(files.source), str(files.saved)])
    assert 'differs from ONNX Runtime: output "bad" has' in capsys.readouterr().err
    assert files.saved.read_text() == "earlier" and len(list(files.saved.parent.iterdir())) == 2


def test_a_model_that_magnifies_rounding_converts(files):
    body = "h = MatMul(x, w) g = Mul(h, large) y = Sin(g) y2 = Floor(g)"
    weights = {"w": normal(256, 64), "large": floats(1e3)}
    model = files.write_body(body, {"x": normal(8, 256)}, **weights).convert()
    found, expected = model(x=normal(8, 256)), files.expected(x=normal(8, 256))
    assert np.abs(found["y"] - expected["y"]).max() < 0.1
    assert np.abs(found["y2"] - expected["y2"]).max() <= 1


def test_matmuls_of_bytes_are_checked_without_saturating(files):
    w, x = np.full((64, 4), 127, np.int8), np.full((2, 64), 255, np.uint8)
    zeros = {"xz": np.uint8(0), "wz": np.int8(-1)}
    model = files.write_body("y = MatMulInteger(x, w, xz, wz)", {"x": x}, w=w, **zeros).convert()
    assert (model(x=x)["y"] == 64 * 255 * 128).all()


def test_inputs_get_values_that_the_model_can_take(files):
    body = "s = Sqrt(x) y = Relu(s) j = Mul(i, seven) y2 = Gather(table, j) y3 = Div(i, d)"
    inputs = {"x": floats(1, 4, 9), "i": ints(0, 0, 0), "d": ints(1, 2, 3)}
    files.check(body, inputs, seven=ints(7), table=normal(5))


# ---- Padding ----


def test_an_output_axis_with_another_name_is_cut(files):
    model = files.write("(float[n] x) => (float[m] y) { y = Neg(x) }").convert(pad=True, n=[8])
    assert model(x=floats(1, 2, 3))["y"].tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("y = Conv<strides=[2]>(x, ones)", id="a stride"),
        pytest.param("y = ReduceMean(x)", id="a mean"),
        pytest.param("y = ReduceMax(x)", id="a maximum"),
        pytest.param("y = ReduceMin(x)", id="a minimum"),
        pytest.param("y = Gather<axis=2>(x, last)", id="the last position"),
        pytest.param("y = Softmax(x)", id="a softmax with no mask"),
        pytest.param("y = InstanceNormalization(x, bias, bias)", id="a norm over time"),
        pytest.param("h = Add(x, bias) y = Conv<pads=[0, 1]>(h, ones)", id="a window at the end"),
        pytest.param(QUANTISED, id="dynamic quantisation"),
    ],
)
def test_padding_that_changes_a_result_is_refused(files, body):
    weights = {"ones": floats([[1, 1]]), "last": ints(-1), "bias": floats(5)}
    files.write(f"(float[1, 1, n] x) => (float[] y) {{ {body} }}", **weights)
    with pytest.raises(uopd.UopdError, match=r'padding n=\d to n=8 .* output "y"'):
        files.convert(pad=True, n=[8])


def test_padding_that_changes_the_greatest_integer_is_refused(files):
    files.write("(int64[1, n] x) => (int64[] y) { y = ReduceMax(x) }")
    with pytest.raises(uopd.UopdError, match='output "y" has 0'):
        files.convert(pad=True, n=[8])


def test_a_position_may_not_count_from_the_end_of_padding(files):
    files.write("(float[n] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }")
    model = files.convert(pad=True, n=[8])
    assert model(x=floats(5, 6, 7), at=[2])["y"] == 7
    with pytest.raises(uopd.UopdError, match="at_must_be_from_0"):
        model(x=floats(5, 6, 7), at=[-1])


def test_padding_is_checked_for_a_model_that_takes_only_some_sizes(files):
    body = "rows = Reshape(x, fours) y = ReduceMean(rows)"
    files.write(f"(float[n] x) => (float[] y) {{ {body} }}", fours=ints(-1, 4))
    with pytest.raises(uopd.UopdError, match="padding n=12 to n=16"):
        files.convert(pad=True, n=[16])


@pytest.mark.parametrize(("kind", "dtype"), [("int64", np.int64), ("float", np.float32)])
def test_attention_under_a_mask_is_padded(files, kind, dtype):
    files.write(
        f"""(int64[b, n] ids, {kind}[b, n] mask) => (float[b, n, 4] y) {{
            e = Gather(table, ids) k = Transpose<perm=[0, 2, 1]>(e) s = MatMul(e, k)
            m = Cast<to=1>(mask) u = Unsqueeze(m, middle) off = Sub(one, u) bias = Mul(off, low)
            t = Add(s, bias) p = Softmax(t) y = MatMul(p, e)
        }}""",
        table=normal(6, 4),
        middle=ints(1),
        one=floats(1),
        low=floats(-1e4),
    )
    model = files.convert(pad=True, b=[3], n=[2, 6])
    files.agree(model, ids=ints([5, 0, 2], [1, 2, 3]), mask=np.tri(2, 3, 1, dtype))


# ---- Calls that run together ----


@pytest.mark.parametrize("axis", ["batch", 0])
@pytest.mark.parametrize(
    "body",
    [
        pytest.param(QUANTISED, id="dynamic quantisation"),
        pytest.param("y = CumSum<reverse=1>(x, first)", id="a sum over later rows"),
        pytest.param("n = Size(x) f = Cast<to=1>(n) y = Div(x, f)", id="the number of rows"),
    ],
)
def test_rows_that_depend_on_each_other_do_not_run_together(files, body, axis):
    text = f"(float[batch, 4] x) => (float[batch, 4] y) {{ {body} }}"
    model = files.write(text, bias=floats(1), first=np.int64(0)).convert(batch=[1, 4])
    files.agree(model, x=normal(4, 4))
    with pytest.raises(uopd.UopdError, match="along batch depend on the other rows"):
        uopd.publish("mixing", files.saved, together=axis, socket=files.daemon.socket)


def test_callers_of_a_batch_of_one_run_together_and_keep_their_guards(files):
    text = f"(int64[1, 4] ids) => (float[1, 4] y) {{ x = Gather(t, ids) {QUANTISED} }}"
    files.write(text, t=normal(10), bias=floats(1))
    main([str(files.source), str(files.saved), "--together", "4"])
    socket = files.daemon.socket
    uopd.publish("ones", files.saved, socket=socket)
    try:
        callers = [{"ids": ints([n, 2 * n, 9, 0])} for n in range(4)]
        alone = uopd.load(files.saved, socket)
        np.testing.assert_equal(
            in_one_run("ones", socket, callers), [alone(**each) for each in callers]
        )
        models = [uopd.attach("ones", socket) for _ in callers]
        callers[2] = {"ids": ints([1, 2, 10, 3])}
        with ThreadPoolExecutor(4) as pool, paused(files.daemon.status()["pid"]):
            calls = [
                pool.submit(model, **each) for model, each in zip(models, callers, strict=True)
            ]
        assert [bool(call.exception()) for call in calls] == [False, False, True, False]
        assert "must_be_below_10" in str(calls[2].exception())
    finally:
        uopd.unload("ones", socket=socket)


def test_independent_rows_run_together_with_their_guards(files):
    text = "(int64[b, n] ids) => (float[b, n] y) { i = Abs(ids) e = Gather(t, i) y = Softmax(e) }"
    files.write(text, t=normal(10)).convert(b=[1, 4], n=[2, 3])
    socket = files.daemon.socket
    with pytest.raises(uopd.UopdError, match="along n depend"):
        uopd.publish("rows", files.saved, together="n", socket=socket)
    uopd.publish("rows", files.saved, together="b", socket=socket)
    try:
        model = uopd.attach("rows", socket=socket)
        with pytest.raises(uopd.UopdError, match="must_be_below_10"):
            model(ids=ints([1, 10]))
        files.agree(model, ids=ints([1, 9]))
    finally:
        uopd.unload("rows", socket=socket)


def test_sizes_that_other_processes_compile_keep_their_guards_when_retargeted(files):
    files.write("(int64[n] ids) => (float[n] y) { y = Gather(t, ids) }", t=normal(10))
    paths, env = (str(files.source), str(files.saved)), {"PARALLEL": "4", "UOPD_WITHOUT": ""}
    done = files.daemon.run("-m", "uopd.onnx", *paths, "--dim", "n=2,4,8", "--pad", env=env)
    assert "Traceback" not in done.stderr
    retarget(files.saved, files.saved)
    model = uopd.load(files.saved, files.daemon.socket)
    files.agree(model, ids=ints(9, 0, 3))
    with pytest.raises(uopd.UopdError, match="ids_must_be_below_10"):
        model(ids=ints(1, 10))
