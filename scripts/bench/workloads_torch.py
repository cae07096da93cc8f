"""The same work as workloads.py in PyTorch, at its best: of plain calls, a CUDA graph and
torch.compile, each workload takes whichever proves fastest. Its weights are its own."""

from __future__ import annotations

import itertools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Tensor = Any  # PyTorch is optional, so its types are not checked
Step = Callable[[], object]
Compute = Callable[[], Tensor]


def build(builder: str, sizes: dict[str, Any], device: str, compiled: bool) -> Step | None:
    """The fastest way to make one step, or None if the workload is not written for PyTorch."""
    if builder not in globals():
        return None
    torch.set_default_device(device)
    torch.set_grad_enabled(builder == "train")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as in tinygrad
    made: Any = globals()[builder](**sizes)
    if builder in ("roundtrip", "explore"):  # these start from host data, and are whole steps
        step: Step = made
        return step
    steps: list[Step] = []
    for compute in [made, torch.compile(made)] if compiled else [made]:
        try:
            steps += ways_to_run(compute, device)
        except RuntimeError as error:
            print(f"PyTorch could not run {builder} in one of its ways: {error}", file=sys.stderr)
    return min(steps, key=lambda step: min(timeit.repeat(step, number=1, repeat=5)))


def ways_to_run(compute: Compute, device: str) -> list[Step]:
    for _ in range(3):
        compute()
    steps: list[Step] = [lambda: compute().tolist()]
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = compute()
        steps.append(lambda: (graph.replay(), result.tolist()))
    return steps


def roundtrip() -> Step:
    return lambda: (torch.tensor([1.0, 2.0, 3.0, 4.0]) * 2 + 1).tolist()


def explore() -> Step:
    sizes = itertools.count(17)

    def step() -> object:
        n = next(sizes)
        x = torch.tensor([[(i * j) % 7 / 7 for i in range(n)] for j in range(8)])
        return (x @ x.T).softmax(-1).amax(-1).sum().item()

    return step


def chain(steps: int, n: int) -> Compute:
    start = torch.rand(n)

    def compute() -> Tensor:
        u = start
        for _ in range(steps):
            u = 0.5 * u + 0.25 * (u.roll(1) + u.roll(-1))
        return u.square().sum()

    return compute


def lstm(steps: int, hidden: int) -> Compute:
    network, xs = torch.nn.LSTM(hidden, hidden), torch.randn(steps, 1, hidden)
    return lambda: network(xs)[1][0].square().sum()


def train(batch: int) -> Compute:
    nn, model = torch.nn, torch.nn.Sequential()
    for inputs, channels, size in ((1, 32, 5), (32, 64, 3)):
        model.extend([nn.Conv2d(inputs, channels, size), nn.ReLU()])
        model.extend([nn.Conv2d(channels, channels, size), nn.ReLU()])
        model.extend([nn.BatchNorm2d(channels), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(576, 10)])
    x, y = torch.rand(batch, 1, 28, 28), torch.randint(10, (batch,))
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=x.is_cuda)

    def compute() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return compute


def decode(
    blocks: int, dim: int, hidden: int, heads: int, kv_heads: int, vocab: int, batch: int = 1
) -> Compute:
    """One token at a fixed position, near the middle of those that the benchmark times."""
    position, head = 64, dim // heads

    def weight(rows: int, columns: int) -> Tensor:
        return (torch.randn(rows, columns) * columns**-0.5).half()

    def norm(x: Tensor) -> Tensor:
        return functional.rms_norm(x, (dim,), gain, 1e-5)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    shapes = [((heads + 2 * kv_heads) * head, dim), (dim, dim), (2 * hidden, dim), (dim, hidden)]
    layers = [[weight(*shape) for shape in shapes] for _ in range(blocks)]
    caches = [torch.randn(2, batch, kv_heads, position + 1, head).half() for _ in range(blocks)]
    embedding, output, gain = weight(vocab, dim), weight(vocab, dim), torch.ones(dim).half()
    angles = position * 1e4 ** (-torch.arange(0, head, 2) / head)
    cos, sin, tokens = angles.cos().half(), angles.sin().half(), torch.arange(batch)

    def compute() -> Tensor:
        x = embedding[tokens]
        for (project, mix, up, down), cache in zip(layers, caches, strict=True):
            projected = functional.linear(norm(x), project).view(batch, -1, 1, head)
            q, k, v = projected.split([heads, kv_heads, kv_heads], 1)
            cache[:, :, :, position:] = torch.stack([rotate(k), v])
            attended = functional.scaled_dot_product_attention(rotate(q), *cache, enable_gqa=True)
            x = x + functional.linear(attended.reshape(batch, dim), mix)
            gate, value = functional.linear(norm(x), up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * value, down)
        return tokens.copy_(functional.linear(norm(x), output).argmax(-1))

    return compute


def probed(function: Compute, corner: Any) -> Compute:
    """torch.compile would compute the corner alone if the whole result were not kept."""
    kept = [None]

    def compute() -> Tensor:
        kept[0] = out = function()
        return out[corner].float().sum()

    return compute


def gemm(n: int) -> Compute:
    a, b = (torch.randn(n, n).half() for _ in "ab")
    return probed(lambda: a @ b, (0, slice(8)))


def attention(batch: int, heads: int, n: int, dim: int) -> Compute:
    qkv = [torch.randn(batch, heads, n, dim).half() for _ in "qkv"]
    return probed(lambda: functional.scaled_dot_product_attention(*qkv, is_causal=True), (0, 0, -1))


def stream(n: int) -> Compute:
    a, b, one = torch.rand(n), torch.rand(n), torch.ones(())
    return probed(lambda: torch.addcmul(one, a, b), slice(8))
