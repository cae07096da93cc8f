"""Makes each model's file, and times it on the software that people use for it today.

A GGUF file runs on llama.cpp. An ONNX file is exported from timm or transformers with seeded random
weights: in half precision for a GPU, where PyTorch runs it, or for ONNX Runtime on a CPU.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.models.names import DEPTHS, ENCODERS, IMAGES, PROMPT, is_gguf
from scripts.bench.models.timing import Steps, relative_error
from scripts.bench.process import answer


def image_model(name: str, batch: int) -> tuple[Any, Any]:
    import timm
    import torch

    # tinygrad cannot read the class token's Expand without a C compiler.
    pooled = {"class_token": False, "global_pool": "avg"} if name.startswith("vit") else {}
    model = timm.create_model(name, **pooled)
    # As they start out, some scales are 0, and statistics would let values die away.
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        norm.weight.uniform_(0.2, 0.4)
    model.train()(torch.randn(4, 3, 224, 224))
    return model, torch.randn(batch, 3, 224, 224)


def encoder(kind: str, shape: list[int], sizes: dict[str, int]) -> tuple[Any, Any]:
    import torch
    import transformers

    if kind == "whisper":
        inner, x = (
            transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder,
            torch.randn(shape),
        )
    else:
        inner = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
        x = torch.randint(1000, 30000, shape, dtype=torch.int32)

    def forward(x: Any) -> Any:
        """tinygrad cannot read a Gather whose constant indices have two axes."""
        places = x * 0 + torch.arange(x.shape[-1], device=x.device)
        given = {"token_type_ids": x * 0, "position_ids": places} if kind == "bert" else {}
        return inner(x, **given).last_hidden_state

    model = torch.nn.Module()
    model.inner, model.forward = inner, forward
    return model, x


def in_a_graph(compute: Callable[[], Any]) -> Callable[[], object]:
    import torch

    with torch.cuda.stream(warming := torch.cuda.Stream()):
        for _ in range(3):
            compute()
    warming.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compute()
    return lambda: (graph.replay(), result.item())


class Peer(Steps):
    def prepare(self, name: str, folder: str, gpu: bool, threads: int, llama: str | None) -> Any:
        """Returns what it has found so far."""
        self.path, self.gpu, self.threads, self.llama = Path(folder, name), gpu, threads, llama
        if is_gguf(name):
            from scripts.bench.models import gguf_file

            gguf_file.write(self.path.with_suffix(".gguf"), name)
            return {}
        return self.training() if name == "gpt2train" else self.exported(name)

    def exported(self, name: str) -> dict[str, Any]:
        import torch

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        model, x = image_model(*IMAGES[name]) if name in IMAGES else encoder(*ENCODERS[name])
        model, x = model.eval().to(device := "cuda" if self.gpu else "cpu"), x.to(device)
        expected, path = model(x).cpu().numpy(), str(self.path.with_suffix(".onnx"))
        if self.gpu:
            model, x = model.half(), x.half() if x.is_floating_point() else x
        torch.onnx.export(
            model, (x,), path, input_names=["x"], output_names=["y"], dynamo=False, opset_version=17
        )
        np.savez(self.path, x=x.cpu().numpy(), y=expected)
        if not self.gpu:
            return self.in_onnx_runtime(path, x.numpy(), expected)
        if name in IMAGES:
            model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
        torch.backends.cudnn.benchmark = True
        self.steps = {"step": in_a_graph(lambda: model(x).flatten()[:8].float().sum())}
        self.kept = model, x
        return {"peer": "PyTorch", "error": relative_error(model(x).cpu().numpy(), expected)}

    def in_onnx_runtime(self, path: str, x: Any, expected: Any) -> dict[str, Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.steps = {"step": lambda: session.run(None, {"x": x})}
        return {
            "peer": "ONNX Runtime",
            "error": relative_error(session.run(None, {"x": x})[0], expected),
        }

    def training(self) -> dict[str, Any]:
        import torch
        import transformers

        torch.backends.cuda.matmul.allow_tf32 = True
        plain = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=50304, **plain)
        ).cuda()
        text, optimizer = (
            torch.randint(50257, (4, 1024)).cuda(),
            torch.optim.AdamW(model.parameters(), fused=True),
        )

        def step() -> None:
            optimizer.zero_grad()
            loss = model(text, labels=text).loss
            loss.backward()
            optimizer.step()
            loss.item()

        self.steps = {"step": step}
        return {"peer": "PyTorch"}

    def measure(self) -> dict[str, Any]:
        if self.steps or not self.llama:
            return super().measure()
        runs = {f"token@{depth}": f"-p 0 -n 32 -d {depth}".split() for depth in DEPTHS}
        runs["prompt"] = f"-p {PROMPT} -n 0".split()
        found: dict[str, Any] = {"peer": "llama.cpp"}
        for label, flags in runs.items():
            flags += "-m", str(self.path.with_suffix(".gguf")), "-t", str(self.threads), "-r", "2"
            printed = subprocess.run(
                [self.llama, *flags, "-o", "json"], capture_output=True, check=True
            )
            (run,) = json.loads(printed.stdout)
            found[label] = run["avg_ns"] / 1e3 / max(run["n_gen"], 1)
        return found


if __name__ == "__main__":
    answer(Peer())
