"""Turns a GGUF file into a resident model, and chats from it.

    python -m scripts.examples.chat prepare model.gguf llm.json
    uopd load llm llm.json
    python -m scripts.examples.chat talk llm model.gguf

Only the first step runs the model through tinygrad. Any number of processes can then talk at once:
they share the weights, and each has its own cache of keys and values.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import uopd


def prepare(source: str, target: str, context: int, chunk: int, together: int | None) -> None:
    from tinygrad import Context, Tensor, UOp
    from tinygrad.llm.model import Transformer

    with Context(DEV="UOPD"):
        model, cold = Transformer.from_gguf(source, context)[0], Tensor([0.0]).realize()
        position = UOp.variable("position", 0, model.max_context - 1).bind(0)
        prompt = uopd.freeze(
            lambda tokens, count, at: model.forward(tokens[:, :count].contiguous(), at, cold),
            tokens=np.zeros((1, chunk), np.int32),
            count=UOp.variable("count", 1, chunk).bind(chunk),
            at=position,
        )
        token = uopd.freeze(
            lambda token, at: model.forward(token, at, cold),
            token=np.zeros((1, 1), np.int32),
            at=position,
        )
        if together:
            token.together(together)
        uopd.bundle(prompt=prompt, token=token).save(target)


def generate(
    model: uopd.Frozen, prompt: Sequence[int], start: int, ends: list[int]
) -> Iterator[int]:
    """The likeliest answer, up to one of the `ends`. The cache has the tokens before `start`."""
    chunk, context = model["prompt"].inputs["tokens"].shape[1], model["token"].inputs["at"].range
    if not (context and start < len(prompt) < context.stop):
        raise uopd.UopdError(f"a chat of {len(prompt)} tokens does not fit the model's context")
    for at in range(start, len(prompt), chunk):
        part = np.array(prompt[at : at + chunk], np.int32)
        token = model["prompt"](tokens=[np.resize(part, chunk)], count=len(part), at=at)
    yield token.item()
    if token.item() not in ends:
        ways: dict[str, Any] = {
            "feed": {"token": "out"},
            "advance": {"at": 1},
            "stop": {"out": ends},
        }
        first = {"token": token, "at": len(prompt)}
        rounds = model["token"].loop(context.stop - len(prompt), inputs=first, **ways)
        yield from (each.item() for each in rounds)


def talk(name: str, source: str) -> None:
    """Takes a line at a time. Of the GGUF file it reads only the words."""
    import gguf
    from tinygrad.llm.cli import FallbackTemplate, SimpleTokenizer

    model, fields = uopd.attach(name), gguf.GGUFReader(source).fields
    words = SimpleTokenizer.from_gguf_kv({key: field.contents() for key, field in fields.items()})
    ends, messages, seen = (
        [n for n in (words.eos_id, words.eot_id) if n is not None],
        [],
        list[int](),
    )
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = words.encode(FallbackTemplate(words).render(messages))
        same = (at for at, pair in enumerate(zip(seen, prompt, strict=False)) if len({*pair}) > 1)
        decode, reply = words.stream_decoder(), []
        for token in generate(model, prompt, next(same, min(len(seen), len(prompt) - 1)), ends):
            if token not in ends:
                reply.append(token)
                print(decode(token), end="", flush=True)
        print(decode())
        messages.append({"role": "assistant", "content": words.decode(reply)})
        seen = prompt + reply[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    preparing, talking = map(commands.add_parser, ("prepare", "talk"))
    preparing.add_argument("source", metavar="MODEL.gguf")
    preparing.add_argument("target", metavar="MODEL.json")
    preparing.add_argument("--context", type=int, default=4096, help="the most tokens in a chat")
    preparing.add_argument("--chunk", type=int, default=64, help="tokens of a prompt at a time")
    preparing.add_argument("--together", type=int, metavar="N", help="talkers that share a run")
    preparing.set_defaults(command=prepare)
    talking.add_argument("name", help="of the resident model")
    talking.add_argument("source", metavar="MODEL.gguf")
    talking.set_defaults(command=talk)
    options = vars(parser.parse_args())
    try:
        options.pop("command")(**options)
    except (OSError, ValueError, uopd.UopdError) as error:
        sys.exit(f"chat: {error}")


if __name__ == "__main__":
    main()
