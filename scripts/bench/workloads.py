"""The benchmark's workloads: plain tinygrad programs, for whichever device DEV names.

Weights are random and seeded. sizes.py has the sizes.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tinygrad import Tensor, TinyJit, UOp, dtypes, nn
from tinygrad.helpers import Context

import uopd
from scripts.examples.llm import Transformer, llama
from scripts.examples.resnet import ResNet

Step = Callable[[], object]


class Workload:
    def step(self) -> object:
        """What is timed: from Python, until a result is back on the host."""
        raise NotImplementedError

    def outputs(self) -> list[Tensor]:
        """All that the latest step computed, which must agree between devices."""
        raise NotImplementedError

    def freeze(self) -> Step | None:
        """The same step through `uopd.freeze`, if it can be frozen."""
        return None


class Jitted(Workload):
    """`compute` returns whole results, which stay on the device, and last a number for the host."""

    def __init__(
        self, compute: Callable[..., tuple[Tensor, ...]], *inputs: Tensor, learns: bool = False
    ) -> None:
        self.compute, self.inputs, self.learns = compute, inputs, learns
        self.jit = TinyJit(self.run)

    def run(self, *inputs: Tensor) -> Tensor:
        self.results = self.compute(*inputs)
        return self.results[-1].realize()

    def step(self) -> object:
        return self.jit(*self.inputs).item()

    def outputs(self) -> list[Tensor]:
        return list(self.results)

    def freeze(self) -> Step:
        for _ in range(3):  # until it replays, since a first call may differ in its last bits
            expected = self.step()
        frozen: Step = uopd.freeze(lambda: self.run(*self.inputs))
        if not self.learns:
            np.testing.assert_equal(frozen(), expected, "the frozen step gives another result")
        return frozen


class Roundtrip(Workload):
    """One tiny kernel, host data in and out: the latency floor."""

    VALUES = (1.0, 2.0, 3.0, 4.0)

    def __init__(self) -> None:
        self.jit = TinyJit(self.compute)

    @staticmethod
    def compute(x: Tensor) -> Tensor:
        return (x * 2 + 1).realize()

    def step(self) -> object:
        self.result = self.jit(Tensor(self.VALUES).realize())
        return self.result.tolist()

    def outputs(self) -> list[Tensor]:
        return [self.result]

    def freeze(self) -> Step:
        x = np.array(self.VALUES, np.float32)
        frozen = functools.partial(uopd.freeze(self.compute, x=Tensor(x)), x=x)
        np.testing.assert_equal(frozen(), x * 2 + 1)
        return frozen


class Explore(Workload):
    """Interactive use: every step has a shape never seen before, so its kernels are new."""

    def __init__(self) -> None:
        self.sizes = itertools.count(17)

    def step(self) -> object:
        n = next(self.sizes)
        x = Tensor([[(i * j) % 7 / 7 for i in range(n)] for j in range(8)])
        self.result = (x @ x.T).softmax(-1).max(-1).sum()
        return self.result.item()

    def outputs(self) -> list[Tensor]:
        return [self.result]


class Decode(Workload):
    """One token of each sequence from tinygrad's own language model."""

    def __init__(self, model: Transformer, batch: int = 1) -> None:
        self.model, self.position = model, UOp.variable("start_pos", 0, model.max_context - 1)
        self.temperature = Tensor([0.0]).realize()
        self.tokens: list[Any] = [[[n + 1] for n in range(batch)]]  # by position, sequence
        self.source = ([[token]] for token in model.generate([1])) if batch == 1 else self.batched()

    def batched(self) -> Iterator[Any]:
        tokens = Tensor(self.tokens[0])
        for position in range(self.model.max_context):
            tokens = self.model(tokens, self.position.bind(position), self.temperature).realize()
            yield tokens.tolist()

    def step(self) -> object:
        self.tokens.append(next(self.source))
        return self.tokens[-1]

    def outputs(self) -> list[Tensor]:
        caches = [vars(block)["cache_kv"] for block in self.model.blk]
        return [Tensor(self.tokens), *caches]

    def freeze(self) -> Step:
        """It goes over the positions that `step` did, and must choose the same tokens."""
        tokens = np.array(self.tokens, np.int32)
        self.frozen = uopd.freeze(
            lambda token, start_pos: self.model.forward(token, start_pos, self.temperature),
            token=Tensor(tokens[0]),
            start_pos=self.position.bind(0),
        )
        np.testing.assert_equal(
            self.frozen(token=tokens[-2], start_pos=len(tokens) - 2), tokens[-1]
        )
        positions = itertools.cycle(range(len(tokens) - 1))
        return lambda: self.frozen(token=tokens[at := next(positions)], start_pos=at)

    def loop(self, count: int) -> dict[str, float]:
        """Seconds a token of the frozen model: called for each, and looping on the device."""
        first = np.array(self.tokens[0], np.int32)
        start, called = time.perf_counter(), [first]
        for position in range(count):
            called.append(self.frozen(token=called[-1], start_pos=position))
        middle = time.perf_counter()
        rounds = self.frozen.loop(
            count,
            inputs={"token": first, "start_pos": 0},
            feed={"token": "out"},
            advance={"start_pos": 1},
        )
        looped = list(rounds)
        end = time.perf_counter()
        np.testing.assert_equal(looped, called[1:], "the loop chooses other tokens")
        return {"called": (middle - start) / count, "looped": (end - middle) / count}


roundtrip, explore = Roundtrip, Explore


def chain(steps: int, n: int) -> Workload:
    """Dependent tiny kernels (an explicit heat-equation solver): the cost of a kernel boundary."""

    def compute(u: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(steps):
            u = (0.5 * u + 0.25 * (u.roll(1, 0) + u.roll(-1, 0))).contiguous().realize()
        return u, u.square().sum()

    return Jitted(compute, Tensor.rand(n).realize())


def lstm(steps: int, hidden: int) -> Workload:
    """A small recurrent network at batch 1."""
    cell, xs = nn.LSTMCell(hidden, hidden), Tensor.randn(steps, 1, hidden).realize()
    Tensor.realize(*nn.state.get_parameters(cell))

    def compute(xs: Tensor) -> tuple[Tensor, ...]:
        state = None
        for t in range(steps):
            state = cell(xs[t], state)
            Tensor.realize(*state)
        assert state is not None
        return *state, state[0].square().sum()

    return Jitted(compute, xs)


def train(batch: int) -> Workload:
    """One Adam step of a small convolutional network on MNIST-shaped data."""
    layers: list[Any] = []
    for inputs, channels, size in ((1, 32, 5), (32, 64, 3)):
        layers += [nn.Conv2d(inputs, channels, size), Tensor.relu]
        layers += [nn.Conv2d(channels, channels, size), Tensor.relu]
        layers += [nn.BatchNorm(channels), Tensor.max_pool2d]
    layers += [lambda x: x.flatten(1), nn.Linear(576, 10)]
    optimizer = nn.optim.Adam(nn.state.get_parameters(layers))

    def compute(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss = x.sequential(layers).sparse_categorical_crossentropy(y).backward()
            loss.realize(*optimizer.schedule_step())
        return *(weight for weight in optimizer.params if weight.ndim > 1), loss

    x, y = Tensor.rand(batch, 1, 28, 28).realize(), Tensor.randint(batch, high=10).realize()
    return Jitted(compute, x, y, learns=True)


def decode(batch: int = 1, **shape: Any) -> Workload:
    """A dense model with half-precision weights."""
    return Decode(in_half_precision(llama(**shape)), batch)


def experts(**shape: Any) -> Workload:
    """A mixture of experts, which reads only those that its router chose."""
    model = llama(**shape)
    for name, weight in nn.state.get_state_dict(model).items():
        if "_exps" in name:
            bound = weight.shape[-1] ** -0.5
            weight.replace(Tensor.uniform(*weight.shape, low=-bound, high=bound))
    return Decode(in_half_precision(model))


def quantised(**shape: Any) -> Workload:
    """Weights of 4 bits in the feed-forward layers and 8 elsewhere, with a scale for every 32.
    As when tinygrad loads a GGUF file, each kernel dequantises what it reads."""
    model = llama(**shape)
    for name, weight in nn.state.get_state_dict(model).items():
        if weight.ndim == 2:
            rows, columns = map(int, weight.shape)
            weight.replace(random_quantised(rows, columns, 4 if ".ffn_" in name else 8))
        else:
            weight.replace(weight.half().contiguous()).realize()
    return Decode(model)


def random_quantised(rows: int, columns: int, bits: int) -> Tensor:
    groups, middle = (rows, columns // 32), 1 << (bits - 1)
    packed = Tensor.randint(*groups, 4 * bits, high=256).cast(dtypes.uint8).contiguous()
    scales = ((Tensor.rand(*groups, 1) + 0.5) / (middle * columns**0.5)).half().contiguous()
    Tensor.realize(packed, scales)
    codes = packed if bits == 8 else (packed & 15).cat(packed >> 4, dim=-1)
    weights: Tensor = (codes.half() - (middle - 0.5)) * scales
    return weights.reshape(rows, columns)


def in_half_precision(model: Transformer) -> Transformer:
    for weight in nn.state.get_parameters(model):
        weight.replace(weight.half().contiguous()).realize()
    return model


class Probed(Jitted):
    def outputs(self) -> list[Tensor]:
        """The corner's sum is left out: its terms cancel, and what remains is mostly rounding."""
        return super().outputs()[:-1]


def probed(function: Callable[..., Tensor], corner: Any, *inputs: Tensor) -> Workload:
    """Keeps the function's whole result, and brings the sum of one corner of it to the host."""

    def compute(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        out = function(*inputs).contiguous().realize()
        return out, out[corner].float().sum()

    return Probed(compute, *(tensor.realize() for tensor in inputs))


def gemm(n: int) -> Workload:
    """A large half-precision matrix product: the compute ceiling."""
    return probed(Tensor.matmul, (0, slice(8)), *(Tensor.randn(n, n).half() for _ in "ab"))


def attention(batch: int, heads: int, n: int, dim: int) -> Workload:
    """Causal attention over a long prompt: a large intermediate that need not reach memory."""
    causal = functools.partial(Tensor.scaled_dot_product_attention, is_causal=True)
    return probed(causal, (0, 0, -1), *(Tensor.randn(batch, heads, n, dim).half() for _ in "qkv"))


def stream(n: int) -> Workload:
    """A large elementwise kernel: the bandwidth ceiling."""
    return probed(lambda a, b: a * b + 1, slice(8), *(Tensor.rand(n) for _ in "ab"))


def prompt(tokens: int, **shape: Any) -> Workload:
    """A whole prompt in one pass of the language model, up to the logits that follow it."""
    model = in_half_precision(llama(**shape))

    def logits(text: Tensor) -> Tensor:
        x = model.token_embd(text).float()
        for block in model.blk:
            x = block(x, 0)
        result: Tensor = model.output(model.output_norm(x[:, -1]))
        return result

    return probed(logits, (0, slice(8)), Tensor.randint(1, tokens, high=shape["vocab"]))


def resnet50(batch: int, side: int) -> Workload:
    """Inference on a batch of images, in float32."""
    model = ResNet((3, 4, 6, 3), bottleneck=True)
    Tensor.realize(*nn.state.get_parameters(model))
    return probed(model, (0, slice(8)), Tensor.randn(batch, 3, side, side))
