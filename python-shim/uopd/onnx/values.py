"""What flows along a graph's edges: Tensors, and arrays that are known at conversion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper
from tinygrad.dtype import DType, dtypes
from tinygrad.tensor import Tensor

from uopd.onnx.graph import Array

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: dtypes.bool,
    TensorProto.INT8: dtypes.int8,
    TensorProto.UINT8: dtypes.uint8,
    TensorProto.INT16: dtypes.int16,
    TensorProto.UINT16: dtypes.uint16,
    TensorProto.INT32: dtypes.int32,
    TensorProto.UINT32: dtypes.uint32,
    TensorProto.INT64: dtypes.int64,
    TensorProto.UINT64: dtypes.uint64,
    TensorProto.FLOAT16: dtypes.float16,
    TensorProto.BFLOAT16: dtypes.bfloat16,
    TensorProto.FLOAT: dtypes.float32,
    TensorProto.DOUBLE: dtypes.float64,
}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def tinygrad_dtype(dtype: np.dtype[Any]) -> DType:
    if (found := DTYPES.get(helper.np_dtype_to_tensor_dtype(dtype))) is None:
        raise NotImplementedError(f"the type {dtype} is not supported")
    return found


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(TYPE_CODES[dtype])


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype == BFLOAT16 or np.issubdtype(dtype, np.floating)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape))


class Known:
    """A value that follows from weights and sizes alone.

    It has two forms, and each is made only if it is asked for: an array, for an operator that
    takes it as a shape, and a Tensor. A large value stays an expression in that form, so quantised
    weights stay quantised, and the compiler can see that a mask is causal.
    """

    def __init__(
        self, shape: tuple[int, ...], array: Callable[[], Array], tensor: Callable[[], Tensor]
    ) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.array, self.tensor = functools.cache(array), functools.cache(tensor)


Value: TypeAlias = Known | Tensor | list[Tensor] | None


def tensor_of(value: Value) -> Any:
    """Returns the Tensor for an array, and a sequence or an absent input as it is."""
    return value.tensor() if isinstance(value, Known) else value


class Constants:
    """Puts arrays on the device, once each, for all of a model's entries."""

    def __init__(self) -> None:
        self._tensors: dict[object, Tensor] = {}

    def known(self, array: Array) -> Known:
        return Known(array.shape, lambda: array, lambda: self.tensor(array))

    def weight(self, array: Array) -> Known:
        """Does as `known`, for an array whose one Known is kept, without comparing its bytes."""
        return Known(array.shape, lambda: array, lambda: _upload(array))

    def tensor(self, array: Array) -> Tensor:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._tensors:
            self._tensors[key] = _upload(array)
        return self._tensors[key]


def _upload(array: Array) -> Tensor:
    dtype = tinygrad_dtype(array.dtype)
    if array.size <= 1:
        number = array.item() if array.size else 0
        return Tensor.full(array.shape, number, dtype=dtype, buffer=False)
    return Tensor(array.tobytes(), dtype=dtype).realize().reshape(array.shape)
