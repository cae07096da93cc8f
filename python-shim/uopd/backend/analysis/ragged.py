"""Finds reductions that end at a length which is read from memory, as those of a batch of callers
with histories of different lengths do:

    sum over key of where(key < length[row], term, 0)
"""

from __future__ import annotations

from tinygrad.uop.ops import Ops, UOp, identity_element

from uopd.backend.analysis.axes import linear_form, reads_of
from uopd.backend.analysis.kernel import UnsupportedError
from uopd.backend.analysis.matmul import outer_reductions


def length_of(reduction: UOp) -> UOp | None:
    """Returns the length at which a reduction's mask ends it, if that is at least 1."""
    choice, key, *others = reduction.src
    if others or choice.op is not Ops.WHERE or choice.src[0].op is not Ops.CMPLT:
        return None
    condition, _, nothing = choice.src
    if nothing.op is not Ops.CONST or nothing.arg != identity_element(
        reduction.arg[0], reduction.dtype
    ):
        return None
    form = linear_form(condition.src[1])
    form.subtract(linear_form(condition.src[0]))
    if form.pop(key, 0) != -1 or any(key in part.ranges for part in form):
        return None
    parts = sorted((part for part in form if form[part]), key=lambda part: part.key)
    length = UOp.const(0).usum(*(part * form[part] for part in parts))
    return length if reads_of(length) and length.vmin >= 1 else None


def without_masks(length: UOp, store: UOp) -> UOp:
    """Returns a store whose one reduction has only its terms. It must end at `length`."""
    reductions = outer_reductions(store)
    if len(reductions) != 1 or length_of(reductions[0]) is not length:
        raise UnsupportedError("its reductions do not end at one length")
    (masked,) = reductions
    bare = masked.replace(src=(masked.src[0].src[1], *masked.src[1:]))
    result: UOp = store.substitute({masked: bare}, walk=True)
    return result
