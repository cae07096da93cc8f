"""What a start must not wait for: one compile after another, or a pool that it has no use for."""

ATTENTION = """
    from tinygrad import Tensor
    from uopd.backend.settings import applied
    from uopd.library import Session
    watcher, run, counts = Session(), Session.run, []

    def counting(*arguments):
        counts.append(sum(each["programs"] for each in watcher.status()["sessions"]))
        return run(*arguments)

    Session.run = counting
    x = Tensor.empty(1, 2, 64, 32, dtype="half")
    for causal in False, True:
        x = (x + 1).contiguous()
        x = x.scaled_dot_product_attention(x, x, is_causal=causal).contiguous()
    x.realize()
    print(applied["flash"], *counts)
"""
SMALL_KERNELS = """
    from tinygrad import Tensor
    from tinygrad.engine import worker
    x = Tensor([1, 2])
    for factor in range(2, 6):
        x = (x * factor).contiguous()
    print(x.tolist(), worker.worker_pool is not None)
"""
MANY_KERNELS = """
    from multiprocessing import active_children
    from tinygrad import Tensor

    def after(sizes):
        for first in sizes[::4]:  # no graph is large
            Tensor.realize(*(Tensor.empty(first + more) + 1 for more in range(4)))
        return {child.pid for child in active_children()}

    first = after(range(1, 5))
    print(len(first), after(range(5, 45)) == first)
"""
LARGE_GRAPH_FIRST = """
    from multiprocessing import active_children
    from tinygrad import Tensor
    from tinygrad.engine import worker

    def processes():
        return {child.pid for child in active_children()}

    x = Tensor.empty(4)
    for number in range(100):
        x = (x + number).sin()
    x.realize()
    first = processes()
    worker.worker_pool.map(abs, range(200), chunksize=1)
    print(len(first), processes() == first)
"""
LOWERING = """
    from tinygrad import Tensor
    from uopd.backend import compiler
    from uopd.library import Session
    events = []

    def noting(name, function):
        return lambda *arguments: events.append(name) or function(*arguments)

    compiler.lowered = noting("lower", compiler.lowered)
    Session.program_create = noting("create", Session.program_create)
    Session.run = noting("run", Session.run)
    Tensor.realize(*(Tensor.empty(size) + 1 for size in (1, 2)))
    print(*events)
"""
REFUSED = """
    from tinygrad import Tensor
    from tinygrad.engine.realize import run_linear
    from uopd.backend import compiler

    def refuse(*arguments):
        raise ValueError("refused")

    compiler.lowered = refuse
    linear = (Tensor.empty(4) + 1).schedule_linear()
    print("scheduled")
    run_linear(linear)
"""


def test_programs_that_a_region_wrote_are_created_before_the_first_runs(start_daemon):
    daemon = start_daemon("cpu:gpu", "interpret")
    fused, *counts = daemon.run(ATTENTION, env={"UOPD_FORCE": "any"}).stdout.split()
    assert fused == "2"
    assert counts == ["3"] * 4  # the two additions share a program


def test_a_second_process_needs_no_pool_for_small_kernels(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    env = {"UOPD_WITHOUT": "", "CACHEDB": str(daemon.folder / "runs.db"), "PARALLEL": "2"}
    assert daemon.run(SMALL_KERNELS, env=env).stdout == "[120, 240] True\n"
    assert daemon.run(SMALL_KERNELS, env=env).stdout == "[120, 240] False\n"


def test_the_pool_keeps_its_warm_processes(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    assert daemon.run(MANY_KERNELS, env={"PARALLEL": "2"}).stdout == "2 True\n"


def test_a_large_graph_starts_the_pool_which_keeps_its_warm_processes(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    assert daemon.run(LARGE_GRAPH_FIRST, env={"PARALLEL": "4"}).stdout == "4 True\n"


def test_the_daemon_gets_a_program_before_the_next_is_lowered(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    assert daemon.run(LOWERING).stdout == "lower create lower create run run\n"


def test_a_kernel_that_cannot_be_lowered_fails_only_when_it_is_run(start_daemon):
    done = start_daemon("cpu", "interpret").run(REFUSED, check=False)
    assert done.stdout == "scheduled\n" and "ValueError: refused" in done.stderr
