"""Turns an answer's tokens into pieces of text as they come, up to a stop string."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tokenizers.decoders import DecodeStream

from uopd.library import UopdError
from uopd.llm.engine import Engine, Job, Sampling
from uopd.llm.vocabulary import Vocabulary


class Answer(Job):
    """Iterating over it runs the model. Afterwards it knows its length, and why it ended."""

    def __init__(
        self,
        engine: Engine,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        sampling: Sampling,
        most: int | None = None,
        stops: Sequence[str] = (),
    ) -> None:
        if not prompt:
            raise UopdError("the prompt is empty")
        if len(prompt) >= engine.context:
            raise UopdError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in the context of "
                f"{engine.context}; shorten it, or start with a larger --context"
            )
        room = engine.context - len(prompt)
        self.engine, self.tokenizer, self.prompt = engine, vocabulary.tokenizer, prompt
        self.sampling, self.most, self.stops = sampling, min(most or room, room), stops
        self.length = 0  # in tokens
        self.is_whole = False  # whether the model or a stop string ended it, and not a limit

    def __iter__(self) -> Iterator[str]:
        """Holds back what may be the start of a stop string."""
        held = ""
        for piece in self.pieces():
            if self.is_whole:
                continue
            held += piece
            if found := [at for stop in self.stops if (at := held.find(stop)) >= 0]:
                held, self.is_whole, self.is_cancelled = held[: min(found)], True, True
            elif sure := len(held) - max((overlap(held, s) for s in self.stops), default=0):
                yield held[:sure]
                held = held[sure:]
        if held:
            yield held

    def pieces(self) -> Iterator[str]:
        """A character that lies in several tokens comes with the last of them."""
        decoder, waiting = DecodeStream(skip_special_tokens=True), []
        has_ended = False
        for token in self.engine.generate(self.prompt, self.most, self.sampling, self):
            self.length += 1
            if has_ended := token in self.engine.ends:
                continue
            waiting.append(token)
            if piece := decoder.step(self.tokenizer, token):
                waiting.clear()
                yield piece
        yield self.tokenizer.decode(waiting)
        self.is_whole |= has_ended


def overlap(text: str, stop: str) -> int:
    """Returns the length of the longest end of the text with which `stop` begins."""
    lengths = range(min(len(text), len(stop) - 1), 0, -1)
    return next((length for length in lengths if text.endswith(stop[:length])), 0)
