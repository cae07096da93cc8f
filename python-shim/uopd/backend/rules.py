"""Interprets each of tinygrad's rewrite rules until it is hot.

tinygrad compiles a rule to Python when it first tries it, which takes as long as a hundred tries.
A new process tries some 140 rules before its first result, and most of them only a few times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tinygrad.uop.ops import UOp, UPat

HOT = 64  # tries

Compiler = Callable[[UPat, FunctionType], FunctionType | None]


class Rule:
    """tinygrad keeps `match` for good. So that a hot rule costs no more than it would have, that
    function takes over the compiled one's code and globals, and must have globals of its own."""

    def __init__(self, compiler: Compiler, pattern: UPat, action: FunctionType) -> None:
        self.compiler, self.pattern, self.action, self.tries = compiler, pattern, action, 0
        code = action.__code__
        self.takes_context = "ctx" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.match: FunctionType = eval("lambda uop, ctx: cold(uop, ctx)", {"cold": self.interpret})

    def interpret(self, uop: UOp, ctx: Any) -> Any:
        self.tries += 1
        if self.tries == HOT and (compiled := self.compiler(self.pattern, self.action)):
            self.match.__globals__.update(compiled.__globals__)
            self.match.__code__ = compiled.__code__
        context = {"ctx": ctx} if self.takes_context else {}
        for named in self.pattern.match(uop, {}):
            if (result := self.action(**context, **named)) is not None:
                return result
        return None


shared = functools.cache(Rule)  # a rule stands in many of tinygrad's matchers
