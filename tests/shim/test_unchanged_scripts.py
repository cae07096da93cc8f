"""Scripts that do not know of uopd, and tinygrad's tools, run with DEV=UOPD."""

import contextlib
import math
import os
import random
import re
import signal
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from kernels import last_kernel
from tinygrad import Device, Tensor, TinyJit, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.device import Compiled, ProfileProgramEvent
from tinygrad.helpers import Context, ProfileRangeEvent
from tinygrad.uop.ops import KernelInfo, Ops

import uopd.backend  # noqa: F401  (its patches)
from uopd import Status, UopdError

SCRIPT = """
    from tinygrad import Tensor
    x = Tensor([1.0, 2.0, 3.0])
    print(((x * 2).contiguous().sum() + x.max()).item())
"""


def test_compile_processes_find_the_shim_and_open_no_device(daemon):
    count_clients = (
        "    from tinygrad import Device; print(Device.default.session.status()['clients'])"
    )
    assert daemon.run(SCRIPT + count_clients, env={"PARALLEL": "2"}).stdout.split() == ["15.0", "0"]


def test_a_second_process_compiles_nothing(start_daemon):
    daemon = start_daemon("cpu", "compile")
    first = daemon.run(SCRIPT).stdout
    compiles = daemon.status()["compiles"]
    assert compiles > 0
    assert (daemon.run(SCRIPT).stdout, daemon.status()["compiles"]) == (first, compiles)


def test_a_constant_is_read_with_no_compiler_of_tinygrads(daemon):
    script = "from tinygrad import Tensor; print((Tensor.arange(3) * 2 + Tensor(1)).tolist())"
    assert daemon.run(script, env={"CC": "/nowhere", "CACHELEVEL": "0"}).stdout == "[1, 3, 5]\n"


SHARES_WORK = """
    from tinygrad import Tensor
    from tinygrad.helpers import GlobalCounters
    x = Tensor([1.0, 2.0]).realize()
    old = (x * 2).contiguous()
    above_old = old + 1
    (x + 1).realize()  # after this, both count as searched
    new = (x * 3).contiguous()
    above_new = new + 1
    for below, above in ((new, above_new), (old, above_old)):
        below.realize()
        GlobalCounters.reset()
        print(above.tolist(), GlobalCounters.global_ops)
"""


def test_tensors_old_and_new_use_what_another_has_computed(daemon):
    assert daemon.run(SHARES_WORK).stdout.splitlines() == ["[4.0, 7.0] 2", "[3.0, 5.0] 2"]


COUNTS_A_MATMUL = """
    from tinygrad import GlobalCounters, Tensor
    x = Tensor.ones(100, 100).contiguous().realize()
    GlobalCounters.reset()
    ((x + 1) @ x).realize()
    print(GlobalCounters.global_ops)
"""


def test_the_count_of_ops_is_what_the_script_asks_for(daemon):
    assert int(daemon.run(COUNTS_A_MATMUL).stdout) == 2 * 100**3 + 100**2


COUNTS_LOWERINGS = """
    from tinygrad import Tensor
    from uopd.backend import compiler
    lowered, original = [], compiler.lowered
    compiler.lowered = lambda *arguments: lowered.append(1) or original(*arguments)
    print((Tensor([[1, 2], [3, 4]]) @ Tensor([5, 6])).tolist(), len(lowered))
"""


def test_a_second_process_lowers_nothing_unless_the_cache_is_stale_or_damaged(daemon):
    cache = daemon.folder / "tinygrad.db"

    def lowerings(**env):
        env = {"UOPD_WITHOUT": "", "CACHEDB": str(cache), **env}
        values, _, count = daemon.run(COUNTS_LOWERINGS, env=env).stdout.rpartition(" ")
        assert values == "[17, 39]"
        return int(count)

    assert (first := lowerings()) > 0 and lowerings() == 0
    assert lowerings(UOPD_WITHOUT="gangs") == first
    for entry in Path(f"{cache}.uopd").iterdir():
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 4
        entry.write_bytes(data)
    assert lowerings() == first


def test_a_cache_that_cannot_be_written_costs_only_time(daemon):
    cache = daemon.folder / "blocked.db"
    Path(f"{cache}.uopd").write_text("a file, where the cache's folder would be")
    env = {"UOPD_WITHOUT": "", "CACHEDB": str(cache)}
    runs = [daemon.run(COUNTS_LOWERINGS, env=env).stdout for _ in range(2)]
    assert runs == ["[17, 39] 1\n"] * 2


def test_a_lock_on_tinygrads_own_cache_is_not_waited_for(daemon):
    cache = daemon.folder / "locked.db"
    with contextlib.closing(sqlite3.connect(cache)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        env = {"UOPD_WITHOUT": "", "CACHEDB": str(cache)}
        runs = [daemon.run(COUNTS_LOWERINGS, env=env).stdout for _ in range(2)]
    assert runs[1] == "[17, 39] 0\n" != runs[0]


def test_a_switch_that_does_not_exist_is_refused(daemon):
    script = "from tinygrad import Tensor; print((Tensor([1]) + 1).item())"
    done = daemon.run(script, env={"UOPD_WITHOUT": "cache,atention"}, check=False)
    assert done.returncode and 'UOPD_WITHOUT has "atention", which is no switch' in done.stderr


COUNTS_CUTS = """
    import tinygrad.schedule.rangeify as rangeify
    from tinygrad import Tensor
    x, y = Tensor([1, 2]).realize(), Tensor([3, 1]).realize()
    cuts, original = [], rangeify.run_rangeify
    rangeify.run_rangeify = lambda *arguments: cuts.append(1) or original(*arguments)
    for _ in range(300):
        x = (x + y).contiguous()
    print(x.tolist(), len(cuts))
"""


def test_a_second_process_finds_a_deep_graphs_kernels_unless_a_setting_differs(daemon):
    def cuts(script=COUNTS_CUTS, **env):
        env = {"UOPD_WITHOUT": "", "CACHEDB": str(daemon.folder / "cuts.db"), **env}
        return daemon.run(script, env=env).stdout

    assert cuts() == "[901, 302] 1\n"
    assert cuts(COUNTS_CUTS.replace("[3, 1]", "[0, 2]")) == "[1, 602] 0\n"
    assert cuts(SPLIT_REDUCEOP="0") == "[901, 302] 1\n"


def test_a_function_is_searched_for_fresh_outputs_once_and_not_for_each_uop(daemon):
    script = """
        import sys
        from tinygrad import Tensor, function
        x, module, searches = Tensor([1, 2]).realize(), sys.modules["tinygrad.function"], []
        original = module.invalid_outputs
        module.invalid_outputs = lambda uop: searches.append(1) or original(uop)
        print(function(lambda x: sum(x * n for n in range(20)))(x).tolist(), len(searches))
    """
    assert daemon.run(script).stdout == "[190, 380] 2\n"


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_a_list_that_is_packed_at_once_has_the_bytes_that_tinygrad_gives_it(dtype):
    def packed(pack, values):
        try:
            made = pack(values, dtype, "PYTHON")
        except (OverflowError, ValueError) as error:
            return type(error)
        held = next(uop for uop in made.toposort() if uop.op is Ops.BUFFER).buffer
        return made.shape, made.dtype, bytes(held.as_memoryview())

    numbers = [0, 1, -1, 127, 256, 65520, 2**24 + 1, 2**31, 2**63, 2**64, 10**400, True]
    numbers += [-0.0, 0.1, -2.5, 1e-8, 1e-46, 65519.9, 1e39, math.inf, -math.inf, -math.nan]
    choose = random.Random(0).choices
    with Context(DEV="UOPD"):
        for values in ([], [[1], [2]], *(choose(numbers, k=n % 3 + 1) for n in range(200))):
            assert packed(UOp._frompy, values) == packed(UOp._frompy.__wrapped__, values), values


def test_debug_shows_times_and_program_text(daemon):
    output = daemon.run(SCRIPT, env={"DEBUG": "4", "NO_COLOR": "1"}).stdout
    assert re.search(r"^program E_3__flat\n%0 = buffer f32 3$", output, re.MULTILINE)
    assert float(re.search(r"\*\*\* UOPD .* E_3 .* tm +([\d.]+)[um]s", output)[1]) > 0


def test_nothing_listening_is_an_error_that_names_the_socket(daemon):
    absent = str(daemon.folder / "absent")
    done = daemon.run(SCRIPT, env={"UOPD_SOCKET": absent}, check=False)
    assert done.returncode == 1 and absent in done.stderr.splitlines()[-1]


def lose_the_daemon(pid):
    x = Tensor([1.0, 2.0]).realize()
    os.killpg(pid, signal.SIGKILL)
    statuses = []
    for attempt in (x.tolist, lambda: Tensor.ones(1000).contiguous().realize()):
        with pytest.raises(UopdError) as raised:
            attempt()
        statuses.append(raised.value.status)
    return statuses


@pytest.mark.harmful
def test_a_daemon_that_dies_gives_exceptions(daemon):
    assert daemon.call(lose_the_daemon, daemon.process.pid) == [Status.DISCONNECTED] * 2
    daemon.kill()


def profile_a_jit():
    jit = TinyJit(lambda x: ((x + 1).contiguous() * 2).realize())
    with Context(PROFILE=1):
        results = [jit(Tensor([n, n])).tolist() for n in range(3)]
    events = Compiled.profile_events
    ranges = [(e.device, e.name, e.en - e.st) for e in events if isinstance(e, ProfileRangeEvent)]
    return results, ranges, [e.name for e in events if isinstance(e, ProfileProgramEvent)]


def test_a_profile_has_kernels_batches_and_copies(daemon):
    results, ranges, programs = daemon.call(profile_a_jit, env={"UOPD_WITHOUT": "fusion,cache"})
    assert results == [[2, 2], [4, 4], [6, 6]] and set(programs) == {"E_2"}
    kernels = [name for device, name, _ in ranges if device == "UOPD"]
    assert kernels == ["E_2", "E_2", "batched 2", "batched 2"]
    copies = [name for device, name, _ in ranges if device == "UOPD:COPY"]
    assert copies == ["TINY -> UOPD", "UOPD -> TINY"] * 3
    assert all(microseconds > 0 for *_, microseconds in ranges)


def search_for_a_schedule(values):
    with Context(BEAM=1):
        return Tensor(values).sum(1).numpy(), Device.default.session.status()["items"]


@pytest.mark.parametrize("kind", ["cpu", "cpu:gpu"])
def test_beam_times_compiled_code_and_keeps_the_result(start_daemon, kind):
    values = np.arange(12, dtype=np.int32).reshape(2, 6)
    sums, items = start_daemon(kind).call(search_for_a_schedule, values)
    assert sums.tolist() == values.sum(1).tolist()
    assert items["compiled"] + items["native"] >= 3


def searched(ast):
    """As a search hands it over."""
    return ast.replace(arg=KernelInfo(opts_to_apply=()))


def test_a_timed_run_of_a_smaller_grid_runs_fewer_blocks(devices):
    device = Device[devices["cpu:gpu", "compile"]]
    x = Tensor(np.ones(1 << 16, np.int32), device=device.device).realize()
    out = Tensor(np.zeros(1 << 16, np.int32), device=device.device).realize()
    program = to_program(searched(last_kernel(x + 1).src[0]), device.renderer)
    blocks = program.arg.global_size[0]
    views = out.uop.buffer._buf, x.uop.buffer._buf
    assert device.runtime(program.to_elf())(*views, global_size=(blocks // 4, 1, 1), wait=True) > 0
    assert np.count_nonzero(out.numpy()) == 1 << 14
