"""A run that was rewritten before is not rewritten again, unless something about it differs."""

import pytest

LAYERS = """
    import sys
    import numpy as np
    from tinygrad import Tensor, TinyJit
    from tinygrad.engine import worker
    seed, kept = map(int, sys.argv[1:])
    random = np.random.default_rng(seed)
    arrays = [random.standard_normal((64, 64), np.float32) / 8 for _ in range(10)]
    weights = [Tensor(each).realize() for each in arrays]

    def layers(x, weights, stored=lambda x: x):
        for w in weights:
            x = stored(stored(x @ w) * 2 + 1)
            x = stored(x / stored(x.max()))
            yield x

    @TinyJit
    def step(x):
        results = list(layers(x, weights, Tensor.contiguous))
        return results[kept].realize(results[-1]), results[-1]

    for _ in range(3):
        x = random.standard_normal((64, 64), np.float32)
        expected = list(layers(x, arrays))
        for found, number in zip(step(Tensor(x).realize()), (kept, -1)):
            np.testing.assert_allclose(found.numpy(), expected[number], atol=1e-4)
    print("uopd.backend.regions.flow" in sys.modules, worker.worker_pool is not None)
"""


@pytest.mark.parametrize("device", ["cpu", "cpu:gpu"])
def test_a_second_process_needs_no_regions_and_no_pool(start_daemon, device):
    daemon = start_daemon(device, "interpret")

    def started(seed, kept, **env):
        env = {"UOPD_WITHOUT": "", "CACHEDB": str(daemon.folder / "runs.db"), **env}
        return daemon.run(LAYERS, str(seed), str(kept), env=env).stdout.split()

    assert started(0, 3, PARALLEL="2") == ["True", "True"]
    assert started(1, 3, PARALLEL="2") == ["False", "False"]
    started(0, 3)
    assert started(0, 5)[0] == "True"  # the same kernels, of which another's result is kept
    assert started(0, 3, UOPD_WITHOUT="fusion")[0] == "True"
