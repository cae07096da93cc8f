"""Chats with the language model in a GGUF file, or serves it with OpenAI's API."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uopd.library import Session, UopdError
from uopd.llm.chat import Chat, note
from uopd.llm.engine import Engine, Sampling
from uopd.llm.prepared import prepared
from uopd.llm.settings import MODEL_FILE, USUAL_CONTEXT, Settings
from uopd.llm.vocabulary import Vocabulary
from uopd.progress import waiting
from uopd.resident import load_shared

CHATTING = "prompt", "system", "temperature", "top_p", "seed", "max_tokens"
SERVING = "host", "port", "api_key"


def within(kind: Callable[[str], float], least: int, most: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, found {text}")
        return value

    return number


def parser_of() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m uopd.llm", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="MODEL.gguf")
    longest = f"the most tokens in a chat ({USUAL_CONTEXT}, or the model's own if fewer)"
    add("--context", type=within(int, 16, 1 << 22), metavar="N", help=longest)
    add(
        "--together",
        type=within(int, 1, 256),
        metavar="N",
        help="clients in a run (64; 8 on a CPU)",
    )
    add("--float32", action="store_true", help="on a GPU, do not round activations to half")

    add = parser.add_argument_group("to chat").add_argument
    add("--prompt", metavar="TEXT", help="answer this, and end; otherwise each line of input")
    add("--system", metavar="TEXT", help="the first message")
    add("--temperature", type=within(float, 0, 2), metavar="T", help="(0: the likeliest token)")
    add("--top-p", type=within(float, 0, 1), metavar="P", help="(1)")
    add("--seed", type=within(int, 0, 2**32 - 1), metavar="N")
    add("--max-tokens", type=within(int, 1, 2**31), metavar="N", help="of each answer")

    add = parser.add_argument_group("to serve").add_argument
    add("--serve", action="store_true")
    add("--host", help="(127.0.0.1); any that is not loopback needs a key")
    add("--port", type=within(int, 0, 65535), help="(8000)")
    add("--api-key", metavar="KEY", help="that clients must give ($UOPD_API_KEY)")
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = parser_of()
    options = parser.parse_args(arguments)
    for name in CHATTING if options.serve else SERVING:
        if getattr(options, name) is not None:
            flag = "--" + name.replace("_", "-")
            parser.error(f"{flag} {'does not go with' if options.serve else 'needs'} --serve")
    if not options.path.is_file():
        parser.error(f"there is no file {options.path}")
    if options.serve:
        from uopd.llm.server import is_loopback

        options.host = "127.0.0.1" if options.host is None else options.host
        options.api_key = options.api_key or os.environ.get("UOPD_API_KEY")
        if not (options.api_key or is_loopback(options.host)):
            parser.error(f'other machines can reach --host "{options.host}", so give an --api-key')
    return options


def start(options: argparse.Namespace) -> tuple[Engine, Vocabulary, Settings]:
    """Attaches to the file's model, and first prepares and loads it if need be."""
    with Session() as session, ThreadPoolExecutor(1) as thread:
        device, path = session.device, options.path.resolve()
        settings = Settings.suiting(device, options.context, options.together, options.float32)
        try:
            folder = prepared(path, settings, device)
        except UopdError as error:
            raise UopdError(f"{options.path}: {error}", error.status) from error
        attach = functools.partial(load_shared, folder / MODEL_FILE, external=path)
        with waiting(f"loading {path.name}"):
            reading = thread.submit(Vocabulary.load, folder)
            blank, vocabulary = attach(), reading.result()
    return Engine(blank, attach, vocabulary.conventions.ends), vocabulary, settings


def run(options: argparse.Namespace) -> None:
    engine, vocabulary, settings = start(options)
    if options.serve:
        import asyncio

        from uopd.llm.server import Server

        server = Server(engine, vocabulary, options.path.stem, settings.together, options.api_key)
        asyncio.run(server.run(options.host, 8000 if options.port is None else options.port))
        return
    top_p = 1 if options.top_p is None else options.top_p
    sampling = Sampling(options.temperature or 0, top_p, options.seed)
    chat = Chat(engine, vocabulary, options.system, sampling, options.max_tokens)
    if options.prompt is None:
        chat.hold()
    else:
        chat.answer_once(options.prompt)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    try:
        run(options)
    except (UopdError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
