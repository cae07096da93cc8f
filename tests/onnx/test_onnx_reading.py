"""What a file may hold, and what is said of one that cannot be converted."""

from __future__ import annotations

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_files import floats, ints, normal

import uopd
from uopd.onnx import main


@pytest.mark.parametrize("code", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_narrow_weights_may_be_kept_as_integers(files, code):
    weights = helper.make_tensor("w", code, [2], [0.5, 2])
    assert weights.int32_data
    text = "(float[2] x) => (float[2] y) { wide = Cast<to=1>(w) y = Mul(x, wide) }"
    assert files.write(text, w=weights).convert()(x=floats(1, 1))["y"].tolist() == [0.5, 2]


def test_a_weight_may_have_no_elements(files):
    empty = helper.make_tensor("w", TensorProto.FLOAT, [0], [])
    model = files.write("(float[2] x) => (float[2] y) { y = Concat<axis=0>(w, x) }", w=empty)
    assert model.convert()(x=floats(1, 2))["y"].tolist() == [1, 2]


def test_an_initializer_that_is_also_an_input_is_its_default(files):
    text = """(float[2] x, float[2] w, int64[2] s) => (float[2, 1] y) {
        sum = Add(x, w) y = Reshape(sum, s)
    }"""
    model = files.write(text, w=floats(10, 20), s=ints(2, 1)).convert()
    assert model(x=floats(1, 2), w=floats(3, 4))["y"].tolist() == [[4], [6]]
    assert model(x=floats(1, 2))["y"].tolist() == [[11], [22]]


def test_many_initializers_that_are_listed_as_inputs_stay_weights(files):
    weights = {name: normal(2, seed=ord(name)) for name in "abcd"}
    inputs = ", ".join(f"float[2] {name}" for name in "xabcd")
    files.write(f"({inputs}) => (float[2] y) {{ y = Sum(x, a, b, c, d) }}", **weights)
    model = files.convert()
    assert list(model.inputs) == ["x"]
    files.agree(model, x=floats(1, 2))


def test_a_files_own_functions_run(files):
    files.write(
        """(float[2] x) => (float[2] y) { y = own.Twice<slope=0.5>(x) }
        <domain: "own", opset_import: ["": 20]>
        Twice <slope> (a) => (b) { h = LeakyRelu<alpha: float = @slope>(a) b = Add(h, h) }"""
    )
    assert files.convert()(x=floats(-1, 2))["y"].tolist() == [-1, 4]


def test_broadcasting_by_attributes_is_upgraded(files):
    text = "(float[2, 3] x) => (float[2, 3] y) { y = Mul<broadcast=1, axis=0>(x, w) }"
    model, x = files.write(text, 6, w=floats(1, 10)).convert(), normal(2, 3)
    np.testing.assert_allclose(model(x=x)["y"], x * floats([1], [10]))


def test_external_data_may_be_behind_a_link_but_must_be_whole(files, tmp_path):
    files.write("(float[64] x) => (float[64] y) { y = Add(x, w) }", w=normal(64))
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(onnx.load(files.source), files.source, **external)
    (tmp_path / "data").rename(tmp_path / "blob")
    (tmp_path / "data").symlink_to("blob")
    assert np.array_equal(files.convert()(x=np.zeros(64, np.float32))["y"], normal(64))
    (tmp_path / "blob").write_bytes(bytes(8))
    with pytest.raises(uopd.UopdError, match='"w" is cut short'):
        files.convert()
    (tmp_path / "blob").unlink()
    with pytest.raises(uopd.UopdError, match='"w" is in data, which is not beside it'):
        files.convert()


def test_all_that_cannot_run_is_named_at_once(files):
    files.write(
        """(float[2, 2] x, bool c, string[1] words) => (float[] y, float[] z, float[] w) {
            y = Det(x)
            z = own.Relu(x)
            w = If(c) <
                then_branch = a () => (float[] u) { u = Unique(x) },
                else_branch = b () => (float[] v) { v = Relu<leak=1>(x) }>
        }"""
    )
    with pytest.raises(uopd.UopdError) as refusal:
        files.convert()
    for name in "Det", "own.Relu", "Unique", '"leak"', 'input "words" has the type string':
        assert name in str(refusal.value)


def test_each_input_that_decides_a_shape_is_named(files):
    files.write(
        """(float[4] x, int64[2] wanted, int64[1] k, float[4] like) => (float[] y, float[] z) {
            s = Abs(wanted) y = Reshape(x, s)
            t = Shape(like) r = Reshape(x, t) z, i = TopK(r, k)
        }"""
    )
    with pytest.raises(uopd.UopdError) as refusal:
        files.convert()
    said = str(refusal.value)
    assert 'input "wanted"' in said and 'input "k"' in said and "like" not in said


@pytest.mark.parametrize("contents", [b"", b"not a model", b"\x08\x0a\x3a\xff\x01"])
def test_a_file_that_is_no_model_is_one_line_of_error(files, contents, capsys):
    files.source.write_bytes(contents)
    with pytest.raises(SystemExit, match="1"):
        main([str(files.source), str(files.saved)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "not an ONNX file" in line and not files.saved.exists()


def test_the_extra_is_named_if_it_is_missing(files):
    script = "import sys; sys.modules['onnxruntime'] = None; import uopd.onnx"
    assert "pip install 'uopd[onnx]'" in files.daemon.run(script, check=False).stderr
