"""Answers a prompt, or holds a chat, on the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from uopd.library import Status, UopdError
from uopd.llm.answers import Answer
from uopd.llm.engine import Engine, Sampling
from uopd.llm.vocabulary import Message, Vocabulary
from uopd.progress import printable

ANSWERS_SHARE = 0.25  # of the context, that a chat leaves free if it can


def note(text: str) -> None:
    print(f"uopd.llm: {printable(text)}", file=sys.stderr, flush=True)


def lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line.strip()


class Chat:
    def __init__(
        self,
        engine: Engine,
        vocabulary: Vocabulary,
        system: str | None,
        sampling: Sampling,
        most: int | None,
    ) -> None:
        self.engine, self.vocabulary, self.sampling, self.most = engine, vocabulary, sampling, most
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []

    def answer_once(self, text: str) -> None:
        """A model that has no chat template continues the text."""
        if self.vocabulary.conventions.template is None and not self.system:
            self.show(self.vocabulary.encode(text))
        else:
            self.reply(text)

    def hold(self) -> None:
        """Takes a message from each line of standard input."""
        self.vocabulary.encode_chat([*self.system, {"role": "user", "content": ""}])
        for line in lines():
            try:
                self.reply(line)
            except UopdError as error:
                if error.status is not Status.INVALID:
                    raise
                note(str(error))

    def reply(self, text: str) -> None:
        """Forgets the earliest turns, where they would leave an answer too little room."""
        turns = [*self.turns, {"role": "user", "content": text}]
        longest = self.engine.context * (1 - ANSWERS_SHARE)
        while len(prompt := self.vocabulary.encode_chat([*self.system, *turns])) > longest:
            if len(turns) == 1:
                break
            del turns[:2]
        forgotten = len(self.turns) + 1 - len(turns)
        if forgotten and len(prompt) < self.engine.context:
            note(f"the chat has outgrown its context, so {forgotten} early messages are left out")
        self.turns = [*turns, {"role": "assistant", "content": self.show(prompt)}]

    def show(self, prompt: list[int]) -> str:
        answer, pieces = Answer(self.engine, self.vocabulary, prompt, self.sampling, self.most), []
        for piece in answer:
            pieces.append(piece)
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print(flush=True)
        if not answer.is_whole and answer.length != self.most:
            note(f"the answer was cut, since the context of {self.engine.context} tokens is full")
        return "".join(pieces)
