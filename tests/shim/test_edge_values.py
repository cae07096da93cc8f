"""Values that other back ends got wrong. tinygrad folds constants, so all come from buffers."""

import math

import numpy as np
import pytest
from tinygrad import Tensor, dtypes


def stored(values, dtype):
    return Tensor(np.array(values, dtype)).realize()


def test_division_rounds_down_as_in_python(device):
    a, b = stored([110, -21, 21, -21], "int32"), stored([55, 5, -5, -5], "int32")
    assert (a // b).tolist() == [2, -5, -5, 4]
    assert (a % b).tolist() == [0, 4, -4, -1]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_the_smallest_integer_over_minus_one_wraps(device, dtype):
    least = np.iinfo(dtype).min
    a, b = stored([least], dtype), stored([-1], dtype)
    assert ((a // b).item(), (a % b).item()) == (least, 0)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64"])
def test_division_by_zero_gives_zero_and_leaves_the_dividend(device, dtype):
    a, zero = stored([7, 0], dtype), stored([0, 0], dtype)
    assert ((a // zero).tolist(), (a % zero).tolist()) == ([0, 0], [7, 0])


def test_flooring_takes_a_negative_number_over_zero_to_minus_one(device):
    a, zero = stored([-7], "int32"), stored([0], "int32")
    assert (a.div(zero, rounding_mode="trunc").item(), (a // zero).item()) == (0, -1)


def test_a_cast_to_half_overflows_to_infinity(device):
    values = stored([65536, -65536, 65519, 65520, 1e-8, 6e-8], "float32")
    assert values.half().numpy().tolist() == [math.inf, -math.inf, 65504, math.inf, 0, 2**-24]


def test_a_cast_to_half_rounds_even_if_it_is_undone_at_once(device):
    assert stored([2049, 65536], "float32").half().float().tolist() == [2048, math.inf]


def test_the_factors_of_a_product_keep_their_rounding(device):
    a, b = stored(np.full((32, 32), 2049), "float32"), stored(np.full((32, 32), 1), "float32")
    assert (a.half().matmul(b.half(), dtype=dtypes.float32).numpy() == 32 * 2048).all()


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_cast_to_an_integer_saturates(device, source):
    values = stored([math.nan, math.inf, -math.inf, 3e9, -3e9, -1.9], source)
    most, least = 2**31 - 1, -(2**31)
    assert values.cast(dtypes.int32).tolist() == [0, most, least, most, least, -1]
    assert values.cast(dtypes.uint32).tolist() == [0, 2**32 - 1, 0, 3 * 10**9, 0, 0]


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_a_shift_by_the_width_or_more_shifts_everything_out(device, bits):
    values, counts = stored([5, -5, -5], f"int{bits}"), stored([bits, bits, 100], f"int{bits}")
    assert (values << counts).tolist() == [0, 0, 0]
    assert (values >> counts).tolist() == [0, -1, -1]


def test_special_floats_follow_ieee_754(device):
    a = np.array([0.0, -0.0, math.inf, math.nan, 1e-45, -1.0], np.float32)
    x = stored(a, "float32")
    with np.errstate(all="ignore"):
        for ours, expected in [
            (1 / x, 1 / a),
            (x.sqrt(), np.sqrt(a)),
            (x * x, a * a),
            (x != x, a != a),
        ]:
            np.testing.assert_array_equal(ours.numpy(), expected)
    assert np.signbit((-x).numpy()[:2]).tolist() == [True, False]


def test_reciprocals_and_roots_round_as_in_ieee_754(device):
    """At every exponent, with the fractions whose reciprocals lie nearest to halfway."""
    hard = [0, 1, 0x3FFFFF, 0x4100C1, 0x4A6691, 0x5443F2, 0x756DA7, 0x7FFFFC, 0x7FFFFE, 0x7FFFFF]
    fractions = np.r_[hard, np.random.default_rng(0).integers(1 << 23, size=54)]
    a = (np.arange(512)[:, None] << 23 | fractions).astype(np.uint32).view(np.float32)
    x = stored(a, "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(x.reciprocal().numpy(), 1 / a)
        np.testing.assert_array_equal(x.sqrt().numpy(), np.sqrt(a))


def test_the_random_counter_carries_in_place(device):
    counter = stored([2**32 - 6, 0], np.uint32)
    low = counter[:1] + 10
    counter.assign(low.cat(counter[1:] + (low < counter[0])))
    assert counter.tolist() == [4, 1]
