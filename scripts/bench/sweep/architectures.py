"""Excerpts of public architectures: one block of each kind, at its published widths.

Each yields the outputs of its excerpts, which start from inputs of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tinygrad import Tensor

from scripts.bench.sweep.layers import Layers, linear

Outputs = Iterator[Tensor]
Architecture = Callable[[Layers], Outputs]
ARCHITECTURES: dict[str, Architecture] = {}


def architecture(function: Architecture) -> Architecture:
    ARCHITECTURES[function.__name__] = function
    return function


def max_pool(x: Tensor, size: int, stride: int, padding: int = 0) -> Tensor:
    pooled = x.max_pool2d((size, size), stride, padding=padding)
    assert isinstance(pooled, Tensor)
    return pooled


@architecture
def alexnet(net: Layers) -> Outputs:
    yield max_pool(net.convolve(net.image(32, 224), 64, 11, stride=4).relu(), 3, 2)
    yield net.dense(max_pool(net.input(32, 256, 13, 13), 3, 2).flatten(1), 4096).relu()


@architecture
def vgg16(net: Layers) -> Outputs:
    yield max_pool(net.convolve(net.convolve(net.image(8, 224), 64, 3).relu(), 64, 3).relu(), 2, 2)
    yield net.convolve(net.input(8, 512, 14, 14), 512, 3).relu()


@architecture
def resnet50(net: Layers) -> Outputs:
    yield max_pool(net.unit(net.image(32, 224), 64, 7, stride=2), 3, 2, padding=1)
    last = net.bottleneck(net.input(32, 1024, 14, 14), 512, 2048, stride=2)
    yield net.classify(last.mean((2, 3)), 1000)


@architecture
def resnext50(net: Layers) -> Outputs:
    yield net.bottleneck(net.input(32, 512, 28, 28), 256, 512, groups=32)


@architecture
def densenet121(net: Layers) -> Outputs:
    x = net.input(32, 224, 56, 56)
    x = x.cat(net.convolve(net.unit(net.batch_norm(x).relu(), 128, 1), 32, 3), dim=1)
    yield net.convolve(x.relu(), 128, 1).avg_pool2d()


@architecture
def googlenet(net: Layers) -> Outputs:
    x = net.input(32, 192, 28, 28)
    near, far = (net.convolve(x, width, 1).relu() for width in (96, 16))
    pooled = net.convolve(max_pool(x, 3, 1, padding=1), 32, 1)
    yield Tensor.cat(net.convolve(near, 128, 3), net.convolve(far, 32, 5), pooled, dim=1).relu()


@architecture
def mobilenet_v2(net: Layers) -> Outputs:
    yield net.inverted(net.input(32, 24, 56, 56), 144, 3, Tensor.relu6)


@architecture
def mobilenet_v3(net: Layers) -> Outputs:
    yield net.inverted(net.input(1, 112, 14, 14), 672, 3, Tensor.hardswish, squeezed=168)


@architecture
def efficientnet_b0(net: Layers) -> Outputs:
    yield net.inverted(net.input(32, 40, 28, 28), 240, 5, Tensor.silu, squeezed=10)


@architecture
def shufflenet_v2(net: Layers) -> Outputs:
    kept, x = net.input(32, 116, 28, 28).chunk(2, dim=1)
    x = net.unit(net.unit(net.unit(x, 58, 1), 58, 3, linear, groups=58), 58, 1)
    yield kept.stack(x, dim=2).flatten(1, 2)


@architecture
def convnext_tiny(net: Layers) -> Outputs:
    x = net.input(32, 192, 28, 28)
    y = net.layer_norm(net.convolve(x, 192, 7, groups=192).permute(0, 2, 3, 1))
    yield x + (net.widen(y, 768) * net.weight(192)).permute(0, 3, 1, 2)
    yield net.classify(net.layer_norm(net.input(32, 768, 7, 7).mean((2, 3))), 1000)


@architecture
def unet(net: Layers) -> Outputs:
    x = net.enlarge(net.input(4, 256, 64, 64), 128, 2, 2).cat(net.input(4, 128, 128, 128), dim=1)
    yield net.convolve(net.convolve(x, 128, 3).relu(), 2, 1).softmax(1)


@architecture
def deeplab_v3(net: Layers) -> Outputs:
    x = net.unit(net.input(4, 2048, 33, 33), 256, 3, dilation=12)
    yield net.convolve(x, 21, 1).interpolate((513, 513))


@architecture
def yolo_v8(net: Layers) -> Outputs:
    pools = [net.unit(net.input(8, 512, 20, 20), 256, 1, Tensor.silu)]
    for _ in range(3):
        pools.append(max_pool(pools[-1], 5, 1, padding=2))
    x = net.convolve(Tensor.cat(*pools, dim=1), 512, 1).silu()
    yield x.interpolate((40, 40), mode="nearest")


@architecture
def dcgan(net: Layers) -> Outputs:
    x = net.batch_norm(net.enlarge(net.input(128, 128, 16, 16), 64, 4, 2)).relu()
    yield net.enlarge(x, 3, 4, 2).tanh()


@architecture
def stable_diffusion(net: Layers) -> Outputs:
    x = net.input(2, 640, 32, 32)
    x = (x + net.convolve(net.group_norm(x, 32).silu(), 640, 3)).flatten(2).transpose(1, 2)
    yield x + net.attend(net.layer_norm(x), 8, context=net.input(2, 77, 768))


@architecture
def vit_base(net: Layers) -> Outputs:
    x = net.convolve(net.image(32, 224), 768, 16, stride=16).flatten(2).transpose(1, 2)
    x = x + net.weight(196, 768)
    yield net.classify((x + net.widen(net.layer_norm(x), 3072)).mean(1), 1000)


@architecture
def swin_tiny(net: Layers) -> Outputs:
    x = net.layer_norm(net.input(32, 28, 28, 192)).roll((-3, -3), (1, 2))
    windows = x.reshape(-1, 4, 7, 4, 7, 192).transpose(2, 3).reshape(-1, 49, 192)
    yield net.attend(windows, 6, bias=net.weight(6, 49, 49))


@architecture
def mlp_mixer(net: Layers) -> Outputs:
    x = net.input(32, 196, 768)
    yield x + net.widen(net.layer_norm(x).transpose(1, 2), 384).transpose(1, 2)


@architecture
def bert_base(net: Layers) -> Outputs:
    x = net.layer_norm(net.embed(net.tokens(30522, 8, 384), 30522, 768) + net.weight(384, 768))
    yield net.layer_norm(x + net.attend(x, 12))


@architecture
def gpt2(net: Layers) -> Outputs:
    x = net.input(4, 1024, 768)
    yield x + net.attend(net.layer_norm(x), 12, causal=True)
    yield net.classify(net.layer_norm(net.input(4, 256, 768)), 50257)


@architecture
def llama_1b(net: Layers) -> Outputs:
    x = net.input(1, 512, 2048)
    x = x + net.attend(net.rms_norm(x), 32, key_heads=8, causal=True)
    y = net.rms_norm(x)
    gate, up = (net.dense(y, 8192, bias=False) for _ in range(2))
    yield x + net.dense(gate.silu() * up, 2048, bias=False)


@architecture
def whisper_small(net: Layers) -> Outputs:
    x = net.convolve(net.convolve(net.input(1, 80, 3000), 768, 3).gelu(), 768, 3, stride=2).gelu()
    yield net.layer_norm(x.transpose(1, 2))


@architecture
def hifi_gan(net: Layers) -> Outputs:
    x = net.enlarge(net.input(1, 256, 2048).leaky_relu(0.1), 128, 16, 8)
    yield x + net.convolve(x.leaky_relu(0.1), 128, 7, dilation=3)


@architecture
def dlrm(net: Layers) -> Outputs:
    rows = net.embed(net.tokens(20000, 512, 26), 20000, 128)
    features = rows.cat(net.dense(net.input(512, 13), 128).relu().unsqueeze(1), dim=1)
    yield net.dense((features @ features.transpose(1, 2)).flatten(1), 1024).relu()
