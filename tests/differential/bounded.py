"""Arrays in float64, with a bound on how far a right result may be from each element.

The bound allows for any order of a sum, and for each rounding being made or skipped. It is 0 where
every step is exact, and infinite where nothing can be said: after an overflow, or a comparison that
rounding could turn either way. Nothing here uses tinygrad.
"""

import numpy as np

UNKNOWN = np.inf
SINGLE = 2.0**-24
# The unit of rounding, the largest value, and what may be lost near zero.
FLOATS = {
    "half": (2.0**-11, 65504.0, 2.0**-24),
    "bfloat16": (2.0**-8, (2 - 2.0**-7) * 2.0**127, 2.0**-126),
    "float32": (SINGLE, float(np.finfo(np.float32).max), 2.0**-126),
}


def nearest(values, dtype):
    """Rounds to a float dtype."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype).astype(np.float64)
    bits = np.asarray(values).astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


def wider(first, second):
    return first if first == second else "float32"


def times(error, size):
    """No error stays none, even beside an infinity."""
    return np.where((error == 0) | (size == 0) & (error < UNKNOWN), 0, error * size)


class Bounded:
    def __init__(self, value, dtype, error=0.0):
        self.value, self.dtype = np.asarray(value, np.float64), dtype
        error = np.broadcast_to(error, self.value.shape)
        self.error = np.where(np.isnan(error), UNKNOWN, error)

    @property
    def shape(self):
        return self.value.shape

    def moved(self, function):
        """Applies a function that only moves elements, or pads with zeros."""
        return Bounded(function(self.value), self.dtype, function(self.error))

    def cast(self, dtype, steps=1):
        """Rounds to a float dtype, with the error of so many roundings."""
        unit, largest, least = FLOATS[dtype]
        value, size = self.value, abs(self.value)
        is_exact = (self.error == 0) & (nearest(value, dtype) == value)
        error = self.error + steps * unit * (size + self.error) + least
        error = np.where(size + error > largest / 4, UNKNOWN, error)
        special = np.where(self.error < UNKNOWN, 0, UNKNOWN)
        return Bounded(value, dtype, np.select([is_exact, np.isfinite(value)], [0, error], special))

    def without_nans(self):
        """Says nothing of the NaNs, for an op that may hide them."""
        return Bounded(self.value, self.dtype, np.where(np.isnan(self.value), UNKNOWN, self.error))

    def __neg__(self):
        return Bounded(-self.value, self.dtype, self.error)

    def __add__(self, other):
        dtype = wider(self.dtype, other.dtype)
        total, error = self.value + other.value, self.error + other.error
        is_absorbed = (total - self.value != other.value) | (total - other.value != self.value)
        error = error + np.where(is_absorbed & np.isfinite(total), SINGLE * abs(total), 0)
        return Bounded(total, dtype, error).cast(dtype)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        dtype = wider(self.dtype, other.dtype)
        error = times(self.error, abs(other.value)) + times(other.error, abs(self.value))
        error = error + times(self.error, other.error)
        return Bounded(self.value * other.value, dtype, error).cast(dtype)

    def scaled(self, constant):
        return self * Bounded(constant, self.dtype).cast(self.dtype)

    def monotonic(self, function, steps):
        value = function(self.value)
        ends = (abs(function(self.value + step) - value) for step in (-self.error, self.error))
        error = np.where(self.error == 0, 0, np.maximum(*ends))
        error = np.where(self.error < UNKNOWN, error + times(steps * SINGLE, abs(value)), UNKNOWN)
        error = np.where(np.isinf(self.value) & (self.error == 0), 0, error)
        return Bounded(value, self.dtype, error).cast(self.dtype).without_nans()

    def exp(self):
        slack = np.where(np.isfinite(self.value), 3 * SINGLE * abs(self.value), 0)
        return Bounded(self.value, self.dtype, self.error + slack).monotonic(np.exp, 8)

    def log(self):
        return self.monotonic(np.log, 8).cast(self.dtype, 2)

    def reciprocal(self):
        unsure = np.where(abs(self.value) <= self.error, UNKNOWN, self.error)
        return Bounded(self.value, self.dtype, unsure).monotonic(np.reciprocal, 1)

    def relu(self):
        error = np.where(self.value + self.error < 0, 0, self.error)
        return Bounded(np.maximum(self.value, 0), self.dtype, error).without_nans()

    def sum(self, axis, keepdims=False):
        """In float32, as tinygrad sums any float."""

        def total(values):
            return values.sum(axis, keepdims=keepdims)

        size, count = total(abs(self.value)), self.value.size // total(self.value).size
        is_whole = total(self.value != np.round(self.value)) == 0
        is_exact = (total(self.value != 0) <= 1) | is_whole & (size < 2**24)
        error = total(self.error)
        is_exact &= error == 0
        finite = total(np.where(np.isfinite(self.value), abs(self.value), 0))
        error = error + np.where(is_exact, 0, (4 + 8 * count**0.5) * SINGLE * finite)
        error = np.where(~is_exact & (finite > FLOATS["float32"][1] / 4), UNKNOWN, error)
        return Bounded(total(self.value), "float32", error).cast(self.dtype)

    def __matmul__(self, other):
        rows, columns = (
            self.moved(lambda a: a[..., None]),
            other.moved(lambda a: a[..., None, :, :]),
        )
        return (rows * columns).sum(-2)

    def ordered(self, function):
        """Applies a function that picks elements by their order, as a maximum or a sort does."""
        error = self.without_nans().error
        value, least, most = map(function, (self.value, self.value - error, self.value + error))
        spread = np.where(least == most, 0, np.maximum(most - value, value - least))
        return Bounded(value, self.dtype, spread).without_nans()

    def max(self, axis, keepdims=False):
        return self.ordered(lambda values: values.max(axis, keepdims=keepdims))

    def winners(self):
        """Gives whether each element is the largest of its row, where rounding leaves no doubt."""
        largest, error = self.max(-1, True), self.without_nans().error
        may_win = self.value + error >= largest.value - largest.error
        is_sure = (may_win.sum(-1, keepdims=True) == 1) | (largest.error == 0) & (error == 0)
        is_sure &= ~(may_win & (error > 0)).any(-1, keepdims=True) | (
            may_win.sum(-1)[..., None] == 1
        )
        is_sure = (is_sure | ~may_win) & (largest.error < UNKNOWN)
        return Bounded(self.value == largest.value, "bool", np.where(is_sure, 0, UNKNOWN))

    def less_its_maximum(self):
        """The largest of a row becomes 0, however large its own error is."""
        lowered, wins = (self - self.max(-1, True)).without_nans(), self.winners()
        is_zero = (wins.value == 1) & (wins.error == 0) & (lowered.error < UNKNOWN)
        slack = 4 * SINGLE * abs(self.value) if self.dtype == "half" else 0
        return Bounded(lowered.value, self.dtype, np.where(is_zero, slack, lowered.error))

    def __gt__(self, other):
        error = self.error + other.error
        is_sure = (error == 0) | (abs(self.value - other.value) > error)
        return Bounded(self.value > other.value, "bool", np.where(is_sure, 0, UNKNOWN))

    def where(self, yes, no):
        error = np.where(self.value, yes.error, no.error) + self.error
        return Bounded(np.where(self.value, yes.value, no.value), yes.dtype, error)

    def faults(self, found):
        """Gives where the elements that were found are too far from these."""
        found = np.asarray(found, np.float64).reshape(self.shape)
        is_same = (found == self.value) | np.isnan(found) & np.isnan(self.value)
        return ~(is_same | (abs(found - self.value) <= 2 * self.error) | (self.error == UNKNOWN))
