"""The real hiprtc compiles the worker and a sample of tinygrad's kernels for each target."""

import re
import time

import pytest
from cards import TARGETS
from disassembly import Disassembly
from shim.kernels import renderer, text_of
from tinygrad import Tensor, Variable, dtypes
from tinygrad.codegen import to_program
from tinygrad.uop.ops import Ops

from uopd.backend.renderer import arch_of
from uopd.library import Batch, Call, Scalar, View

# Every wave of a workgroup must be resident on its four SIMDs at once. For 512 threads:
#   gfx1100, gfx1201   16 waves, and 1,536 vector registers on each SIMD; but a wave has 256 at most
#   gfx942             8 waves, and 512 vector and accumulator registers on each SIMD
MOST_REGISTERS = 256
# The interpreter's registers take 2 KiB, and a call saves up to 0.6. More would be a spill.
MOST_WORKER_STACK = 2816
MOST_STATIC_LOCAL = 1 << 10  # the stand-in refuses a launch that adds more than 63 KiB

# Loads and invalidations at the scope of the card or the system, as gfx11, gfx12 and gfx942 spell
# them. A barrier's invalidation reaches only its workgroup's own cache.
WIDE_SCOPE = "( glc| scope:SCOPE_(DEV|SYS)| sc1)"
POLL, ACQUIRE = f"global_load.*{WIDE_SCOPE}", f"buffer_gl1_inv|(global|buffer)_inv.*{WIDE_SCOPE}"
WAITS = ("roll call", "host's doorbells", "board's doorbells", "places' progress", "counter")


def sample():
    def empty(*shape, dtype="float"):
        return Tensor.empty(*shape, dtype=dtype)

    x, wide = empty(64, 256), empty(4096, dtype="long")
    length = Variable("length", 1, 256).bind(100)
    every_dtype = sum(empty(256, dtype=kind).float() for kind in (*dtypes.floats, *dtypes.ints))
    yield (x.exp() + x.log() * x.sin() / x.sqrt()).trunc().half()
    yield empty(256, dtype="double").exp().sin().log().cast("int")
    yield every_dtype.cast(dtypes.fp8e4m3)
    yield (wide // empty(4096, dtype="long") % 7 << 3).bitcast("double")
    yield x.softmax(-1)
    yield x[:, :length].pad((1, 2)).sum(1)
    yield x[empty(8, dtype="int")]
    yield empty(512, 1024, dtype="half") @ empty(1024, dtype="half")
    yield empty(2, 8, 16, 16).conv2d(empty(16, 8, 3, 3), padding=1).relu()
    yield empty(128, 128) @ empty(128, 128)
    yield empty(64, 64, dtype="bfloat16") @ empty(64, 64, dtype="bfloat16")
    yield empty(1024, 4096, dtype="half") @ empty(4096, 1024, dtype="half")  # large, so native too


def programs_for(session):
    target = renderer(arch_of(session))
    for tensor in sample():
        for call in tensor.linear_with_vars()[0].src:
            if call.src[0].op is Ops.SINK:
                yield to_program(call.src[0], target).src[2].arg


def batch_of(session, texts):
    calls, views, scalars = [], [], []
    for text in texts:
        buffers = re.findall(r"= buffer (\w+) (\d+)", text)
        least_values = re.findall(r"= scalar \w+ (\d+)", text)
        for dtype, count in buffers:
            size = int(count) * int(re.fullmatch(r"(?:b?f|i|u)(\d+)|.*", dtype)[1] or 8) // 8
            views.append(View(session.buffer_create(size), 0, 0, size))
        scalars += [Scalar(int(value)) for value in least_values]
        calls.append(Call(session.program_create(text), len(buffers), len(least_values)))
    return Batch(calls, views, scalars)


@pytest.mark.parametrize(
    "target", ["gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx90a", "gfx950"]
)
def test_the_worker_compiles_and_loads_for_the_other_members_of_a_family(card, target):
    card.env["STAND_IN_TARGET"] = target
    if (
        f"is too old to compile for {target}"
        in card.uopd("doctor", "--device", "hip", "compiler")[1]
    ):
        pytest.skip(f"this ROCm does not know {target}: make test-hip CLANG=path")
    assert card.serve().status()["architecture"] == target
    (worker,) = card.code_objects("worker")
    assert worker.metadata(".vgpr_count") <= MOST_REGISTERS


@pytest.mark.parametrize(("reported", "tick_ns"), [(25000, 40), (50000, 20), (0, 40)])
def test_a_tick_of_the_counter_lasts_what_the_runtime_says(card, reported, tick_ns):
    card.env |= {"STAND_IN_TARGET": "gfx90a", "STAND_IN_COUNTER": str(reported)}
    card.serve().status()
    worker = Disassembly(*card.code_objects("worker"), "gfx90a")
    products, readings = worker.matching(r"[sv]_(mul|mad)"), worker.matching("s_memrealtime")
    scalings = set().union(*(worker.reached_from(each, products) for each in readings)) & products
    factors = {worker.text[each].split()[-1] for each in scalings}
    assert set(filter(str.isdigit, factors)) == {str(tick_ns)}


@pytest.mark.parametrize("target", TARGETS)
def test_polls_invalidate_no_cache_and_each_wait_ends_in_one_acquire(card, target):
    card.env["STAND_IN_TARGET"] = target
    card.serve().status()
    worker = Disassembly(*card.code_objects("worker"), target)
    polls, acquires = worker.matching(POLL), worker.matching(ACQUIRE)
    repeated = {poll for poll in polls if poll in worker.reached_from(poll, stops=())}
    assert len(repeated) >= len(WAITS)
    for poll in repeated:
        assert poll in worker.reached_from(poll, stops=acquires), f"the poll at {poll:#x} acquires"
    following = set().union(*(worker.reached_from(poll, stops=polls) for poll in repeated))
    assert len(acquires) == len(WAITS) and acquires <= following
    if target != "gfx1100":  # which has one invalidation for both scopes
        assert len(acquires & worker.matching(".*(SCOPE_SYS|sc0 sc1)")) == 1


@pytest.mark.timeout(300)
@pytest.mark.parametrize("target", TARGETS)
def test_real_programs_compile_to_code_that_stays_resident(card, target):
    card.env["STAND_IN_TARGET"] = target
    daemon = card.serve("compile")
    with daemon.session() as session:
        texts = list(programs_for(session))
        assert all(any(op in text for text in texts) for op in ("wmma", "scalar", "shuffle"))
        session.run(batch_of(session, texts))
        session.synchronize()
        while session.status()["compiling"]:
            time.sleep(0.05)
        items = session.status()["items"]
    assert items["interpreted"] == 0 and items["compiled"] >= len(texts), daemon.log()

    workers, natives = card.code_objects("worker"), card.code_objects("native")
    assert len(workers) > 1 and natives
    for code in workers + natives:
        assert code.metadata(".wavefront_size") == session.device.wave_size
        assert code.metadata(".vgpr_count") <= MOST_REGISTERS
        assert not code.metadata(".uses_dynamic_stack")
        assert code.local_bytes <= MOST_STATIC_LOCAL
        assert code.scratch_bytes <= (MOST_WORKER_STACK if code in workers else 0)
    for code in (workers[0], workers[-1], *natives):
        registers = code.metadata(".vgpr_count")
        print(f"{target} {code.kernel}: {registers} registers, {code.scratch_bytes} bytes of stack")


def reversal(count):
    """Each thread holds all its `count` words at once, since it reverses them in place."""
    lines = [f"program reversal\n%0 = buffer u32 {count * 64}\n%1 = thread i32 0 64"]
    for n in range(count):
        step, index, word = range(2 + 3 * n, 5 + 3 * n)
        lines.append(f"%{step} = const i32 {64 * n}\n%{index} = add i32 %1 %{step}")
        lines.append(f"%{word} = load u32 %0 %{index}")
    lines += [f"store %0 %{3 + 3 * n} %{4 + 3 * (count - 1 - n)}" for n in range(count)]
    return "\n".join(lines)


def test_one_programs_registers_leave_room_for_anothers_accumulators(card):
    card.env["STAND_IN_TARGET"] = "gfx942"
    daemon = card.serve("compile")
    with daemon.session() as session:
        left, right = (Tensor.empty(2048, 2048, dtype="half") for _ in range(2))
        texts = [reversal(240), text_of(left @ right.T, arch_of(session))]
        session.run(batch_of(session, texts))
        session.synchronize()
        assert session.status()["items"]["interpreted"] == 0, daemon.log()
    worker = card.code_objects("worker")[-1]
    vector_registers = worker.metadata(".vgpr_count") - worker.metadata(".agpr_count")
    assert max(vector_registers, worker.metadata(".agpr_count")) <= MOST_REGISTERS // 2
