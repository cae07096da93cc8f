"""The layers that the sweep's architectures are made of. Each makes its own random weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Tensor
from tinygrad.dtype import DType

Activation = Callable[[Tensor], Tensor]


def linear(x: Tensor) -> Tensor:
    return x


class Layers:
    """An architecture is traced many times, and each time gets the same tensors in order."""

    def __init__(self, dtype: DType, most_batch: int) -> None:
        self.dtype, self.most_batch = dtype, most_batch
        self.random = np.random.default_rng(0)
        self.made: list[Tensor] = []
        self.start(training=False)

    def start(self, training: bool) -> None:
        self.training, self.taken = training, 0
        self.learnt: list[Tensor] = []

    def take(self, make: Callable[[], Tensor]) -> Tensor:
        if self.taken == len(self.made):
            self.made.append(make().realize())
        self.taken += 1
        return self.made[self.taken - 1]

    def constant(self, *shape: int, scale: float = 1) -> Tensor:
        def make() -> Tensor:
            pattern = self.random.standard_normal(4099) * scale
            kind = np.float16 if self.dtype.itemsize == 2 else np.float32
            return Tensor(np.resize(pattern.astype(kind), shape))

        return self.take(make)

    def weight(self, *shape: int) -> Tensor:
        self.learnt.append(self.constant(*shape, scale=math.prod(shape[1:]) ** -0.5))
        return self.learnt[-1]

    def input(self, batch: int, *shape: int) -> Tensor:
        """The output of the layers that were left out before it, so it has a gradient too."""
        self.learnt.append(self.constant(min(batch, self.most_batch), *shape))
        return self.learnt[-1]

    def image(self, batch: int, side: int) -> Tensor:
        return self.constant(min(batch, self.most_batch), 3, side, side)

    def tokens(self, vocabulary: int, batch: int, *shape: int) -> Tensor:
        size = min(batch, self.most_batch), *shape
        return self.take(lambda: Tensor(self.random.integers(0, vocabulary, size, np.int32)))

    def dense(self, x: Tensor, width: int, bias: bool = True) -> Tensor:
        weight = self.weight(width, int(x.shape[-1]))
        return x.linear(weight.T, self.weight(width) if bias else None)

    def embed(self, tokens: Tensor, vocabulary: int, width: int) -> Tensor:
        return self.weight(vocabulary, width)[tokens]

    def convolve(
        self, x: Tensor, width: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1
    ) -> Tensor:
        """A window that is as long as its stride makes patches, and any other is padded."""
        weight = self.weight(width, int(x.shape[1]) // groups, *[size] * (x.ndim - 2))
        padding = 0 if size == stride else size // 2 * dilation
        return x.conv2d(weight, self.weight(width), groups, stride, dilation, padding)

    def enlarge(self, x: Tensor, width: int, size: int, stride: int) -> Tensor:
        weight = self.weight(int(x.shape[1]), width, *[size] * (x.ndim - 2))
        return x.conv_transpose2d(
            weight, self.weight(width), stride=stride, padding=(size - stride) // 2
        )

    def batch_norm(self, x: Tensor) -> Tensor:
        """For inference it is folded into the convolution before it, as exporters do."""
        scale, shift = self.weight(int(x.shape[1])), self.weight(int(x.shape[1]))
        if not self.training:
            return x
        wide, others = x.float(), (0, *range(2, x.ndim))
        spread = (wide.var(others, correction=0) + 1e-5).rsqrt()
        return wide.batchnorm(scale, shift, wide.mean(others), spread).cast(x.dtype)

    def layer_norm(self, x: Tensor) -> Tensor:
        width = int(x.shape[-1])
        return x.float().layernorm().cast(x.dtype) * self.weight(width) + self.weight(width)

    def rms_norm(self, x: Tensor) -> Tensor:
        spread = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (x.float() * spread).cast(x.dtype) * self.weight(int(x.shape[-1]))

    def group_norm(self, x: Tensor, groups: int) -> Tensor:
        normal = x.reshape(x.shape[0], groups, -1).float().layernorm().cast(x.dtype)
        scale = self.weight(int(x.shape[1])).reshape(-1, *[1] * (x.ndim - 2))
        return normal.reshape(x.shape) * scale

    def unit(
        self, x: Tensor, width: int, size: int, activation: Activation = Tensor.relu, **options: int
    ) -> Tensor:
        return activation(self.batch_norm(self.convolve(x, width, size, **options)))

    def excite(self, x: Tensor, width: int) -> Tensor:
        squeezed = self.convolve(x.mean((2, 3), keepdim=True), width, 1).silu()
        return x * self.convolve(squeezed, int(x.shape[1]), 1).sigmoid()

    def bottleneck(self, x: Tensor, inner: int, width: int, **options: Any) -> Tensor:
        y = self.unit(self.unit(self.unit(x, inner, 1), inner, 3, **options), width, 1, linear)
        if y.shape != x.shape:
            x = self.unit(x, width, 1, linear, stride=options.get("stride", 1))
        return (x + y).relu()

    def inverted(
        self, x: Tensor, inner: int, size: int, activation: Activation, squeezed: int = 0
    ) -> Tensor:
        y = self.unit(self.unit(x, inner, 1, activation), inner, size, activation, groups=inner)
        return x + self.unit(
            self.excite(y, squeezed) if squeezed else y, int(x.shape[1]), 1, linear
        )

    def attend(
        self,
        x: Tensor,
        heads: int,
        context: Tensor | None = None,
        key_heads: int = 0,
        causal: bool = False,
        bias: Tensor | None = None,
    ) -> Tensor:
        width = int(x.shape[-1])

        def heads_of(source: Tensor, count: int) -> Tensor:
            flat = self.dense(source, width // heads * count)
            return flat.reshape(*source.shape[:2], count, -1).transpose(1, 2)

        query = heads_of(x, heads)
        key, value = (heads_of(x if context is None else context, key_heads or heads) for _ in "kv")
        mixed = query.scaled_dot_product_attention(
            key, value, bias, is_causal=causal, enable_gqa=bool(key_heads)
        )
        return self.dense(mixed.transpose(1, 2).reshape(x.shape), width)

    def widen(self, x: Tensor, inner: int, activation: Activation = Tensor.gelu) -> Tensor:
        return self.dense(activation(self.dense(x, inner)), int(x.shape[-1]))

    def classify(self, x: Tensor, classes: int) -> Tensor:
        """Scores for inference, and their loss for training."""
        scores = self.dense(x, classes)
        labels = self.tokens(classes, *map(int, x.shape[:-1]))
        return scores.float().sparse_categorical_crossentropy(labels) if self.training else scores
