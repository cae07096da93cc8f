"""Builds each model whose start is timed, and gives its step, which reads a number back."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable

from tinygrad import Context, Tensor, TinyJit, UOp, nn
from tinygrad.helpers import ALLOW_TF32

import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts.bench.models.names import CONTEXT

Step = Callable[[], object]
PROMPT_TOKENS, DEPTH = 70, 64


def step_of(name: str, checkout: str | None) -> Step:
    Tensor.manual_seed(0)
    if name.endswith(".gguf"):
        return next_token(name)
    if name.endswith(".onnx"):
        return inference(name)
    sys.path.append(str(checkout))  # last, so that tinygrad itself is still the installed one
    return {"resnet50train": resnet_training, "sdunet": denoising}[name]()


def next_token(path: str) -> Step:
    """tinygrad's LLM app reads a prompt and begins its answer. The step is one more token."""
    from tinygrad.llm.model import Transformer

    model = Transformer.from_gguf(path, CONTEXT)[0]
    list(itertools.islice(model.generate(list(range(1, PROMPT_TOKENS + 1))), 4))
    position = UOp.variable("start_pos", 0, CONTEXT - 1).bind(DEPTH)
    token, temperature = Tensor([[7]]).realize(), Tensor([0.0]).realize()
    return lambda: model(token, position, temperature).item()


def inference(path: str) -> Step:
    """Inputs are zeros, and a size that the file leaves open is 1."""
    from tinygrad.nn.onnx import OnnxRunner

    runner, inputs = OnnxRunner(path), {}
    for name, port in runner.graph_inputs.items():
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        inputs[name] = Tensor.zeros(shape, dtype=port.dtype).contiguous().realize()

    def compute(**inputs: Tensor) -> Tensor:
        first, *rest = (each.contiguous() for each in runner(inputs).values())
        corner: Tensor = first.realize(*rest).flatten()[:8]
        return corner.float().sum().realize()

    jit = TinyJit(compute)
    return lambda: jit(**inputs).item()


def resnet_training() -> Step:
    """ResNet-50 learns from 64 images, by SGD with momentum, in TF32."""
    from extra.models.resnet import ResNet

    ALLOW_TF32.value = 1
    model = ResNet(50, 1000)
    images, labels = (
        Tensor.randn(64, 3, 224, 224).realize(),
        Tensor.randint(64, high=1000).realize(),
    )
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=1e-3, momentum=0.9)

    def learn() -> Tensor:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss: Tensor = model(images).sparse_categorical_crossentropy(labels).backward()
            return loss.realize(*optimizer.schedule_step())

    jit = TinyJit(learn)
    return lambda: jit().item()


def denoising() -> Step:
    """Stable Diffusion 1.5's U-Net takes a guided step on a picture of 512 by 512, in half."""
    from extra.models.unet import UNetModel

    levels = {"attention_resolutions": [4, 2, 1], "channel_mult": [1, 2, 4, 4]}
    blocks = {"num_res_blocks": 2, "transformer_depth": [1] * 4, "n_heads": 8}
    model = UNetModel(None, in_ch=4, out_ch=4, model_ch=320, ctx_dim=768, **levels, **blocks)
    weights = [each.replace(each.half()) for each in nn.state.get_parameters(model)]
    Tensor.realize(*weights)
    latents, time, words = Tensor.randn(2, 4, 64, 64), Tensor([500.0]), Tensor.randn(2, 77, 768)
    inputs = [each.half().realize() for each in (latents, time, words)]
    jit = TinyJit(lambda: model(*inputs).float().square().mean().realize())
    return lambda: jit().item()
