"""Quantised weights times a few rows, and rows grouped by their experts, against NumPy."""

import numpy as np
import pytest
from forcing import forcing, random_tensor, run
from test_quantised_weights import FORMATS, IQ4_XS, MXFP4, Q4_0, Q4_K, Q6_K, Q8_0, check, quantised
from tinygrad import Tensor, TinyJit, Variable, dtypes
from workloads import texts_of

from uopd.backend.settings import applied


@pytest.fixture
def posing(devices):
    def pose(*force, card="sm_80", **others):
        return forcing(devices["cpu:gpu", "interpret"], *force, card=card, workgroups=2, **others)

    return pose


def rows_of(dtype, *shape):
    return random_tensor(np.random.default_rng(0), dtype, *shape)


def times(x, w):
    return x.dot(w.transpose(-1, -2), dtype=dtypes.float32)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_read_once_with_no_dequantised_copy(posing, kind):
    with posing("direct"):
        (w, b), (x, a) = quantised(kind, 37, 512), rows_of(dtypes.half, 5, 512)
        assert run(times(x, w))[1] == ["direct"]
        check(times(x, w), a @ b.T, "direct")


@pytest.mark.parametrize("card", ["sm_80", "gfx1100"])
@pytest.mark.parametrize(
    ("tiling", "rows", "depth"), [("*x1x1", 19, 288), ("*x1x4", 2, 1056), ("*x1x16", 9, 96)]
)
def test_ragged_sizes_with_waves_that_share_a_sum(posing, card, tiling, rows, depth):
    with posing("direct", tiling, card=card):
        (w, b), (x, a) = quantised(Q8_0, 41, depth), rows_of(dtypes.half, rows, depth)
        check(times(x, w), a @ b.T, "direct")


def test_float32_rows_keep_their_range_and_do_not_touch_one_another(posing):
    with posing("direct"):
        w, b = quantised(Q4_K, 20, 256)
        scales = np.geomspace(1e-30, 1e30, 6)[:, None]
        a = (np.random.default_rng(0).standard_normal((6, 256)) * scales).astype(np.float32)
        a[1, 7], a[2, 9] = np.nan, np.inf
        (found,), schedules = run(Tensor(a).realize() @ w.T)
        with np.errstate(invalid="ignore"):
            expected = a.astype(np.float64) @ b.T
    assert schedules == ["direct"]
    np.testing.assert_allclose(
        found / scales, expected / scales, atol=1e-3 * abs(b).sum(1).max() ** 0.5
    )


def test_a_prologue_is_done_once_before_the_matmul(posing):
    with posing("direct", "inputs"):
        (w, b), (x, a) = quantised(Q6_K, 24, 256), rows_of(dtypes.half, 3, 256)
        before = applied["inputs"]
        check(times(x.relu() * 2, w), np.maximum(a, 0) * 2 @ b.T, "direct")
    assert applied["inputs"] > before


@pytest.mark.parametrize("kind", [Q4_K, MXFP4])
@pytest.mark.parametrize("live", [None, 7], ids=["fixed", "symbolic"])
def test_rows_grouped_by_expert_however_they_choose(posing, kind, live):
    """One expert fills several tiles, one has none, and some choices are of no expert."""
    chosen = np.array([[1, 1, 0]] * 6 + [[4, -1, 1], [5, -6, 3], [1, 2**30, 1]], np.int32)
    with posing("experts", "*x8x*"):
        (w, b), (x, a) = quantised(kind, 5, 24, 256), rows_of(dtypes.half, 9, 1, 1, 256)
        count, out = Variable("rows", 1, 9).bind(live) if live else 9, Tensor.zeros(9, 3, 1, 24)
        before, out = applied["experts"], out.contiguous().realize()
        result = times(x[:count], w[Tensor(chosen).realize()[:count]]).contiguous()
        out[:count].assign(result).realize()
        found = out.numpy()
    exists = (chosen >= -5) & (chosen < 5) & (np.arange(9) < (live or 9))[:, None]
    expected = a @ b[chosen * exists].swapaxes(-1, -2) * exists[..., None, None]
    assert applied["experts"] > before
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("card", ["sm_80", "gfx1100", "gfx942"])
@pytest.mark.parametrize(("kind", "depth"), [(Q6_K, 256), (Q8_0, 96), (Q8_0, 192), (Q4_0, 160)])
def test_sorted_rows_meet_their_weights_whether_or_not_terms_can_be_packed(
    posing, card, kind, depth
):
    chosen = np.array([[1, 0], [1, 1], [0, 1]], np.int32)
    with posing("experts", card=card):
        (w, b), (x, a) = quantised(kind, 2, 16, depth), rows_of(dtypes.half, 3, 1, 1, depth)
        check(times(x, w[Tensor(chosen).realize()]), a @ b[chosen].swapaxes(-1, -2), "direct")


@pytest.mark.parametrize("apart", [1, 2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize(("rewrite", "card"), [("experts", "sm_80"), ("registers", "sm_90")])
def test_packed_terms_wherever_a_bytes_two_weights_lie(posing, rewrite, card, apart):
    random, chosen = np.random.default_rng(0), np.array([[1, 0], [1, 1], [0, 1]], np.int32)
    data = random.integers(0, 256, (2, 16, 128 // apart, apart), np.uint8)
    a = random.integers(-3, 4, (3, 1, 1, 256)).astype(np.float16)
    b = np.stack([data & 15, data >> 4], -2).reshape(2, 16, 256).astype(np.float64)
    with posing(rewrite, card=card):
        codes, before = Tensor(data).realize(), applied[rewrite]
        w = Tensor.stack(codes & 15, codes >> 4, dim=-2).reshape(b.shape).half()
        picked = (chosen, Tensor(chosen).realize()) if rewrite == "experts" else (0, 0)
        (found,), _ = run(times(Tensor(a).realize(), w[picked[1]]))
        assert applied[rewrite] > before
        np.testing.assert_equal(found, a @ b[picked[0]].swapaxes(-1, -2))


@pytest.mark.parametrize(("rewrite", "card"), [("direct", "sm_80"), ("registers", "sm_90")])
def test_a_float32_scale_may_be_of_any_size(posing, rewrite, card):
    data = np.random.default_rng(0).integers(0, 256, (16, 4, 32), np.uint8)
    scales = np.geomspace(2.0**-100, 2.0**115, 16, dtype=np.float32).repeat(4).reshape(16, 4, 1)
    with posing(rewrite, card=card):
        w = (Tensor(data).realize() & 15).float() * Tensor(scales).realize()
        (found,), schedules = run(Tensor.ones(3, 128).contiguous().realize() @ w.reshape(16, 128).T)
    assert {"direct", "wgmma"} & {*schedules}
    expected = ((data & 15) * scales.astype(np.float64)).sum((1, 2))
    np.testing.assert_allclose(found, np.tile(expected, (3, 1)), 1e-6)


def test_rows_are_sorted_and_put_back_by_a_schedule_of_uopds(posing):
    with posing("experts", "elements"):
        w, x = quantised(Q4_K, 4, 64, 256)[0], Tensor.empty(16, 1, 1, 256, dtype="half")
        texts = texts_of([times(x, w[Tensor.empty(16, 2, dtype="int32")])])
    assert "__elements" in texts[-1].partition("\n")[0]


def test_inputs_that_lie_side_by_side_already_are_not_moved(posing):
    """The axes of a block format are no image's channels."""
    with posing("direct"):
        (w, b), (x, a) = quantised(Q4_K, 16, 2048), rows_of(dtypes.half, 8, 2048)
        before = applied["channels"]
        step = TinyJit(lambda x: times(x.relu().contiguous(), w).realize())
        found = [step(x).numpy() for _ in range(2)][-1]
    assert applied["channels"] == before
    expected = np.maximum(a, 0) @ b.T
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("depth", "dtype", "without", "grouped"),
    [
        (2048, "float", "", True),
        (2304, "float", "", False),
        (2304, "half", "", True),
        (256, "half", "tiles", False),
    ],
)
def test_experts_are_grouped_only_if_tiles_may_sum_them(posing, depth, dtype, without, grouped):
    """Matrix units would sum many float32 products of halves with too little precision."""
    chosen = np.array([[1, 0], [1, 1], [0, 1]], np.int32)
    with posing("experts", without=without):
        (w, b), (x, a) = quantised(Q8_0, 2, 16, depth), rows_of(dtypes.half, 3, 1, 1, depth)
        before = applied["experts"]
        (found,), _ = run(times(x.cast(dtype), w[Tensor(chosen).realize()].cast(dtype)))
    expected = a @ b[chosen].swapaxes(-1, -2)
    assert (applied["experts"] > before) == grouped
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["direct", "nv"])
@pytest.mark.parametrize("without", ["", "splitting"])
def test_a_long_float32_sum_of_halves_meets_matrix_units_only_in_parts(posing, family, without):
    with posing(family, without=without):
        (w, b), (x, a) = quantised(Q8_0, 16, 2560), rows_of(dtypes.half, 4, 2560)
        before = applied["split-k"]
        (found,), schedules = run(x.float() @ w.float().T)
    assert (family in schedules) == (applied["split-k"] > before) == (not without)
    assert np.linalg.norm(found - a @ b.T) < 1e-3 * np.linalg.norm(a @ b.T)


@pytest.mark.parametrize(
    ("count", "per_row", "taken"), [(20, False, True), (8, False, False), (20, True, False)]
)
def test_an_expert_that_many_reads_pick_is_stored_first(posing, count, per_row, taken):
    """In the near misses few reads pick it, or no two results share it. A place that no number
    goes to holds 0, and of several the last counts."""
    random = np.random.default_rng(0)
    places = random.integers(-1, 4, (3, 24 if per_row else 1, count), np.int32)
    places[0], places[1, :, -1] = -5, 0
    chosen = np.where(places == 0, np.arange(count), 0).max(-1)
    with posing("gemv"):
        (w, b), (x, a) = rows_of(dtypes.float, count, 24, 64), rows_of(dtypes.float, 3, 1, 64)
        numbers = Tensor.arange(count).float().expand(places.shape)
        picked = numbers.const_like(0).scatter(-1, Tensor(places).realize(), numbers)[..., 0].int()
        rows = w[picked, Tensor.arange(24)] if per_row else w[picked[:, 0]]
        before = applied["indices"]
        (found,), _ = run((x * rows).sum(-1))
    assert (applied["indices"] > before) == taken
    np.testing.assert_allclose(found, (a * b[chosen, np.arange(24)]).sum(-1), atol=1e-4)


def test_weights_that_are_compared_stay_in_a_kernel_of_their_own(posing):
    with posing("direct"):
        (w, b), (x, a) = quantised(IQ4_XS, 16, 256), rows_of(dtypes.half, 4, 256)
        w, before = w.contiguous(), applied["lookups"]
        (found,), _ = run(times(x, w) + (w > 0).sum(1))
    assert applied["lookups"] == before
    np.testing.assert_allclose(found, a @ b.T + (b > 0).sum(1), atol=0.5)


def test_a_rounded_norm_is_done_within_its_gemv(devices):
    with forcing(devices["cpu:gpu", "interpret"], "gemv", without="pairs", workgroups=8):
        (w, b), (x, a) = quantised(Q4_K, 64, 256), rows_of(dtypes.float, 256)

        @TinyJit
        def step(x):
            scale = (x.square().mean() + 1).rsqrt().contiguous()
            return times((x * scale).half().contiguous(), w).realize()

        for _ in range(3):
            found = step(x).numpy()
    expected = b @ (a / np.sqrt((a * a).mean() + 1))
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)
    assert len(step.captured.linear.src) == 1 and step.captured.linear.src[0].src[0].arg != "graph"
