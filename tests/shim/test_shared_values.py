"""Programs in which one value has several users, which a rewrite must all serve alike."""

import numpy as np
import pytest
from forcing import forcing, random_tensor
from tinygrad import Tensor, TinyJit, dtypes

from uopd.backend.settings import applied


@pytest.fixture(params=[None, "sm_90"])
def fusing(devices, request):
    card = request.param
    with forcing(devices["cpu:gpu" if card else "cpu", "interpret"], "flash", card=card):
        yield


@pytest.fixture
def hopper(devices):
    with forcing(devices["cpu:gpu", "interpret"], "fusion", card="sm_90"):
        yield


def operands(dtype, seed, count=3):
    random = np.random.default_rng(seed)
    return zip(*(random_tensor(random, dtype, 64, 32) for _ in range(count)), strict=True)


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_a_softmax_whose_first_user_takes_half_of_its_rows(fusing):
    (q, k, v), (qs, ks, _) = operands(dtypes.half, 1)
    weights = (q @ k.T / 4).softmax(-1)
    first, second = weights[:32] @ v, weights[32:] @ k
    Tensor.realize(first, second)
    np.testing.assert_allclose(second.numpy(), softmax(qs @ ks.T / 4)[32:] @ ks, atol=1e-2)


def test_a_softmaxs_maximum_that_also_scales_values(fusing):
    (q, k, v), (qs, ks, vs) = operands(dtypes.half, 2)
    scores, expected = q @ k.T / 4, qs @ ks.T / 4
    powers = (scores - (maxima := scores.max(-1, keepdim=True))).exp()
    weights = powers / powers.sum(-1, keepdim=True)
    first, second = weights @ v, weights.T @ (v * maxima)
    Tensor.realize(first, second)
    expected = softmax(expected).T @ (vs * expected.max(-1, keepdims=True))
    np.testing.assert_allclose(second.numpy(), expected, atol=5e-2)


def test_float32_gradients_of_attention_to_values_that_are_stored_in_half(fusing):
    (q, k, v, pull), (qs, ks, _, pulls) = operands(dtypes.float32, 3, count=4)
    v = (v + 8).half().realize()
    result = (q @ k.T / 8).softmax(-1) @ v.float()
    (found,) = (result * pull).sum().gradient(q)
    Tensor.realize(result, found)
    weights, pulled = softmax(qs @ ks.T / 8), pulls @ v.numpy().T
    expected = weights * (pulled - (weights * pulled).sum(-1, keepdims=True)) @ ks / 8
    np.testing.assert_allclose(found.numpy(), expected, atol=2e-5)


def test_a_repeated_product_that_is_also_read_through_a_view(hopper):
    (x, w), (xs, ws) = operands(dtypes.float32, 4, count=2)

    @TinyJit
    def step(x):
        first, again = ((x @ w.T).realize() + 1).realize(), (x @ w.T).realize()
        return first, (again[:32] + again[32:].contiguous().realize()).realize()

    for _ in range(3):
        np.testing.assert_allclose(step(x)[1].numpy(), (xs[:32] + xs[32:]) @ ws.T, atol=1e-4)


@pytest.mark.parametrize(
    "decide", [lambda s: s > 0, lambda s: (s + 5).int(), lambda s: (s > 0).where(1.0, 0.0)]
)
def test_two_readers_see_one_decision_about_a_sum(hopper, decide):
    terms = np.random.default_rng(0).standard_normal((32, 256), np.float32)
    x, zeros = Tensor(terms - terms.mean(1, keepdims=True)), Tensor.zeros(32, 4096).contiguous()
    Tensor.realize(x, zeros)

    @TinyJit
    def step(x):
        decided = decide(x.sum(1)).contiguous().float()
        Tensor.realize(*(results := (decided + 1, zeros.sum(1) + decided + 1)))
        return results

    for _ in range(3):
        np.testing.assert_array_equal(*(each.numpy() for each in step(x)))


def test_a_sum_under_a_relu_may_be_computed_by_each_reader(hopper):
    (x,), (xs,) = operands(dtypes.float32, 5, count=1)
    before = applied.copy()

    @TinyJit
    def step(x):
        clamped = x.sum(1).relu().contiguous()
        Tensor.realize(*(results := (clamped + 1, clamped * 2)))
        return results

    for _ in range(3):
        np.testing.assert_allclose(step(x)[1].numpy(), xs.sum(1).clip(0) * 2, atol=1e-5)
    assert (applied - before)["fusion"] == 2


@pytest.mark.parametrize("shape", [(64, 96), (256, 256)])
def test_the_largest_of_scaled_parts_that_are_joined_and_scaled_again(fusing, shape):
    a, b = np.random.default_rng(0).uniform(0.5, 2, (2, *shape)).astype(np.float32)
    joined = (Tensor(a)[:, :48] * 0.3).cat(Tensor(b)[:, :48] * 0.4, dim=1) * 0.7
    expected = np.concatenate((a[:, :48] * 0.3, b[:, :48] * 0.4), 1) * 0.7
    np.testing.assert_array_equal(joined.argmax(1).numpy(), expected.argmax(1))


def test_a_replay_whose_input_is_the_state_that_it_changes(hopper):
    state = Tensor(np.ones(4, np.float32)).realize()

    @TinyJit
    def step(x):
        before = (x + 1).realize()
        state.assign(state * 2).realize()
        return (before * 10).realize()

    for _ in range(2):
        step(Tensor(np.zeros(4, np.float32)).realize())
    assert step(state).tolist() == [50] * 4


def test_the_norm_of_a_gradient_that_is_a_masked_sum(fusing):
    x = Tensor(np.ones((1, 16), np.float32))
    (slopes,) = x.interpolate((48,), mode="nearest").gradient(x, gradient=Tensor([[1.0] * 48]))
    assert slopes.square().sum().item() == 16 * 3**2


def test_a_norm_may_be_computed_again_within_the_sum_that_is_ranked(hopper):
    (x, w), (xs, ws) = operands(dtypes.float32, 6, count=2)
    norm = (xs[0] ** 2).sum() ** -0.5

    @TinyJit
    def route(x):
        scale = x[0].square().sum().rsqrt().contiguous()
        Tensor.realize(best := (w @ x[0] * scale).argmax(), scaled := x[0] * scale + 1)
        return best, scaled

    before = applied.copy()
    for _ in range(3):
        best, scaled = route(x)
        assert best.item() == (ws @ xs[0]).argmax()
        np.testing.assert_allclose(scaled.numpy(), xs[0] * norm + 1, 1e-5)
    assert (applied - before)["fusion"] >= 2
