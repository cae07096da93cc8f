"""Kernels written in UOps, and the matrix layouts of other GPUs."""

import numpy as np
import pytest
from kernels import custom, last_kernel, lines_of, renderer
from tinygrad import Tensor, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import run_linear
from tinygrad.helpers import Context
from tinygrad.uop.ops import KernelInfo, Ops

from uopd import Status, UopdError
from uopd.backend.ir.values import DTYPES


def test_a_loop_runs_for_as_long_as_its_data_says(device):
    def halvings(out, x):
        loop = UOp.loop(0)
        count = UOp.placeholder((1,), dtypes.int, 0, AddrSpace.REG)
        count = count.after(count[0].store(0))
        more = count.after(loop)[0].load() + 1
        done = count[0].store(more).end(loop, (x[0].load() >> more) > 0)
        return out[0].store(count.after(done)[0].load())

    for value in (1, 1000, 2**30):
        assert custom(halvings, Tensor([0]), Tensor([value])).item() == value.bit_length()


def test_shuffles_sum_a_wave(device):
    def wave_sum(out, x):
        thread = UOp.special(64, "lidx0")
        value = x[thread].load()
        for mask in (16, 8, 4, 2, 1):
            value = value + UOp(Ops.CUSTOM, value.dtype, (value,), ("shuffle", mask))
        return out[thread].store(value)

    values = np.arange(64, dtype=np.int32) ** 2
    sums = custom(wave_sum, Tensor.empty(64, dtype="int"), Tensor(values)).numpy()
    np.testing.assert_array_equal(sums, values.reshape(2, 32).sum(1).repeat(32))


@pytest.mark.harmful
def test_an_index_out_of_bounds_is_an_error_and_the_session_goes_on(device):
    def look_up(out, table, key):
        return out[0].store(table[key[0].load().cast(dtypes.weakint)])

    table = Tensor([10, 20, 30])
    with pytest.raises(UopdError, match=r"look_up.*out of bounds") as raised:
        custom(look_up, Tensor([0]), table, Tensor([3])).item()
    assert raised.value.status == Status.FAULT
    assert custom(look_up, Tensor([0]), table, Tensor([2])).item() == 30


def test_a_gate_keeps_some_threads_from_storing(device):
    def odd_threads(out):
        thread = UOp.special(4, "lidx0") + 4 * UOp.special(2, "lidx1")
        return out[thread.valid((thread % 2).ne(0))].store(thread.cast(dtypes.int))

    assert custom(odd_threads, Tensor([-1] * 8)).tolist() == [-1, 1, -1, 3, -1, 5, -1, 7]


def test_a_bitcast_pointer_reads_wider_values_where_they_are_aligned(device):
    def word_at(start):
        def second_word(out, data, key):
            first = key[0].load().cast(dtypes.weakint) if start is None else UOp.const(start)
            window = UOp(Ops.SHRINK, src=(data, first, UOp.const(8)))
            return out[0].store(window.bitcast(dtypes.uint32).index(1))

        return second_word

    def read(start, key=0):
        data = Tensor(np.arange(16, dtype=np.uint8))
        return custom(word_at(start), Tensor([0], dtype="uint32"), data, Tensor([key])).item()

    assert read(4) == read(None, 4) == 0x0B0A0908
    with pytest.raises(UopdError, match="at byte 5 is not aligned"):
        read(1)
    with pytest.raises(UopdError, match="out of bounds"):
        read(None, 1)


def test_too_many_threads_are_refused(device):
    def wide(out):
        thread = UOp.special(1024, "lidx0")
        return out[thread].store(thread.cast(dtypes.int))

    with pytest.raises(UopdError, match="512"):
        custom(wide, Tensor.empty(1024, dtype="int")).realize()


def test_nolocals_changes_no_result(device):
    values = np.arange(3000, dtype=np.int32).reshape(50, 60)
    with Context(NOLOCALS=1):
        np.testing.assert_array_equal((Tensor(values).T + 1).numpy(), values.T + 1)


@pytest.mark.parametrize(
    ("arch", "dtype", "depth", "layout"),
    [
        ("sm_80,32,4", "half", 32, "nv_k16"),
        ("sm_80,32,4", "bfloat16", 32, "nv_k16"),
        ("sm_80,32,4", "half", 24, "nv_k8"),
        ("sm_80,32,4", "float", 32, "nv_tf32"),
        ("sm_90,32,4", "fp8e4m3", 64, "nv_k32"),
        ("gfx1100,32,4", "half", 32, "rdna3"),
        ("gfx1201,32,4", "half", 32, "rdna4"),
        ("gfx942,64,4", "bfloat16", 32, "cdna_k16"),
    ],
)
def test_a_product_made_for_any_gpu_runs_here(device, arch, dtype, depth, layout):
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (32, depth)), random.integers(-3, 4, (depth, 16))
    ours = [Tensor(matrix.astype(np.float32)).cast(dtype).realize() for matrix in (a, b)]
    product = ours[0].matmul(ours[1], dtype="float")
    call = last_kernel(product)
    # Left to itself, the schedule finds a product this small not worth the matrix units.
    kernel = call.src[0].replace(arg=KernelInfo(opts_to_apply=(Opt(OptOps.TC, 0, (-1, 0, 1)),)))
    with Context(ALLOW_TF32=1):
        form = f"{layout}.{DTYPES[ours[0].dtype]}.f32"
        program = to_program(kernel, renderer(f"{arch},matrix_forms={form}"))
    assert {line.split()[-1] for line in lines_of(program.src[2].arg, "wmma")} == {layout}
    run_linear(UOp(Ops.LINEAR, src=(call.replace(src=(program, *call.src[1:])),)))
    np.testing.assert_array_equal(product.numpy(), a @ b)
