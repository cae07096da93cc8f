"""Operators give ONNX Runtime's results."""

from __future__ import annotations

import numpy as np
import pytest
from onnx_files import floats, ints, normal

import uopd

X = normal(2, 3, 4)
IMAGE = normal(1, 2, 5, 6)
BYTES = np.random.default_rng(0).integers(0, 256, (2, 2, 4, 4)).astype(np.uint8)


def case(name, body, inputs, opset=20, **weights):
    return pytest.param(body, inputs, opset, weights, id=name)


CASES = [
    case("old softmax", "y = Softmax<axis=1>(x)", {"x": floats([[1, 2], [3, 4]])}, 11),
    case("old softmax's fellows", "y = LogSoftmax(x) y2 = Hardmax(x)", {"x": X}, 11),
    case("old top k", "y, y2 = TopK<k=2>(x)", {"x": X}, 9),
    case(
        "a scatter leaves its input alone",
        "h = Mul(x, two) s = ScatterND(h, i, zeros) y = Sub(s, h)",
        {"x": floats(1, 2, 3, 4)},
        two=floats(2),
        i=ints([0], [1]),
        zeros=floats(0, 0),
    ),
    case(
        "scatters by inputs",
        'y = ScatterND(x, i, u) y2 = ScatterND<reduction="add">(x, i, u) y3 = Identity(x)',
        {"x": X, "i": ints([1, -1], [0, 2]), "u": normal(2, 4)},
    ),
    case(
        "a long scatter of elements",
        "y = ScatterElements<axis=0>(x, i, u)",
        {"x": normal(700, 2), "i": np.arange(600)[::-1, None].copy(), "u": normal(600, 1)},
    ),
    case("two axes of indices", "y = Gather<axis=1>(x, i)", {"x": X}, i=ints([2, 0], [-1, 1])),
    case("gathers on the default axis", "y = GatherElements(x, i)", {"x": X, "i": ints([[1, -2]])}),
    case(
        "integer convolution with padding",
        "y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, xz, wz)",
        {"x": BYTES},
        w=BYTES[:, :, :2, :2].copy(),
        xz=np.uint8(100),
        wz=np.uint8(7),
    ),
    case(
        "quantised convolution along one axis",
        "y = QLinearConv<pads=[1, 1]>(x, s, z, w, ws, wz, t, z)",
        {"x": BYTES[0]},
        s=np.float32(0.01),
        z=np.uint8(120),
        w=BYTES[1, :, :, :3].copy(),
        ws=floats(0.02, 0.03),
        wz=np.array([128, 128], np.uint8),
        t=np.float32(0.11),
    ),
    case(
        "quantising rounds ties to even",
        "y = QuantizeLinear(x, s, z)",
        {"x": floats(24.5, 73.5, 122.5, 171.5, -24.5)},
        s=np.float32(49),
        z=np.uint8(3),
    ),
    case("quantising zeros", "y, y2, y3 = DynamicQuantizeLinear(x)", {"x": floats(0, 0)}),
    case(
        "whole quotients",
        "q = Div(x, d) y = Floor(q) y2 = Mod<fmod=1>(x, d)",
        {"x": floats(41, 82, 47, 94, 55, 110)},
        d=floats(41, 41, 47, 47, 55, 55),
    ),
    case("integer powers", "y = Pow(x, e)", {"x": ints(5, -3, 7), "e": ints(9, 3, 0)}),
    case("the least of bytes", "y = ArgMin(x)", {"x": np.array([3, 0, 200], np.uint8)}),
    case(
        "large inputs of activations",
        "y = HardSwish(x) y2 = Softplus(x) y3 = Mish(x) y4 = Asinh(x)",
        {"x": floats(1e20, -1e20, np.inf, 0.5)},
    ),
    case(
        "a slice backwards from before the start",
        "y = Slice(x, a, b, c, c)",
        {"x": X},
        a=ints(-9),
        b=ints(-99),
        c=ints(-1),
    ),
    case("wrapping twice", 'y = Pad<mode="wrap">(x, p)', {"x": floats(1, 2)}, p=ints(5, 3)),
    case(
        "a transposed convolution with no padding",
        'y = ConvTranspose<auto_pad="VALID">(x, w)',
        {"x": IMAGE},
        w=normal(2, 1, 2, 2),
    ),
    case("a large log-sum-exp", "y = ReduceLogSumExp(x)", {"x": floats(100, 101)}),
    case("a range keeps its type", "y = Range(a, b, a)", {}, a=np.int64(1), b=np.int64(30)),
    case("negative axes", "y = Unsqueeze(x, a) y2 = Squeeze(y, a)", {"x": X}, a=ints(-1, -2)),
    case("an uneven split", "y, y2, y3 = Split<num_outputs=3>(x)", {"x": normal(7)}),
    case("indices of a pool", "y, y2 = MaxPool<kernel_shape=[2, 2]>(x)", {"x": IMAGE}),
    case(
        "a stride past the kernel",
        'y = Conv<auto_pad="SAME_UPPER", strides=[3, 3]>(x, w)',
        {"x": IMAGE},
        w=normal(2, 2, 1, 1),
    ),
    case(
        "nearest with ties",
        "y = Resize(x, , , n)",
        {"x": floats([[[1, 2]]])},
        n=ints(1, 1, 1, 7),
    ),
    case("resizing in opset 10", "y = Resize(x, s)", {"x": IMAGE}, 10, s=floats(1, 1, 0.6, 1.5)),
    case(
        "upsampling",
        'y = Upsample<mode="linear">(x, s)',
        {"x": IMAGE},
        9,
        s=floats(1, 1, 2, 2),
    ),
    case(
        "resizing with an empty input",
        'y = Resize<mode="cubic", antialias=1>(x, none, none, n)',
        {"x": IMAGE},
        none=floats(),
        n=ints(1, 2, 3, 4),
    ),
    *(
        case(
            f"grid sample, {mode} with {padding}",
            f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align}>(x, g)',
            {"x": IMAGE, "g": normal(1, 3, 4, 2)},
        )
        for mode, padding, align in [
            ("linear", "zeros", 0),
            ("nearest", "reflection", 0),
            ("cubic", "border", 1),
        ]
    ),
    case(
        "LSTM",
        'y, y2, y3 = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, n, h, h, p)',
        {"x": normal(3, 2, 4), "n": np.array([3, 1], np.int32), "h": normal(2, 2, 3)},
        w=normal(2, 12, 4),
        r=normal(2, 12, 3),
        b=normal(2, 24),
        p=normal(2, 9),
    ),
    *(
        case(
            f"GRU with linear_before_reset={before}",
            f'y, y2 = GRU<hidden_size=3, linear_before_reset={before}, direction="reverse", '
            'activations=["HardSigmoid", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4], '
            "clip=2.0>(x, w, r, b)",
            {"x": X},
            w=normal(1, 9, 4),
            r=normal(1, 9, 3),
            b=normal(1, 18),
        )
        for before in (0, 1)
    ),
    case(
        "grouped attention",
        "y = Attention<is_causal=1>(q, k, k)",
        {"q": normal(1, 4, 3, 8), "k": normal(1, 2, 3, 8)},
        23,
    ),
    case("an operator that is a function", "y = MeanVarianceNormalization<axes=[1]>(x)", {"x": X}),
    case(
        "a loop",
        "y, y2 = Loop(n, , x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] s, "
        "float[2] t) { on = Identity(go) s = Add(a, x) t = Mul(a, a) }>",
        {"x": floats(1, 2)},
        n=np.int64(3),
    ),
    case(
        "a sequence",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, i)",
        {"x": X},
        i=np.int64(-1),
    ),
]


@pytest.mark.parametrize(("body", "inputs", "opset", "weights"), CASES)
def test_an_operator_gives_onnx_runtimes_results(files, body, inputs, opset, weights):
    files.check(body, inputs, opset, **weights)


def test_many_constant_indices_are_a_table_and_not_code(files):
    indices = np.random.default_rng(0).integers(-4000, 4000, 3000)
    files.check("y = Gather(x, i)", {"x": normal(4000, 2)}, i=indices)
    assert files.saved.read_text().count("\n") < len(indices) / 10


def test_an_integer_convolution_has_a_zero_point_for_each_filter(files):
    x, w = np.arange(2, 6, dtype=np.uint8).reshape(1, 1, 2, 2), np.ones((2, 1, 2, 2), np.uint8)
    zeros = {"xz": np.uint8(1), "wz": np.array([0, 1], np.uint8)}
    files.write_body("y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, xz, wz)", {"x": x}, w=w, **zeros)
    first, second = files.convert()(x=x)["y"][0]
    assert first.tolist() == [[1, 3, 2], [4, 10, 6], [3, 7, 4]] and not second.any()


def test_adagrad_follows_the_specification(files):
    model = files.write(
        "(float[2] x, float[2] g, float[2] h) => (float[2] x2, float[2] h2) { x2, h2 = "
        "ai.onnx.preview.training.Adagrad<norm_coefficient=0.5, epsilon=0.25>(r, t, x, g, h) }",
        r=np.float32(0.1),
        t=np.int64(0),
    ).convert()
    x, g, h = floats(1, 2), floats(-1, 3), floats(2, 4)
    found, gradient = model(x=x, g=g, h=h), g + 0.5 * x
    np.testing.assert_allclose(found["h2"], h + gradient**2, 1e-6)
    np.testing.assert_allclose(found["x2"], x - 0.1 * gradient / (found["h2"] ** 0.5 + 0.25), 1e-6)


def test_a_branch_takes_the_sizes_of_its_own_entry(files):
    model = files.write(
        """(float[n] x, bool c) => (float[1] y) {
            y = If(c) <
                then_branch = a () => (float[1] last) {
                    n = Shape(x) m = Sub(n, one) last = Slice(x, m, n)
                },
                else_branch = b () => (float[1] sum) { sum = ReduceSum(x) }>
        }""",
        one=ints(1),
    ).convert(n=[2, 4])
    assert model(x=floats(1, 2, 3, 4), c=True)["y"] == 4
    assert model(x=floats(1, 2), c=True)["y"] == 2
    assert model(x=floats(1, 2, 3, 4), c=False)["y"] == 10


def test_a_branch_on_a_size_runs_only_the_side_that_it_takes(files):
    model = files.write(
        """(float[n, 2] x) => (float[] y) {
            n = Shape<end=1>(x) c = Equal(n, one)
            y = If(c) <
                then_branch = a () => (float[] flat) { flat = Reshape(x, two) },
                else_branch = b () => (float[] same) { same = Identity(x) }>
        }""",
        one=ints(1),
        two=ints(2),
    ).convert(n=[1, 3])
    assert model(x=normal(1, 2))["y"].shape == (2,) and model(x=normal(3, 2))["y"].shape == (3, 2)


# ---- Indices outside their table ----


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("y = Gather(table, ids)", "ids_must_be_below_10"),
        ("i = Mul(ids, one) j = Abs(i) y = Gather(table, j)", "index_from_ids_must_be_below_10"),
        ("y = GatherND(table, ids)", "ids_must_be_below_10"),
        ("y = GatherElements(table, ids)", "ids_must_be_below_10"),
        ("y = ScatterND(table, ids, rows)", "ids_must_be_below_10"),
    ],
)
def test_an_index_outside_its_table_fails_that_call_alone(files, body, name):
    good = ints([9], [-3])
    weights = {"table": normal(10, 3), "one": ints(1), "rows": normal(2, 3)}
    model = files.write_body(body, {"ids": good}, **weights).convert()
    for bad in 10, -11, 2**32 + 1:
        with pytest.raises(uopd.UopdError, match=name):
            model(ids=ints([0], [bad]))
    files.agree(model, ids=good)


def test_an_index_in_a_branch_that_is_not_taken_may_be_anything(files):
    model = files.write(
        """(int64[1] i, bool c) => (float[1] y) {
            y = If(c) <
                then_branch = a () => (float[1] row) { row = Gather(table, i) },
                else_branch = b () => (float[1] same) { same = Cast<to=1>(i) }>
        }""",
        table=floats(5, 6, 7),
    ).convert()
    assert model(i=[99], c=False)["y"] == 99
    with pytest.raises(uopd.UopdError, match="must_be_below_3"):
        model(i=[99], c=True)
