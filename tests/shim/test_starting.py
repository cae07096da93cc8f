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
    x = Tensor([1, 2]) + 1
    print((x.contiguous() * 3).tolist(), worker.worker_pool is not None)
"""
MANY_KERNELS = """
    from multiprocessing import active_children
    from tinygrad import Tensor

    def after(sizes):
        Tensor.realize(*(Tensor.empty(size) + 1 for size in sizes))
        return {child.pid for child in active_children()}

    first = after([1, 2])
    print(len(first), after(range(3, 23)) == first)
"""


def test_programs_that_a_region_wrote_are_created_before_the_first_runs(start_daemon):
    daemon = start_daemon("cpu:gpu", "interpret")
    fused, *counts = daemon.run(ATTENTION, env={"UOPD_FORCE": "any"}).stdout.split()
    assert fused == "2"
    assert counts == ["3"] * 4  # the two additions share a program


def test_a_second_process_needs_no_pool_for_small_kernels(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    env = {"UOPD_WITHOUT": "", "CACHEDB": str(daemon.folder / "runs.db"), "PARALLEL": "2"}
    assert daemon.run(SMALL_KERNELS, env=env).stdout == "[6, 9] True\n"
    assert daemon.run(SMALL_KERNELS, env=env).stdout == "[6, 9] False\n"


def test_the_pool_keeps_its_warm_processes(start_daemon):
    daemon = start_daemon("cpu", "interpret")
    assert daemon.run(MANY_KERNELS, env={"PARALLEL": "1"}).stdout == "1 True\n"
