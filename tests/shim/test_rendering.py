"""What the renderer writes, and how the shim fits into tinygrad. No daemon is needed."""

import pickle
import re
import subprocess
import sys

import pytest
from kernels import CPU, GFX942, HOPPER, custom, last_kernel, lines_of, renderer, text_of
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.helpers import Context
from tinygrad.uop.ops import Ops

from uopd import UopdError


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_slices_of_one_buffer_differ_only_in_their_offsets():
    first, second = (text_of(Tensor.empty(64, 256)[row] * 2) for row in (3, 9))
    assert first != second
    assert re.sub(r"(?m)^(.*load.*) 768$", r"\1 2304", first) == second


@pytest.mark.parametrize("arch", [CPU, HOPPER])
def test_a_product_is_fused_only_as_the_term_of_a_sum(arch):
    a, b, c = (Tensor.empty(4096) for _ in range(3))
    assert lines_of(text_of((a * b).sum(), arch), "fma")
    assert not lines_of(text_of(a * b + c, arch), "fma")
    assert not lines_of(text_of((a * b + c).max(), arch), "fma")


def test_every_value_that_is_written_is_used():
    text = text_of(Tensor.empty(64, 300).pad((3, 5)).softmax(-1))
    for label in re.findall(r"(%\d+) =", text):
        assert len(re.findall(rf"{label}\b", text)) > 1, f"{label} is dead in\n{text}"


@pytest.mark.parametrize(
    ("dtype", "vector"),
    [("half", "f16x8"), ("bfloat16", "bf16x8"), ("int8", "i8x16"), ("double", "f64x2")],
)
def test_loads_and_stores_are_16_bytes_wide(dtype, vector):
    def copy(out, x):
        row = UOp.range(4, 0)
        return UOp.group(*(out[row, n].store(x[row, n]) for n in range(16))).end(row)

    text = text_of(custom(copy, *(Tensor.empty(4, 16, dtype=dtype) for _ in range(2))))
    assert {line.split()[0] for line in lines_of(text, "load")} == {vector}
    assert len(lines_of(text, "store")) == len(lines_of(text, "load"))


@pytest.mark.parametrize("op", ["exp2", "log2"])
def test_a_cpu_gets_blocks_and_polynomials(op):
    text = text_of(getattr(Tensor.empty(1 << 20), op)(), CPU)
    assert lines_of(text, "block") and not lines_of(text, "scalar")
    assert not lines_of(text, op)
    assert lines_of(text_of(getattr(Tensor.empty(1 << 20), op)(), HOPPER), op)


def test_float32_is_cut_to_tf32_only_when_allowed():
    def layouts():
        text = text_of(Tensor.empty(512, 512) @ Tensor.empty(512, 512))
        return {line.split()[-1] for line in lines_of(text, "wmma")}

    assert "nv_tf32" not in layouts()
    with Context(ALLOW_TF32=1):
        assert layouts() == {"nv_tf32"}


def test_source_text_is_refused_by_name():
    def with_source(out):
        return out[0].store(UOp(Ops.CUSTOM, dtypes.int, (UOp.const(1, dtypes.int),), "clock({0})"))

    with pytest.raises(UopdError, match=r"kernel with_source: Ops.CUSTOM is source text"):
        text_of(custom(with_source, Tensor.empty(1, dtype="int")))


def test_a_renderer_survives_pickling():
    copy = pickle.loads(pickle.dumps(renderer(GFX942)))
    assert (copy.chip.wave_size, copy.chip.workgroups, copy.suffix) == (64, 304, GFX942)
    assert {core.threads for core in copy.tensor_cores} == {64}


def test_a_malformed_arch_is_explained():
    with pytest.raises(UopdError, match="ARCHITECTURE,WAVE_SIZE,WORKGROUPS"):
        renderer("sm_90")


def row_products_on_tinygrads_cpu():
    product = Tensor.empty(64, 512, dtype="half") @ Tensor.empty(512, dtype="half")
    return to_program(last_kernel(product).src[0], Device["CPU"].renderer).src[2].arg


@pytest.mark.clang
def test_patches_leave_other_devices_alone():
    unpatched = python(
        "import sys; from tinygrad import *; from tinygrad.codegen import to_program\n"
        "product = Tensor.empty(64, 512, dtype='half') @ Tensor.empty(512, dtype='half')\n"
        "ast = product.schedule_linear().src[-1].src[0]\n"
        "print(to_program(ast, Device['CPU'].renderer).src[2].arg)\n"
        "assert 'uopd' not in sys.modules"
    )
    assert unpatched.returncode == 0, unpatched.stderr
    assert unpatched.stdout == row_products_on_tinygrads_cpu() + "\n"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("del c.memory_coalescing", "no attribute"),
        ("c.memory_coalescing = lambda x: x", "takes (x)"),
    ],
)
def test_a_patch_that_does_not_fit_fails_by_name(change, problem):
    error = python(f"import tinygrad.codegen as c; {change}; import uopd.backend").stderr
    assert "patch widen_accesses does not fit tinygrad.codegen.memory_coalescing" in error
    assert problem in error


def test_a_patch_that_only_saves_time_is_left_out_if_it_does_not_fit(daemon):
    script = """
        import tinygrad.schedule as s
        s.get_kernel_graph = lambda other_name, cut=s.get_kernel_graph: cut(other_name)
        from tinygrad import Tensor
        print((Tensor([1], device="UOPD") + 1).item())
    """
    done = daemon.run(script, env={"DEV": "PYTHON"})
    assert done.stdout == "2\n"
    assert "patch kernels_from_disk does not fit" in done.stderr
