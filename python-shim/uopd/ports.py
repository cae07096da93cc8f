"""A model's named arrays, and how Python's values become their bytes."""

from __future__ import annotations

import operator
from ctypes import addressof, c_char, c_int64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uopd.library import RawPort, UopdError

_first_byte = c_char.from_buffer


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy has no bfloat16 or 8-bit floats, so those are their bits, in unsigned integers."""
    if dtype == "bool":
        return np.dtype(np.bool_)
    if dtype == "bf16":
        return np.dtype(np.uint16)
    return np.dtype("u1" if dtype.startswith("e") else f"{dtype[0]}{int(dtype[1:]) // 8}")


class Port:
    """An input or output: an array of `dtype` and `shape`, or an integer in `range`."""

    def __init__(self, raw: RawPort, role: str = "input") -> None:
        self._role = role
        self.name: str = raw.name.decode()
        self.dtype = numpy_dtype(raw.dtype.decode())
        self.shape: tuple[int, ...] = tuple(raw.shape[: raw.rank])
        self.range = range(raw.least, raw.most + 1) if raw.is_integer else None
        element: str = raw.dtype.decode()
        self._bits_of = element if element == "bf16" or element.startswith("e") else None

    def __repr__(self) -> str:
        if self.range is not None:
            return f"integer from {self.range.start} to {self.range.stop - 1}"
        note = f" (bits of {self._bits_of})" if self._bits_of else ""
        return f"{self.dtype} {list(self.shape)}{note}"

    def convert(self, value: Any) -> Any:
        """What holds `value` as the library takes it. Only Python's own numbers change dtype."""
        if self.range is not None:
            if not hasattr(value, "__index__") or np.ndim(value):
                raise self._refusal(type(value).__name__)
            if (number := operator.index(value)) not in self.range:
                raise self._refusal(str(number))
            return c_int64(number)
        given = value.numpy() if hasattr(value, "numpy") else value
        if not isinstance(given, np.ndarray | np.generic):
            given = self._from_numbers(given)
        if given.shape != self.shape or given.dtype.newbyteorder("=") != self.dtype:
            raise self._refusal(f"{given.dtype} {list(given.shape)}")
        return np.asarray(given, self.dtype, order="C")

    def _from_numbers(self, value: Any) -> NDArray[Any]:
        try:
            given = np.asarray(value)
        except ValueError:
            raise self._refusal("rows of different lengths") from None
        if given.dtype.kind not in "biuf" or self._bits_of:
            raise self._refusal(type(value).__name__)
        with np.errstate(invalid="ignore"):
            converted = given.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(converted, given):
            raise self._refusal("numbers that it cannot hold")
        return converted

    def _refusal(self, found: str) -> UopdError:
        return UopdError(f'{self._role} "{self.name}": expected {self}, found {found}')


def address_of(memory: Any) -> int:
    try:
        return addressof(_first_byte(memory))  # several times as fast as the other way
    except (TypeError, ValueError):  # it is read-only, or empty
        return int(memory.ctypes.data)


def shape_of(value: Any) -> tuple[int, ...]:
    """Ragged lists have none, and are left for `convert` to refuse."""
    try:
        return tuple(value.shape if hasattr(value, "shape") else np.shape(value))
    except ValueError:
        return ()
