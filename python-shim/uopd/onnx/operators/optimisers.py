"""The optimisers of ONNX's training domain. tinygrad's would write to their inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad.tensor import Tensor

from uopd.onnx.operators.table import operator


def _for_each_weight(
    update: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], kinds: int
) -> tuple[Tensor, ...]:
    """Inputs are all the weights, then all the gradients, and so on. Results are laid out alike."""
    count = len(inputs) // kinds
    results = [update(*inputs[number::count]) for number in range(count)]
    return tuple(tensor for kind in zip(*results, strict=True) for tensor in kind)


@operator("Adagrad")
def adagrad(
    rate: Tensor,
    steps: Tensor,
    *inputs: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient.square()
        decayed = rate / (1 + steps.cast(rate.dtype) * decay_factor)
        return x - decayed * gradient / (squares.sqrt() + epsilon), squares

    return _for_each_weight(update, inputs, 3)


@operator("Adam")
def adam(
    rate: Tensor,
    steps: Tensor,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    count = steps.cast(rate.dtype)
    corrected = (steps > 0).where(rate * (1 - beta**count).sqrt() / (1 - alpha**count), rate)

    def update(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient.square()
        x = x - corrected * mean / (squares.sqrt() + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _for_each_weight(update, inputs, 4)


@operator("Momentum")
def momentum(
    rate: Tensor,
    steps: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (steps > 0).where(beta * gradient, gradient)
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return x - rate * direction, velocity

    return _for_each_weight(update, inputs, 3)
