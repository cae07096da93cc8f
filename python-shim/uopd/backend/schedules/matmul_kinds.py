"""Says which matmuls are worth tiling, and what a device's matrix units can take."""

from __future__ import annotations

from tinygrad.dtype import DType, dtypes

from uopd.backend.analysis.axes import is_window, points
from uopd.backend.analysis.chip import Chip
from uopd.backend.analysis.kernel import Kernel, UnsupportedError
from uopd.backend.analysis.matmul import Contraction, separable_contraction
from uopd.backend.analysis.matrices import Matrix, matrix_of
from uopd.backend.ir.layout import UNITS, Unit
from uopd.backend.ir.values import DTYPES

# Below these, a matmul is bound by memory or by its own start, and no tiling is worth costing.
LEAST_SIDE = 16  # unless an operand is a window, which reads each element many times
LEAST_DEPTH = 8


def large_contraction(kernel: Kernel, chip: Chip) -> Contraction | None:
    if len(kernel.axes) < 2 or not kernel.reductions:
        return None
    contraction = separable_contraction(kernel)
    reads = (each.main for matmul in contraction.matmuls for each in matmul.operands)
    side = min(points(contraction.m), points(contraction.n))
    depth = min(points(matmul.k) for matmul in contraction.matmuls)
    wide = chip.pays(side, LEAST_SIDE) or any(map(is_window, reads))
    if not (wide and chip.pays(depth, LEAST_DEPTH)):
        raise UnsupportedError("a side of its matmul is too short")
    return contraction


def matrix_unit(dtype: DType, chip: Chip) -> Unit | None:
    """Gives the first of the device's matrix instructions that sums `dtype` in float32."""
    if not chip.uses_matrix_units or (dtype is dtypes.float32 and not chip.allows_tf32):
        return None
    return next(
        (unit for unit in UNITS.values() if chip.multiplies(unit.name, DTYPES[dtype])), None
    )


def plain_matrices(contraction: Contraction, chip: Chip) -> list[tuple[Matrix, Matrix]]:
    """Gives A and B of each matmul, if the device can copy them to its matrix units as they are."""
    dtype, found = contraction.dtype, []
    if dtype is dtypes.float32 or matrix_unit(dtype, chip) is None:
        raise UnsupportedError("its operands are not both half or both bfloat16")
    for matmul in contraction.matmuls:
        sides = zip(matmul.operands, (contraction.m, contraction.n), strict=True)
        a, b = (matrix_of(operand, side, matmul.k, dtype, chip) for operand, side in sides)
        found.append((a, b))
    return found
