"""Runs a model's file on uopd, through tinygrad's own code for it."""

from __future__ import annotations

import functools
import itertools
import runpy
import time
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Tensor, TinyJit, UOp, nn
from tinygrad.nn.onnx import OnnxRunner

import uopd
import uopd_finder  # noqa: F401  (from PYTHONPATH alone, no .pth file has imported it)
from scripts import private_daemon
from scripts.bench.models.names import CONTEXT, DEPTHS, PROMPT, is_gguf
from scripts.bench.models.timing import Steps, relative_error
from scripts.bench.process import answer
from uopd.backend.connection import connection_of


class Ours(Steps):
    def prepare(self, name: str, folder: str, checkout: str | None, chunk: int) -> dict[str, Any]:
        self.start, path = time.perf_counter(), Path(folder, name)
        if is_gguf(name):
            found = self.language(path.with_suffix(".gguf"), chunk)
        else:
            found = self.training(Path(str(checkout))) if name == "gpt2train" else self.onnx(path)
        session = connection_of("UOPD").session
        for step in self.steps.values():
            private_daemon.settle(session, step)
        return found | {"device_bytes": session.status()["bytes_in_use"]}

    def warmed(self) -> dict[str, Any]:
        return {"warmup_s": time.perf_counter() - self.start}

    def language(self, path: Path, chunk: int) -> dict[str, Any]:
        """The warm-up ends with the sixth token."""
        from tinygrad.llm.model import Transformer

        model, random = Transformer.from_gguf(path, CONTEXT)[0], np.random.default_rng(0)

        def answer_to(length: int) -> Any:
            return model.generate(random.integers(1, 2000, length).tolist(), chunk)

        found = {"tokens": list(itertools.islice(answer_to(2 * chunk + 6), 6)), **self.warmed()}
        position = UOp.variable("start_pos", 0, CONTEXT - 1)
        token, cold = Tensor([[7]]).realize(), Tensor([0.0]).realize()
        frozen = uopd.freeze(lambda x, at: model.forward(x, at, cold), x=token, at=position.bind(0))

        def in_the_app(depth: int) -> object:
            return model(token, position.bind(depth), cold).item()

        self.steps = {"prompt": lambda: next(answer_to(PROMPT))}
        for depth in DEPTHS:
            self.steps[f"token@{depth}"] = functools.partial(in_the_app, depth)
            self.steps[f"frozen token@{depth}"] = functools.partial(
                frozen, x=token.numpy(), at=depth
            )
        return found

    def onnx(self, path: Path) -> dict[str, Any]:
        """The input is on the device already, and a few numbers come back."""
        given, runner = np.load(path.with_suffix(".npz")), OnnxRunner(path.with_suffix(".onnx"))
        x = Tensor(given["x"]).realize()

        def compute(x: Tensor) -> tuple[Tensor, Tensor]:
            y = runner({"x": x})["y"].contiguous().realize()
            return y, y.flatten()[:8].float().sum().realize()

        jit = TinyJit(compute)
        errors = [relative_error(jit(x)[0].numpy(), given["y"]) for _ in range(4)]
        found = {"error": max(errors), **self.warmed()}
        self.steps = {
            "step": lambda: jit(x)[1].item(),
            "frozen step": uopd.freeze(lambda: compute(x)[1]),
        }
        return found

    def training(self, checkout: Path) -> dict[str, Any]:
        """GPT-2 small from tinygrad's examples, on 4 by 1,024 tokens, with AdamW."""
        example = runpy.run_path(str(checkout / "examples/llm.c/train_gpt2.py"))
        Tensor.manual_seed(0)
        model, text = (
            example["GPT"](example["GPTConfig"]()),
            Tensor.randint(4, 1025, high=50257).realize(),
        )
        optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=1e-4)

        def step() -> Any:
            with Context(TRAINING=1):
                optimizer.zero_grad()
                loss = model(text[:, :-1], text[:, 1:])[1].backward()
                return loss.realize(*optimizer.schedule_step())

        jit = TinyJit(step)
        self.steps = {"step": lambda: jit().item()}
        return {"losses": [jit().item() for _ in range(20)], **self.warmed()}


if __name__ == "__main__":
    answer(Ours())
