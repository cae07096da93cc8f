"""Fine-tunes GPT-2 through a saved model that has entries to train and to evaluate.

    python -m scripts.examples.finetune prepare model.safetensors gpt2.json
    python -m scripts.examples.finetune train gpt2.json tokens.npy 0 100 at100.json
    python -m scripts.examples.finetune train at100.json tokens.npy 100 200 at200.json

The weights are Hugging Face's, such as distilbert/distilgpt2's, and keep their names. Training
needs no tinygrad. The optimizer's state is saved too, so a later run goes on exactly.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np

import uopd

HEAD = 64


def loss_of(weights: dict[str, Any], text: Any) -> Any:
    """Of predicting each token from those before it."""

    def layer(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return x.layernorm() * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    words = weights["transformer.wte.weight"]
    x = words[text[:, :-1]] + weights["transformer.wpe.weight"][: text.shape[1] - 1]
    for block in (
        name.removesuffix(".ln_1.bias") for name in weights if name.endswith(".ln_1.bias")
    ):
        heads = layer(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").unflatten(2, (3, -1, HEAD))
        q, k, v = (heads[:, :, each].transpose(1, 2) for each in range(3))
        attended = q.scaled_dot_product_attention(k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + layer(attended, f"{block}.attn.c_proj")
        hidden = layer(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc").gelu()
        x = x + layer(hidden, f"{block}.mlp.c_proj")
    return (norm(x, "transformer.ln_f") @ words.T).sparse_categorical_crossentropy(text[:, 1:])


def prepare(source: str, target: str, batch: int, length: int, rate: float) -> None:
    from tinygrad import Context, Tensor, nn

    with Context(DEV="UOPD"):
        stored = sorted(
            nn.state.safe_load(source).items(),
            key=lambda item: (len(item[0].split(".")[2]), item[0]),
        )
        weights = {n: t.to("UOPD").realize() for n, t in stored if not n.endswith(".attn.bias")}
        optimizer = nn.optim.AdamW(list(weights.values()), lr=rate)

        def step(text: Tensor) -> Any:
            with Context(TRAINING=1):
                optimizer.zero_grad()
                return loss_of(weights, text).backward().realize(*optimizer.schedule_step())

        text, moments = (
            np.zeros((batch, length + 1), np.int32),
            nn.state.get_state_dict(optimizer, "adam."),
        )
        moments = {name: each for name, each in moments.items() if ".params." not in name}
        evaluate = uopd.freeze(lambda text: loss_of(weights, text), text=text)
        model = uopd.bundle(train=uopd.freeze(step, text=text), evaluate=evaluate).name(
            weights | moments
        )
        model.save(target)


def train(source: str, tokens: str, first: int, end: int, target: str) -> None:
    """Takes the steps from `first` to before `end`. The text's first batch is held out."""
    model, text = uopd.load(source), np.load(tokens).astype(np.int32)
    shape = model["train"].inputs["text"].shape
    held_out, *batches = text[: len(text) - len(text) % np.prod(shape)].reshape(-1, *shape)
    if not batches:
        raise ValueError(f"{tokens} has fewer than two batches of {shape[0]} by {shape[1]} tokens")
    for step in range(first, end):
        print(step, model["train"](text=batches[step % len(batches)]), flush=True)
    print("held out", model["evaluate"](text=held_out))
    model.save(target)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    preparing, training = map(commands.add_parser, ("prepare", "train"))
    preparing.add_argument("source", metavar="WEIGHTS.safetensors")
    preparing.add_argument("target", metavar="MODEL.json")
    preparing.add_argument("--batch", type=int, default=2)
    preparing.add_argument("--length", type=int, default=128)
    preparing.add_argument("--rate", type=float, default=5e-5)
    preparing.set_defaults(command=prepare)
    training.add_argument("source", metavar="MODEL.json")
    training.add_argument("tokens", metavar="TOKENS.npy")
    training.add_argument("first", type=int)
    training.add_argument("end", type=int)
    training.add_argument("target", metavar="TRAINED.json")
    training.set_defaults(command=train)
    options = vars(parser.parse_args())
    try:
        options.pop("command")(**options)
    except (OSError, ValueError, uopd.UopdError) as error:
        sys.exit(f"finetune: {error}")


if __name__ == "__main__":
    main()
