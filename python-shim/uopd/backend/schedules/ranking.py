"""The one comparison, by which every schedule and rewrite is chosen."""

from __future__ import annotations

import fnmatch
import random
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from uopd.backend.analysis.chip import Chip


class Option(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Of what it applies, each as FAMILY or FAMILY_SIZES."""

    @property
    def cycles(self) -> float: ...


Some = TypeVar("Some", bound=Option)


def family_of(name: str) -> str:
    return name.partition("_")[0]


def ranked(options: Iterable[Some], chip: Chip) -> list[Some]:
    """Puts the cheapest first, and of equals the earlier, unless a test forces another order."""
    by_cost = sorted(options, key=lambda option: option.cycles)
    return in_forced_order(by_cost, chip.force.split("/")) if chip.force and by_cost else by_cost


def best(options: Iterable[Some], chip: Chip) -> Some:
    return ranked(options, chip)[0]


def in_forced_order(options: list[Some], words: list[str]) -> list[Some]:
    """Under a seed each family is as likely to come first, however many sizes it offers."""

    def draw(names: Iterable[str]) -> float:
        return random.Random(repr((words, options[0].cycles, *names))).random()

    def matches(option: Option) -> int:
        names = (*option.names, *map(family_of, option.names))
        return sum(bool(fnmatch.filter(names, word)) for word in words)

    if any(map(str.isdigit, words)):
        options = sorted(options, key=lambda o: (draw(map(family_of, o.names)), draw(o.names)))
    return sorted(options, key=matches, reverse=True)
