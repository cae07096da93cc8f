"""Times matrix products and convolutions from real models, frozen on uopd, beside PyTorch.

Both sides keep the whole result on the device, and wait for one element of it. uopd's result must
agree with PyTorch's. It needs a GPU, and a PyTorch that can use it.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tinygrad import Tensor
from tinygrad.helpers import Context

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts import private_daemon

Array = Any  # a tensor of tinygrad's or of PyTorch's
Step = Callable[[], object]

TOLERANCES = {"float16": 4e-3, "float32": 1e-4}  # the largest difference, over the largest value
WARM_STEPS, TIMED_STEPS = 10, 30
SETTLE_SECONDS = 2.0  # for compiles in the background


class Case(NamedTuple):
    name: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    compute: Callable[..., Sequence[Array]]  # on either side
    scale: float = 1 / 8  # of its random inputs


def product(name: str, dtype: str, m: int, n: int, k: int) -> Case:
    return Case(f"{name} {m}x{n}x{k}", dtype, ((m, k), (k, n)), lambda a, b: [a @ b])


def linear(name: str, dtype: str, m: int, n: int, k: int) -> Case:
    return Case(f"{name} {m}x{n}x{k}", dtype, ((m, k), (n, k)), lambda x, w: [x @ w.T])


def convolution(name: str, dtype: str, side: int, channels: tuple[int, int], taps: int) -> Case:
    def compute(x: Array, weights: Array) -> list[Array]:
        conv2d = Tensor.conv2d if isinstance(x, Tensor) else torch.nn.functional.conv2d
        return [conv2d(x, weights, padding=taps // 2)]

    shapes = (32, channels[0], side, side), (channels[1], channels[0], taps, taps)
    return Case(f"{name} {taps}x{taps} at {side}", dtype, shapes, compute)


CASES = [
    product("square", "float16", 4096, 4096, 4096),
    linear("Llama up", "float16", 512, 8192, 2048),
    linear("Llama down", "float16", 512, 2048, 8192),
    linear("GPT-2 head", "float16", 1024, 50257, 768),
    linear("BERT up", "float16", 4096, 3072, 768),
    linear("ViT heads", "float16", 6304, 2304, 768),
    product("square", "float32", 4096, 4096, 4096),
    linear("Llama up", "float32", 512, 8192, 2048),
    linear("Whisper down", "float32", 1500, 384, 1536),
    convolution("ResNet", "float32", 56, (64, 64), 3),
    convolution("ResNet", "float32", 14, (1024, 256), 1),
    convolution("ResNet", "float16", 56, (64, 64), 3),
    convolution("ResNet", "float16", 28, (128, 128), 3),
    convolution("ResNet", "float16", 14, (256, 256), 3),
    convolution("ResNet", "float16", 14, (1024, 256), 1),
]


def median_seconds(step: Step) -> float:
    timeit.timeit(step, number=WARM_STEPS)
    return statistics.median(timeit.repeat(step, number=1, repeat=TIMED_STEPS))


def on_uopd(case: Case, arrays: list[Any]) -> tuple[Step, list[Tensor]]:
    inputs = [Tensor(array).realize() for array in arrays]
    outs = [Tensor.empty_like(each).realize() for each in case.compute(*inputs)]

    def compute() -> Array:
        Tensor.realize(*map(Tensor.assign, outs, case.compute(*inputs)))
        return outs[0].flatten()[:1] + 0

    step: Step = uopd.freeze(compute)
    timeit.timeit(step, number=WARM_STEPS)
    return step, outs


def on_torch(case: Case, arrays: list[Any]) -> tuple[Step, Sequence[Array]]:
    inputs = [torch.from_numpy(array).cuda() for array in arrays]
    with torch.cuda.stream(warming := torch.cuda.Stream()):
        case.compute(*inputs)
    warming.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = case.compute(*inputs)
        first = outs[0].flatten()[:1]
    return lambda: (graph.replay(), first.item(), inputs), outs


def compare(cases: list[Case]) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as in tinygrad
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    data = [
        [np.resize(noise[n:].astype(c.dtype) * c.scale, shape) for n, shape in enumerate(c.shapes)]
        for c in cases
    ]
    ours = list(map(on_uopd, cases, data))
    time.sleep(SETTLE_SECONDS)
    times = [median_seconds(step) for step, _ in ours]
    results = [[out.numpy() for out in outs] for _, outs in ours]
    time.sleep(1)  # the worker parks, and leaves the card to PyTorch
    print(f"On {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}:\n")
    print("| case | dtype | uopd µs | PyTorch µs | speed |\n| --- | --- | --- | --- | --- |")
    speeds = []
    for case, arrays, seconds, result in zip(cases, data, times, results, strict=True):
        step, expected = on_torch(case, arrays)
        theirs = median_seconds(step)
        for found, wanted in zip(result, expected, strict=True):
            error = (torch.from_numpy(found).cuda() - wanted).abs().max() / wanted.abs().max()
            if not error <= TOLERANCES[case.dtype]:
                raise SystemExit(f"{case.name} in {case.dtype} is off PyTorch's by {error:.2g}")
        speeds.append(theirs / seconds)
        figures = f"{seconds * 1e6:.0f} | {theirs * 1e6:.0f} | {speeds[-1]:.2f}"
        print(f"| {case.name} | {case.dtype} | {figures} |", flush=True)
    print(f"| geometric mean | | | | {statistics.geometric_mean(speeds):.2f} |")


def main(all_cases: list[Case], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("word", nargs="?", default="", help="only cases whose names hold this")
    private_daemon.add_arguments(parser)
    options = parser.parse_args()
    if not (cases := [case for case in all_cases if options.word in f"{case.name} {case.dtype}"]):
        parser.error(f"no case has {options.word!r} in its name or its dtype")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; install a build of it for this machine's card")
    with (
        tempfile.TemporaryDirectory() as folder,
        private_daemon.serve(options, Path(folder), dict(os.environ)) as socket,
        Context(DEV="UOPD"),
    ):
        os.environ["UOPD_SOCKET"] = socket
        compare(cases)


if __name__ == "__main__":
    main(CASES, __doc__)
