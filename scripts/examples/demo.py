"""Streams text from a pretrained language model, choosing the likeliest token each time.

On uopd the model is frozen, and one request runs the whole loop on the device. With another DEV it
runs as a plain tinygrad script, and gives the same tokens.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tinygrad import Device, Tensor, UOp, nn
from tinygrad.helpers import DEV
from tokenizers import Tokenizer

import uopd
from scripts.examples.llm import Transformer, llama
from uopd.backend.connection import connection_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
CONTEXT = 512

# Parts of the published weights' names, and what tinygrad calls them.
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def in_half_precision(stored: Tensor) -> Tensor:
    """From bfloat16, by its bits: on DEV=CPU a clang older than 15 has no such type."""
    bits = stored.bitcast("uint16").to(Device.DEFAULT)
    return (bits.cast("uint32") << 16).bitcast("float32").half()


def load_model() -> tuple[Transformer, int]:
    """The model, and the token with which it ends an answer."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    model = llama(*(config[key] for key in SHAPE), context=CONTEXT, rope_theta=config["rope_theta"])
    weights = nn.state.get_state_dict(model)
    for name, stored in nn.state.safe_load(hf_hub_download(MODEL, "model.safetensors")).items():
        for published, ours in NAMES.items():
            name = name.replace(published, ours)
        weights[name].replace(in_half_precision(stored)).realize()
    model.output.weight = model.token_embd.weight
    return model, config["eos_token_id"]


def generate_frozen(model: Transformer, prompt: list[int], count: int, end: int) -> Iterator[int]:
    temperature = Tensor([0.0]).realize()
    step = uopd.freeze(
        lambda token, position: model.forward(token, position, temperature),
        token=Tensor([[prompt[0]]]),
        position=UOp.variable("position", 0, CONTEXT - 1).bind(0),
    )
    *earlier, last = np.array(prompt, np.int32).reshape(-1, 1, 1)
    for position, token in enumerate(earlier):
        step(token=token, position=position)
    for token in step.loop(
        count,
        inputs={"token": last, "position": len(earlier)},
        feed={"token": "out"},
        advance={"position": 1},
        stop={"out": [end]},
    ):
        yield token.item()


def stream(tokens: Iterator[int], tokenizer: Tokenizer, as_numbers: bool) -> None:
    answer: list[int] = []
    shown, times = "", []
    for token in tokens:
        times.append(time.perf_counter())
        answer.append(token)
        text = " ".join(map(str, answer)) if as_numbers else tokenizer.decode(answer)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may span tokens
            print(text[len(shown) :], end="", flush=True)
            shown = text
    print(flush=True)
    if len(times) > 1:
        note(f"\n{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--numbers", action="store_true", help="print tokens as their numbers")
    options = parser.parse_args()
    DEV.value = os.environ.get("DEV") or "UOPD"

    note(f"Fetching {MODEL} (270 MB, the first time only)")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = list(tokenizer.encode(CHAT.format(options.prompt)).ids)
    if not 1 <= options.tokens <= CONTEXT - len(prompt):
        parser.error(f"the prompt has {len(prompt)} tokens, and {CONTEXT} fit with the answer")
    model, end = load_model()

    if Device.DEFAULT == "UOPD":
        note(f"Running on uopd: {connection_of(Device.DEFAULT).session.device.name}")
        tokens = generate_frozen(model, prompt, options.tokens, end)
    else:
        tokens = itertools.islice(model.generate(prompt), options.tokens)
    note(f"\n> {options.prompt}")
    stream(itertools.takewhile(end.__ne__, tokens), tokenizer, options.numbers)


if __name__ == "__main__":
    try:
        main()
    except (OSError, uopd.UopdError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
