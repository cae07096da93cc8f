"""Gets tokens from the resident model, for any number of threads at once.

Each answer has a fork of its own. Some forks are kept afterwards, each with the tokens that it has
read, and a later prompt starts from the one that has most of it. A cache of keys and values can be
*rewound*, by writing over its end. A recurrent state cannot, so that must match to its last token.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uopd.frozen import Frozen
from uopd.library import Status, UopdError

NOT_FINITE = -1  # what the model gives in place of a token, if its logits are not finite
RECURRENT = "recurrent"  # a model that cannot be rewound has state of this name
PROMPT = "prompt "  # with its most tokens after it, the name of an entry that reads them
MOST_KEPT = 16
LEAST_REUSED = 16  # fewer tokens are read sooner than a state is kept


class Sampling(NamedTuple):
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None


class Prefix(NamedTuple):
    tokens: tuple[int, ...]
    model: Frozen  # which has read them, and may have gone on if it can be rewound


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class Engine:
    """The `blank` model has read nothing. `attach` gives another, and loads it if need be."""

    def __init__(self, blank: Frozen, attach: Callable[[], Frozen], ends: Sequence[int]) -> None:
        self.blank, self.attach, self.ends = blank, attach, ends
        self.is_recurrent = RECURRENT in blank.state
        self.lock = threading.Lock()
        self.kept: list[Prefix] = []  # the one that was used last comes last
        positions = self.blank["token"].inputs["at"].range
        assert positions is not None
        self.context = positions.stop
        self.chunks = [int(name.removeprefix(PROMPT)) for name in blank if name.startswith(PROMPT)]

    def generate(
        self, prompt: Sequence[int], most: int, sampling: Sampling, job: Job | None = None
    ) -> Generator[int, None, None]:
        """Yields up to `most` tokens, of which only the last can be an end. If the pool is full or
        the daemon has gone, it mends that once and goes on."""
        tokens, job = list(prompt), job or Job()
        for is_last_try in False, True:
            try:
                rounds = min(most - (len(tokens) - len(prompt)), self.context + 1 - len(tokens))
                yield from self.extend(tokens, rounds, sampling, job)
                return
            except UopdError as error:
                if is_last_try or error.status not in (Status.NO_MEMORY, Status.DISCONNECTED):
                    raise
            self.renew()

    def renew(self) -> None:
        with self.lock:
            self.kept.clear()
            if not self.blank.session.connected:
                self.blank = self.attach()

    def extend(self, tokens: list[int], rounds: int, sampling: Sampling, job: Job) -> Iterator[int]:
        """Appends to `tokens` each one that it yields."""
        model = self.having_read(tuple(tokens[:-1]), job)
        if job.is_cancelled:
            return
        if sampling.seed is not None:
            model.seed(sampling.seed)
        inputs = {"token": [tokens[-1:]], "at": len(tokens) - 1}
        inputs |= {"temperature": [sampling.temperature], "top_p": [sampling.top_p]}
        stop = {"out": [*self.ends, NOT_FINITE]}
        loop = model["token"].loop(
            rounds, inputs=inputs, feed={"token": "out"}, advance={"at": 1}, stop=stop
        )
        with contextlib.closing(loop):
            for result in loop:
                if (token := result.item()) == NOT_FINITE:
                    raise UopdError(
                        "the model's logits are not finite; if its activations are too large for "
                        "half precision, --float32 helps",
                        Status.FAULT,
                    )
                tokens.append(token)
                yield token
                if job.is_cancelled:
                    break
        if not self.is_recurrent:
            self.keep(Prefix(tuple(tokens[:-1]), model))

    def having_read(self, tokens: tuple[int, ...], job: Job) -> Frozen:
        """Returns a fork that has read the tokens, unless the job is cancelled first."""
        origin, done, shared = self.nearest(tokens)
        model, job.reused = origin.fork(), done
        for mark in self.marks(tokens, done, shared):
            at = done
            while at < mark:
                if job.is_cancelled:
                    return model
                at += self.read(model, tokens[at:mark], at)
            if mark - done >= LEAST_REUSED:
                self.keep(Prefix(tokens[:mark], model.fork()))
            done = mark
        return model

    def read(self, model: Frozen, tokens: Sequence[int], at: int) -> int:
        """Reads some of the tokens, and says how many. Two short chunks take less than a long."""
        chunk = min((each for each in self.chunks if len(tokens) <= 2 * each), default=0)
        chunk = chunk or max(self.chunks)
        part = np.array(tokens[:chunk], np.int32)
        model[f"{PROMPT}{chunk}"](tokens=np.resize(part, (1, chunk)), count=len(part), at=at)
        return len(part)

    def nearest(self, tokens: tuple[int, ...]) -> tuple[Frozen, int, int]:
        """Returns the best state to start from, and how many of the tokens that has. Last comes how
        many they share with any prefix, whether or not that can be used."""
        with self.lock:
            shared = {each: common_length(each.tokens, tokens) for each in self.kept}
            usable = [p for p in shared if not self.is_recurrent or shared[p] == len(p.tokens)]
            best = max(usable, key=shared.__getitem__, default=None)
            longest = max(shared.values(), default=0)
            if best is None or shared[best] < LEAST_REUSED:
                return self.blank, 0, longest
            self.kept.sort(key=lambda each: each is best)
            return best.model, shared[best], longest

    def marks(self, tokens: tuple[int, ...], done: int, shared: int) -> list[int]:
        """Returns the lengths at which to keep the state. A recurrent one is also kept where later
        prompts may part from this one: after the first and the last message, or with none, after
        the last whole chunk; and where it parts from an earlier prompt."""
        turns = [at + 1 for at, token in enumerate(tokens) if token in self.ends]
        turns = turns or [len(tokens) - (len(tokens) - done) % max(self.chunks)]
        partings = {turns[0], turns[-1], shared} if self.is_recurrent else set()
        return sorted({len(tokens), *(at for at in partings if at >= done + LEAST_REUSED)})

    def keep(self, prefix: Prefix) -> None:
        def is_covered(old: Prefix) -> bool:
            return old.tokens == prefix.tokens[: None if self.is_recurrent else len(old.tokens)]

        if len(prefix.tokens) >= LEAST_REUSED:
            with self.lock:
                others = [old for old in self.kept if not is_covered(old)]
                self.kept = [*others, prefix][-MOST_KEPT:]


class Job:
    """What passes between a generation and whoever waits for it."""

    is_cancelled = False
    reused = 0  # tokens of the prompt that were not read again
