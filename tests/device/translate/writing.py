"""Writes programs by hand, a uop to a call, and runs them on arrays."""

from contextlib import contextmanager

import numpy as np

from uopd.library import Batch, Call, Scalar, View

WARPGROUP, WARPGROUPS = 128, 4


def operator(op, swapped=False):
    def apply(self, other):
        return self.program.apply(op, *((other, self) if swapped else (self, other)))

    return apply


class Value:
    def __init__(self, program, label, dtype):
        self.program, self.label, self.dtype = program, label, dtype

    def __str__(self):
        return f"%{self.label}"

    __add__ = __radd__ = operator("add")
    __mul__ = __rmul__ = operator("mul")
    __sub__, __rsub__ = operator("sub"), operator("sub", swapped=True)
    __truediv__ = __floordiv__ = operator("div")
    __mod__, __and__, __or__ = operator("mod"), operator("and"), operator("or")
    __lshift__, __rshift__ = operator("shl"), operator("shr")
    __lt__, __gt__ = operator("lt"), operator("lt", swapped=True)
    max = operator("max")

    def then(self, op, *operands, dtype=None):
        return self.program.add(op, dtype or self.dtype, self, *operands)

    def cast(self, dtype):
        return self.then("cast", dtype=dtype)

    def bitcast(self, dtype):
        return self.then("bitcast", dtype=dtype)

    def lanes(self):
        dtype, count = self.dtype.split("x")
        return [self.then("lane", lane, dtype=dtype) for lane in range(int(count))]

    def load(self, index, dtype=None, *gated):
        return self.then("load", self.program.value(index), *gated, dtype=dtype)

    def store(self, index, value, *gate):
        self.program.add("store", "", self, self.program.value(index), value, *gate)

    __getitem__ = load

    def __setitem__(self, index, value):
        self.store(index, self.program.value(value, self.dtype))


class Program:
    def __init__(self, name):
        self.lines = [f"program {name}"]

    def __str__(self):
        return "\n".join(self.lines)

    def add(self, op, dtype, *operands):
        value = Value(self, len(self.lines), dtype)
        self.lines.append(" ".join(map(str, (value, "=", op, dtype, *operands))))
        return value

    def value(self, number, dtype="i32"):
        return number if isinstance(number, Value) else self.add("const", dtype, number)

    def apply(self, op, *sources):
        """Numbers take the dtype of the last value among the sources."""
        dtype = [each.dtype for each in sources if isinstance(each, Value)][-1]
        sources = [self.value(each, dtype) for each in sources]
        return self.add(op, "bool" if op in ("lt", "eq", "ne") else dtype, *sources)

    def stack(self, lanes):
        return self.add("stack", f"{lanes[0].dtype}x{len(lanes)}", *lanes)

    def block(self, axis, extent):
        return self.add("block", "i32", self.value(extent), axis)

    @contextmanager
    def range(self, count):
        counter = self.add("range", "i32", self.value(count))
        yield counter
        self.add("end", "", counter)

    def warpgroups(self):
        """The thread's warpgroup, and the row and column of its first sum of a wgmma."""
        thread = self.add("thread", "i32", 0, WARPGROUP)
        warpgroup = self.add("thread", "i32", 1, WARPGROUPS)
        return warpgroup, thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2

    def stage(self, buffer, length, depth, slots, rows, columns, stride=None):
        sizes = map(self.value, (0, length, depth))
        matrix = self.add("matrix", "", buffer, *sizes, stride or depth, 1)
        return self.add("stage", "", matrix, self.value(slots), rows, columns)

    def copy(self, stage, slot, shift, row, column, *gate):
        self.add("copy", "", stage, *map(self.value, (slot, shift, row, column)), *gate)

    def tile(self, stage, slot, row=0, column=0, transposed=False):
        return self.add("tile", "", stage, *map(self.value, (slot, row, column)), int(transposed))

    def wgmma(self, sums, a, b, depth, adds):
        self.add("wgmma", "", sums, a, b, depth, int(adds))


def row_of(element):
    """How far a thread's element of a wgmma's sums, or of its A, is below the first."""
    return element // 2 % 2 * 8


def column_of(element):
    return element // 4 * 8 + element % 2


def bits_of(values, dtype):
    """As f16, bf16 or f32, in which they must be exact."""
    if dtype != "bf16":
        return np.asarray(values, np.float16 if dtype == "f16" else np.float32)
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def batch_of(session, program, arrays, scalars=(), misaligned=False):
    """Returns a batch of one call, and its first view."""
    views = []
    for array in arrays:
        offset = array.itemsize * misaligned
        views.append(View(session.buffer_create(offset + array.nbytes), 0, offset, array.nbytes))
        session.write(views[-1], array.tobytes())
    call = Call(session.program_create(str(program)), len(views), len(scalars))
    return Batch([call], views, [Scalar(value=each) for each in scalars]), views[0]


def run(daemon, program, out, *inputs, scalars=(), misaligned=False):
    """Returns what the first buffer holds, having started as `out`."""
    found = np.empty_like(out)
    with daemon.session() as session:
        batch, view = batch_of(session, program, (out, *inputs), scalars, misaligned)
        session.run(batch)
        session.read(view, memoryview(found).cast("B"))
    return found
