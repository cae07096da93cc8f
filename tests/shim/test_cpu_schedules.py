"""The CPU's schedules agree with NumPy, and SIMD code agrees bit for bit with the interpreter."""

import shutil

import numpy as np
import pytest
from harness import Daemon
from kernels import CPU, lines_of, text_of
from tinygrad import Tensor, UOp, dtypes

from uopd.library import Batch, Call, UopdError, View

# ---- Schedules ----


def convolve(x, w):
    if isinstance(x, Tensor):
        return x.conv2d(w, padding=1)
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


def join(a, b, axis):
    return a.cat(b, dim=axis) if isinstance(a, Tensor) else np.concatenate((a, b), axis)


def widened(x):
    return x.float() if isinstance(x, Tensor) else x


def dequantise(codes, scales, x):
    weights = (widened(join(codes & 15, codes >> 4, -1)) - 7.5) * widened(scales)
    return weights.reshape(codes.shape[0], -1) @ x


def product(a, b):
    return widened(a) @ widened(b)


def linear(x, w):
    return product(x, w.T)


def way_of(text):
    if not lines_of(text, "thread"):
        return "plain"
    return text.partition("\n")[0].rpartition("__")[2].partition("_")[0]


F32, F16, U8, I32 = np.float32, np.float16, np.uint8, np.int32

# The way that its last kernel takes, a function of Tensors or arrays, and its inputs' shapes.
CASES = {
    "elementwise": ("columns", lambda a, b: a * b + 1, (F32, 7, 48), (F32, 48)),
    "elementwise ragged": ("columns", lambda a, b: a * b + 1, (F32, 5, 21), (F32, 5, 1)),
    "joined": ("columns", lambda a, b: join(a, b, 0), (F32, 67), (F32, 61)),
    "stacked": ("columns", lambda a, b: join(a, -b, 0), (F32, 1, 64), (F32, 1, 64)),
    "column sums": ("columns", lambda a: a.sum(0), (I32, 300, 64)),
    "vector by matrix": ("columns", product, (F32, 300), (F16, 300, 43)),
    "row maxima": ("rows", lambda a: (a - 9).max(1), (F32, 12, 259)),
    "any in a row": ("rows", lambda a: (a > 2).any(1), (F32, 7, 64)),
    "sums over two axes": ("rows", lambda a: a.sum((0, 2)), (F32, 3, 6, 100)),
    "matrix by vector": ("rows", product, (F16, 24, 264), (F32, 264)),
    "two products": ("rows", lambda a, b, x: (a @ x) * (b @ x), *[(F32, 6, 99)] * 2, (F32, 99)),
    "two lengths": ("rows", lambda a, b: a.sum(1) * b.max(1), (F32, 8, 259), (F32, 8, 99)),
    "small batch": ("rows", linear, (F32, 4, 256), (F16, 12, 256)),
    "quantised": ("rows", dequantise, (U8, 12, 8, 16), (F16, 12, 8, 1), (F32, 256)),
    "product of two panels": ("simd", product, (F32, 32, 288), (F32, 288, 32)),
    "product with leftover terms": ("simd", product, (F32, 16, 263), (F32, 263, 16)),
    "product ragged": ("simd", product, (F32, 19, 23), (F16, 23, 37)),
    "product transposed": ("simd", linear, (F16, 2, 16, 32), (F32, 48, 32)),
    "convolution": ("simd", convolve, (F32, 2, 8, 6, 6), (F32, 32, 8, 3, 3)),
    "few elements": ("plain", lambda a: a + 1, (F32, 24)),
    "strided": ("plain", lambda a: a[:, ::2].max(1), (F32, 64, 6)),
}


def sample(random, dtype, *shape):
    values = (
        random.standard_normal(shape) if dtype in (F32, F16) else random.integers(0, 256, shape)
    )
    return values.astype(dtype)


@pytest.fixture
def tiers(devices):
    return devices["cpu", "interpret"], devices["cpu", "compile"]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_takes_the_way_that_suits_it_and_agrees_with_numpy(name, tiers):
    way, function, *inputs = CASES[name]
    random = np.random.default_rng(0)
    arrays = [sample(random, *each) for each in inputs]
    interpreted, compiled = (
        function(*(Tensor(array, device=device).realize() for array in arrays)) for device in tiers
    )
    empty = (Tensor.empty(*array.shape, dtype=array.dtype.name) for array in arrays)
    assert way_of(text_of(function(*empty), CPU)) == way
    expected = function(*(a.astype(float) if a.dtype.kind == "f" else a for a in arrays))
    np.testing.assert_array_equal(compiled.numpy(), interpreted.numpy())
    np.testing.assert_allclose(compiled.numpy(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 101), (19, 16, 37), (67, 16, 16)])
def test_overlapping_pieces_update_a_result_once(shape, tiers):
    rows, terms, columns = shape
    for device in tiers:
        a, b, total = (
            Tensor(np.ones(each, F32), device=device).realize()
            for each in ((rows, terms), (terms, columns), (rows, columns))
        )
        assert (total.assign(total + a @ b).numpy() == 1 + terms).all()


def test_sums_in_one_tile_may_need_different_loops(tiers):
    terms, limits = np.array([1, 10, 100], F32), np.arange(256)
    wanted = np.arange(33).reshape(11, 3, 1) < limits
    for device in tiers:
        mask = Tensor.arange(33).reshape(11, 3, 1) < Tensor.arange(256)
        sums = mask.where(Tensor(terms, device=device).reshape(3, 1), 0).sum((0, 1))
        np.testing.assert_equal(sums.numpy(), (wanted * terms[:, None]).sum((0, 1)))


def test_a_symbolic_count_of_rows_leaves_the_rest_out(tiers):
    keys = np.random.default_rng(0).standard_normal((20, 32)).astype(F32)
    for device in tiers:
        held = Tensor(keys, device=device).realize()
        for count in (1, 9, 20):
            scores = held[: UOp.variable("count", 1, 20).bind(count)] @ held[0]
            expected = (keys[:count] @ keys[0]).sum()
            np.testing.assert_allclose(scores.contiguous().sum().item(), expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.half, dtypes.bfloat16])
def test_a_matrix_vector_product_has_several_rows_in_flight_and_blocks_for_every_core(dtype):
    text = text_of(Tensor.empty(512, 512, dtype=dtype).float() @ Tensor.empty(512), CPU)
    assert len(lines_of(text, "fma")) == 4
    assert len(lines_of(text, "block")) == 1 and " const i32 128\n" in text


# ---- SIMD groups ----

INTEGERS = {f"{sign}{8 * size}": size for size in (1, 2, 4, 8) for sign in "iu"}
FLOATS = {"e4m3": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}
SIZES = {"bool": 1} | INTEGERS | FLOATS
COUNT = 1024


class Text:
    """A program of 16 threads a block, with a thread for each of COUNT elements."""

    def __init__(self, inputs, outputs):
        self.lines = []
        self.source, self.target = self.add("buffer u8", inputs), self.add("buffer u8", outputs)
        self.block = self.add("block i32", self.add("const i32", COUNT // 16), 0)
        first = self.add("mul i32", self.block, self.add("const i32 16"))
        self.index = self.add("add i32", first, self.add("thread i32 0 16"))

    def add(self, *words):
        label = f"%{len(self.lines)}"
        self.lines.append(" ".join(map(str, (label, "=", *words))))
        return label

    def store(self, *words):
        self.lines.append(" ".join(map(str, ("store", self.target, *words))))

    def run(self, daemon, data, size):
        with daemon.session() as session:
            views = [View(session.buffer_create(n), 0, 0, n) for n in (data.nbytes, size)]
            session.write(views[0], data.tobytes())
            session.run(Batch([Call(session.program_create("\n".join(self.lines)), 2)], views))
            session.read(views[1], result := bytearray(size))
        return np.frombuffer(result, np.uint8)


def operations(dtype):
    """Each op on a dtype: its name, the dtype of its result, and its operands by letter."""
    kinds = [(op, "bool", "ab") for op in ("lt", "eq", "ne")]
    kinds += [(op, dtype, "ab") for op in ("add", "sub", "mul", "div")]
    kinds += [("neg", dtype, "a"), ("sub", dtype, "sa"), ("where", dtype, "gas")]
    if dtype in FLOATS:
        kinds += [(op, dtype, "a") for op in ("recip", "sqrt", "trunc")] + [("fma", dtype, "abs")]
    else:
        kinds += [(op, dtype, "ab") for op in ("and", "or", "xor", "mod")]
    if dtype in INTEGERS:
        kinds += [(op, dtype, each) for op in ("shl", "shr", "div", "mod") for each in ("ab", "a3")]
    kinds += [("bitcast", to, "a") for to in SIZES if SIZES[to] == SIZES[dtype]]
    casts = [to for to in SIZES if "e4m3" not in (to, dtype) or "f32" in (to, dtype)]
    return kinds + [("cast", to, "a") for to in casts]


def awkward_bits(dtype):
    """Pairs of edge values, and then random bits."""
    random, bits = np.random.default_rng(0), np.dtype(f"u{SIZES[dtype]}")
    values = random.integers(0, 256, (2, COUNT * bits.itemsize), np.uint8).view(bits)
    top = 1 << (8 * bits.itemsize - 1)
    edges = np.array([0, 1, 2, 7, top - 1, top, top + 1, 2 * top - 1], bits)
    if dtype in ("f16", "f32", "f64"):
        floats = [np.inf, -np.inf, 1, -1.5, 255.5, 65519, 65520, 2**31, -(2**31), 2**31 - 128, 3e9]
        with np.errstate(over="ignore"):
            edges = np.append(edges, np.array(floats).astype(f"f{bits.itemsize}").view(bits))
    values[:, : len(edges) ** 2] = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return values & 1 if dtype == "bool" else values


@pytest.fixture(scope="module", params=["clang", "gcc"])
def compiling(request):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    with Daemon("cpu", "compile", env={"UOPD_COMPILER": request.param}) as daemon:
        yield daemon
        assert daemon.status()["items"]["interpreted"] == 0, daemon.log()


@pytest.fixture
def interpreting(shared_daemons):
    return shared_daemons["cpu", "interpret"]


@pytest.mark.parametrize("dtype", SIZES)
def test_every_op_gives_a_simd_group_the_interpreters_bits(dtype, compiling, interpreting):
    kinds, data = operations(dtype), awkward_bits(dtype)
    size = len(kinds) * COUNT * 8
    text = Text(data.nbytes, size)
    places = {"a": (text.index, 0), "b": (text.index, COUNT), "s": (text.block, 0)}
    values = {name: text.add("load", dtype, text.source, *at) for name, at in places.items()}
    values["g"] = text.add("lt bool", values["a"], values["b"])
    values["3"] = text.add("const", dtype, 1 if dtype == "bool" else 3)
    for number, (op, to, operands) in enumerate(kinds):
        result = text.add(op, to, *map(values.get, operands))
        if to in FLOATS and op not in ("where", "bitcast"):  # which NaN it is, is not defined
            unordered = text.add("ne bool", result, result)
            result = text.add("where", to, unordered, text.add("const", to, "nan"), result)
        text.store(text.index, result, number * COUNT * 8 // SIZES[to])
    ours, theirs = (
        text.run(d, data, size).reshape(len(kinds), -1) for d in (compiling, interpreting)
    )
    assert [
        kind for kind, same in zip(kinds, (ours == theirs).all(1), strict=True) if not same
    ] == []


def test_a_simd_group_loads_what_its_threads_would(compiling, interpreting):
    data = np.arange(COUNT, dtype=I32)
    text = Text(data.nbytes, 5 * data.nbytes)
    last, none = text.add("const i32", COUNT - 5), text.add("const i32 -1")
    inside = text.add("lt bool", text.index, last)
    moved = text.add("add i32", text.index, text.add("const i32 5"))
    loads = [
        (moved, inside, none),
        (text.add("mod i32", moved, text.add("const i32", COUNT)),),
        (text.add("cast u8", moved),),
        (text.add("sub i32", text.add("const i32", COUNT - 1), text.index),),
        (text.index, text.add("lt bool", text.block, text.add("const i32 3")), none),
    ]
    for number, operands in enumerate(loads):
        text.store(text.index, text.add("load i32", text.source, *operands), number * COUNT)
    gated = np.where(data < COUNT - 5, data + 5, -1), np.where(data < 48, data, -1)
    expected = [gated[0], np.roll(data, -5), (data + 5) % 256, data[::-1], gated[1]]
    for daemon in (compiling, interpreting):
        found = text.run(daemon, data, 5 * data.nbytes).view(I32).reshape(5, -1)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("length", [2, 15, 16, 17])
def test_a_simd_group_looks_up_small_tables_at_the_end_of_a_buffer(length, compiling):
    data = np.random.default_rng(0).integers(0, 1 << 30, COUNT, I32)
    text = Text(data.nbytes, data.nbytes)
    code = text.add("load u16", text.source, text.index)
    code = text.add("mod i32", text.add("cast i32", code), text.add("const i32", length))
    text.store(text.index, text.add("load i32", text.source, code, COUNT - length))
    expected = data[-length:][data.view(np.uint16)[:COUNT] % length]
    np.testing.assert_array_equal(text.run(compiling, data, data.nbytes).view(I32), expected)


@pytest.mark.parametrize("offset", [-1, 1])
def test_one_thread_out_of_bounds_fails_its_gang(offset, compiling):
    data = np.arange(COUNT, dtype=I32)
    text = Text(data.nbytes, data.nbytes)
    text.store(text.index, text.add("load i32", text.source, text.index), offset)
    with pytest.raises(UopdError, match="a store to buffer 1"):
        text.run(compiling, data, data.nbytes)
