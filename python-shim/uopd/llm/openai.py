"""Reads the requests of OpenAI's API for completions and chats, and writes its replies."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from uopd.library import UopdError
from uopd.llm.answers import Answer
from uopd.llm.engine import Sampling
from uopd.llm.vocabulary import Message, Vocabulary

Json = dict[str, Any]

MOST_STOPS, LONGEST_STOP, MOST_MESSAGES = 16, 256, 4096
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
HONOURED = "model", "user", "temperature", "top_p", "seed", "stop", "stream", "stream_options"
# Clients often send these, with values that ask for nothing.
IDLE = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "store": False,
    "tools": [],
    "response_format": {"type": "text"},
}


class ParameterError(UopdError):
    def __init__(self, parameter: str, complaint: str) -> None:
        super().__init__(f"{parameter[:80]}: {complaint}")
        self.parameter = parameter[:80]


class Request(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    most: int | None
    stops: list[str]
    streams: bool
    streams_usage: bool


def request_of(body: Any, is_chat: bool, vocabulary: Vocabulary) -> Request:
    """Raises UopdError for anything that it would not honour. A null counts as absent."""
    if not isinstance(body, dict):
        raise UopdError("the request must be a JSON object")
    body = {key: value for key, value in body.items() if value is not None}
    own = ("messages", "max_completion_tokens") if is_chat else ("prompt",)
    for key in body.keys() - {*HONOURED, *own, "max_tokens"}:
        is_idle = body[key] == IDLE.get(key) and (key != "logprobs" or body[key] is False)
        if not is_idle:
            raise ParameterError(key, "this server does not honour it")
    seed = number(body, "seed", -(2**63), 2**64, whole=True)
    sampling = Sampling(
        number(body, "temperature", 0, 2, 1),
        number(body, "top_p", 0, 1, 1),
        None if seed is None else seed % 2**32,
    )
    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    most = number(body, limit, 1, 2**31, None if is_chat else 16, whole=True)
    options = body.get("stream_options", {})
    if not isinstance(options, dict) or options.keys() - {"include_usage"}:
        raise ParameterError("stream_options", "expected an object with only include_usage")
    prompt = chat_of(body, vocabulary) if is_chat else prompt_of(body, vocabulary)
    streaming = flag(body, "stream"), flag(options, "include_usage")
    return Request(prompt, sampling, most, stops_of(body), *streaming)


def number(
    body: Json, key: str, least: int, most: int, default: int | None = None, whole: bool = False
) -> Any:
    if key not in body:
        return default
    if type(body[key]) not in ((int,) if whole else (int, float)) or not least <= body[key] <= most:
        kind = "a whole number" if whole else "a number"
        raise ParameterError(key, f"expected {kind} from {least} to {most}")
    return body[key]


def flag(body: Json, key: str) -> bool:
    if not isinstance(value := body.get(key, False), bool):
        raise ParameterError(key, "expected true or false")
    return value


def stops_of(body: Json) -> list[str]:
    stops = body.get("stop", [])
    stops = stops if isinstance(stops, list) else [stops]
    fit = (isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops)
    if len(stops) > MOST_STOPS or not all(fit):
        wanted = f"up to {MOST_STOPS} strings, of 1 to {LONGEST_STOP} characters"
        raise ParameterError("stop", f"expected {wanted}")
    return stops


def prompt_of(body: Json, vocabulary: Vocabulary) -> list[int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return vocabulary.encode(prompt)
    tokens = range(vocabulary.tokenizer.get_vocab_size(with_added_tokens=False))
    if isinstance(prompt, list) and all(type(each) is int and each in tokens for each in prompt):
        return prompt
    raise ParameterError("prompt", f"expected one string, or a list of tokens below {tokens.stop}")


def chat_of(body: Json, vocabulary: Vocabulary) -> list[int]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= MOST_MESSAGES:
        raise ParameterError("messages", f"expected a list of 1 to {MOST_MESSAGES}")
    return vocabulary.encode_chat([message_of(*each) for each in enumerate(messages)])


def message_of(place: int, message: Any) -> Message:
    where = f"messages[{place}]"
    if not isinstance(message, dict) or message.get("role") not in list(ROLES):
        raise ParameterError(where, f"expected an object whose role is one of {', '.join(ROLES)}")
    for key in message.keys() - {"role", "content"}:
        if message[key]:
            raise ParameterError(f"{where}.{key}", "this server does not honour it")
    content = message.get("content")
    if isinstance(content, list) and all(map(is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ParameterError(f"{where}.content", "expected a string, or a list of text parts")
    return {"role": ROLES[message["role"]], "content": content}


def is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


class Reply:
    """Writes an answer, whole or as the chunks of a stream."""

    def __init__(self, model: str, is_chat: bool, answer: Answer) -> None:
        self.is_chat, self.answer = is_chat, answer
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self.head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, text: str) -> Json:
        said = (
            {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        )
        kind = "chat.completion" if self.is_chat else "text_completion"
        choices = [choice(said, self.finish_reason)]
        return {**self.head, "object": kind, "choices": choices, "usage": self.usage}

    def piece(self, text: str, is_first: bool = False, is_last: bool = False) -> Json:
        delta = {"role": "assistant", "content": text} if is_first else {"content": text}
        said = {"delta": delta} if self.is_chat else {"text": text}
        return self.chunk([choice(said, self.finish_reason if is_last else None)])

    def chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.is_chat else "text_completion"
        return {**self.head, "object": kind, "choices": choices}

    @property
    def finish_reason(self) -> str:
        return "stop" if self.answer.is_whole else "length"

    @property
    def usage(self) -> Json:
        given, made = len(self.answer.prompt), self.answer.length
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": min(self.answer.reused, given)},
        }


def choice(said: Mapping[str, Any], finish_reason: str | None) -> Json:
    return {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}


def error_of(message: str, status: int, parameter: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": None}}
