"""Turns text and chats into tokens, with the tokenizer and the template of a GGUF file."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from uopd.library import UopdError

Message = Mapping[str, str]

CONTROL, USER_DEFINED = 3, 4  # GGUF's types of token that are matched whole
ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>"  # in any file
BREAK = "\ufdd0"  # no character: it keeps a message's text from matching a control token


class Split(NamedTuple):
    """How text is cut into words, within which tokens are merged."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # that are tokens, whatever the merges would make of them
    starts_with_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # to Unicode's NFC, first


ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join((ENDINGS, LEAD + r"\p{L}+", r"\p{N}{1,3}", SIGNS, SPACES))
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


def cased_words(excluded: str = "", ending: str = "") -> str:
    """Matches a word that ends where its letters go from small to capital."""
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]" for case in CASES)
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


CASES = r"\p{Lu}\p{Lt}", r"\p{Ll}"
TEKKEN = "|".join((cased_words(), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES))
KIMI_WORDS = cased_words(r"&&[^\p{Han}]", ENDINGS + "?")
KIMI = "|".join((r"\p{Han}+", KIMI_WORDS, r"\p{N}{1,3}", SIGNS, SPACES))

SPLITS = {
    "gpt-2": Split((GPT2,)),
    "olmo": Split((GPT2,), composes=True),
    "smollm": Split((r"\p{N}", GPT2)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), Split((LLAMA3,), True, True)),
    "glm4": Split((LLAMA3,), True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Split((QWEN2,), composes=True)),
    "qwen35": Split((QWEN35,), composes=True),
    "tekken": Split((TEKKEN,), True, True),
    "kimi-k2": Split((KIMI,), True),
}


class Conventions(NamedTuple):
    template: str | None
    bos: int | None
    eos: int | None
    starts_with_bos: bool
    ends: list[int]  # the tokens that end an answer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, conventions: Conventions) -> None:
        self.tokenizer, self.conventions = tokenizer, conventions

    @staticmethod
    def of_gguf(settings: Mapping[str, Any]) -> Vocabulary:
        own = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
        try:
            tokenizer = tokenizer_of(own)
        except Exception as error:  # which is all that the library raises
            raise UopdError(f"its vocabulary is damaged: {error!r}") from error
        ends = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        ends += map(tokenizer.token_to_id, ENDS)
        conventions = Conventions(
            settings.get("tokenizer.chat_template"),
            own.get("bos_token_id"),
            own.get("eos_token_id"),
            own.get("add_bos_token", SPLITS[own["pre"]].starts_with_bos),
            sorted({token for token in ends if token is not None}),
        )
        return Vocabulary(tokenizer, conventions)

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        (folder / "conventions.json").write_text(json.dumps(self.conventions))

    @staticmethod
    def load(folder: Path) -> Vocabulary:
        conventions = Conventions(*json.loads((folder / "conventions.json").read_bytes()))
        return Vocabulary(Tokenizer.from_file(str(folder / "tokenizer.json")), conventions)

    def encode(self, text: str) -> list[int]:
        """Control tokens in the text count as such."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UopdError(f"the text is not Unicode: {error}") from error
        tokens: list[int] = self.tokenizer.encode_batch_fast([text])[0].ids  # without the GIL
        _, bos, _, starts_with_bos, _ = self.conventions
        return (
            [bos, *tokens]
            if starts_with_bos and bos is not None and tokens[:1] != [bos]
            else tokens
        )

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Gives the prompt for the assistant's next message. What the messages say stays text."""
        if self.conventions.template is None:
            raise UopdError("the model's file has no chat template, so it can only continue a text")
        escaped = [{**each, "content": self.escaped(each["content"])} for each in messages]
        bos, eos = (
            "" if token is None else self.tokenizer.id_to_token(token)
            for token in (self.conventions.bos, self.conventions.eos)
        )
        try:
            text = template_of(self.conventions.template).render(
                messages=escaped, add_generation_prompt=True, bos_token=bos, eos_token=eos
            )
        except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
            raise UopdError(f"the model's chat template refuses this chat: {error}") from error
        return self.encode(text)

    def escaped(self, text: str) -> str:
        return self.control_tokens.sub(lambda found: BREAK.join(found[0]), text)

    @functools.cached_property
    def control_tokens(self) -> re.Pattern[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(each.content) for each in added if each.special))


def tokenizer_of(own: Mapping[str, Any]) -> Tokenizer:
    split, tokens = SPLITS[own["pre"]], own["tokens"]
    numbers = {token: number for number, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=split.takes_whole_words))
    composing = [normalizers.NFC()] if split.composes else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *composing])
    cutting = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cutting, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == CONTROL, normalized=False)
            for token, kind in zip(tokens, own["token_type"], strict=True)
            if kind in (CONTROL, USER_DEFINED)
        ]
    )
    return tokenizer


@functools.cache
def template_of(source: str) -> jinja2.Template:
    """Gives it what Hugging Face's templates count on."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(
        source, {"raise_exception": refuse, "strftime_now": time.strftime}
    )
