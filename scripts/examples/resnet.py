"""Prints the five likeliest ImageNet classes of a photograph, by a pretrained ResNet-18.

It runs on uopd unless DEV names another device. With --weights and a .npy it needs no network, and
nothing but tinygrad and NumPy.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, nn
from tinygrad.helpers import DEV

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its config.json lists them; the model's own does not
SIDE, CROP = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [layer, nn.BatchNorm(outputs)]


class Block:
    """Attributes are named as in the published weights: conv1, bn1, conv2, ..."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        self.outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.depth = len(shapes)
        for n, shape in enumerate(shapes, 1):
            vars(self)[f"conv{n}"], vars(self)[f"bn{n}"] = convolution(*shape)
        reshapes = stride > 1 or inputs != self.outputs
        self.downsample = convolution(inputs, self.outputs, 1, stride) if reshapes else []

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self.depth + 1):
            y = vars(self)[f"bn{n}"](vars(self)[f"conv{n}"](y.relu() if n > 1 else y))
        return (y + x.sequential(self.downsample)).relu()


class ResNet:
    def __init__(self, blocks: tuple[int, ...] = (2, 2, 2, 2), bottleneck: bool = False) -> None:
        self.conv1, self.bn1 = convolution(3, channels := 64, 7, 2)
        for stage, count in enumerate(blocks):
            layer: list[Block] = []
            for n in range(count):
                layer.append(Block(channels, 64 << stage, 2 if stage and not n else 1, bottleneck))
                channels = layer[-1].outputs
            vars(self)[f"layer{stage + 1}"] = layer
        self.fc = nn.Linear(channels, 1000)

    def __call__(self, image: Tensor) -> Tensor:
        x: Tensor = self.bn1(self.conv1(image)).relu().max_pool2d((3, 3), stride=2, padding=1)
        for stage in range(1, 5):
            x = x.sequential(vars(self)[f"layer{stage}"])
        return self.fc(x.mean((2, 3)))


def download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def load_model(path: str) -> ResNet:
    model, stored = ResNet(), nn.state.safe_load(path)
    for name, weight in weights_of(model).items():
        if name not in stored:
            raise ValueError(f'{path} has no "{name}", so it is not a ResNet-18')
        weight.replace(stored[name].to(Device.DEFAULT).float()).realize()
    return model


def weights_of(model: ResNet) -> dict[str, Tensor]:
    return {name: weight for name, weight in nn.state.get_state_dict(model).items() if weight.ndim}


def load_image(path: str) -> Any:
    """The middle of the picture, scaled and normalised as the model was trained."""
    if path.endswith(".npy"):
        return np.load(path)
    from PIL import Image, ImageOps

    side = int(SIDE / CROP)
    square = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (side, side)))
    middle = slice((side - SIDE) // 2, (side + SIDE) // 2)
    pixels = (square[middle, middle] / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photograph", help="a picture, or a .npy from --save-input")
    add("--weights", metavar="FILE", help="safetensors to use; classes are then shown as numbers")
    add("--save-weights", metavar="FILE", help="write the weights in half precision (23 MB)")
    add("--save-input", metavar="FILE.npy", help="write the prepared picture")
    add(
        "--freeze", metavar="FILE.json", help='save a frozen model, from "image" to logits in "out"'
    )
    options = parser.parse_args()
    DEV.value = os.environ.get("DEV") or "UOPD"

    image = load_image(options.photograph)
    model = load_model(options.weights or download(MODEL, "model.safetensors"))
    names = {}
    if not options.weights:
        names = json.loads(Path(download(CLASS_NAMES, "config.json")).read_text())["id2label"]
    chances = model(Tensor(image)).softmax().numpy()[0]
    for number in np.argsort(-chances)[:5]:
        print(f"{number:3} {chances[number]:6.1%} {names.get(str(number), '')}".rstrip())

    if options.save_weights:
        halves = {name: weight.half() for name, weight in weights_of(model).items()}
        nn.state.safe_save(halves, options.save_weights)
    if options.save_input:
        np.save(options.save_input, image)
    if options.freeze:
        uopd.freeze(model, image=Tensor(image)).save(options.freeze)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, uopd.UopdError) as error:
        sys.exit(f"resnet: {error}")
