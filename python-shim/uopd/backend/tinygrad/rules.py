"""Interprets each of tinygrad's rewrite rules until it is hot.

tinygrad compiles a rule to Python when it first tries it, which takes as long as a hundred tries.
A new process tries some 140 rules before its first result, and most of them only a few times.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tinygrad.helpers import DEV
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

HOT = 64  # tries

tries: Counter[tuple[UPat, FunctionType]] = Counter()  # a rule stands in many matchers


def try_cold(
    pattern: UPat, action: FunctionType, promote: Callable[[UOp, Any], Any], uop: UOp, ctx: Any
) -> Any:
    """`promote` is tinygrad's own first try, which puts the compiled rule in this one's place.
    Rules belong to no device, so they stay cold only while UOPD is the default one."""
    if tries[pattern, action] >= HOT or DEV.device != "UOPD":
        return promote(uop, ctx)
    tries[pattern, action] += 1
    code = action.__code__
    takes_context = "ctx" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    context = {"ctx": ctx} if takes_context else {}
    for named in pattern.match(uop, {}):
        if (result := action(**context, **named)) is not None:
            return result
    return None


def renew_matchers() -> None:
    """Those that tinygrad made as it was imported know nothing of cold rules."""
    matchers = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("tinygrad.")
        for value in vars(module).values()
        if isinstance(value, PatternMatcher)
    }
    for matcher in matchers:
        matches = (match for entries in matcher.pdict.values() for _, match, _ in entries)
        if any(getattr(match, "__name__", "") == "lazy_compile" for match in matches):
            matcher.pdict = PatternMatcher(matcher.patterns).pdict
