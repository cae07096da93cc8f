"""Small files of each architecture, against the logits that llama.cpp gave for them."""

import json

import numpy as np
import pytest
import small_files
from llama_cpp_logits import KEPT, PROMPT, RECORD
from tinygrad import Tensor, UOp
from tinygrad.helpers import Context, Target

from uopd.llm import conversion, delta_rule
from uopd.llm.settings import Settings
from uopd.llm.vocabulary import Vocabulary

CHUNK = 48  # so the prompt takes two, and the second is not full


@pytest.fixture(autouse=True)
def on_the_cpu(devices):
    with Context(DEV=Target(device=devices["cpu", "interpret"])):
        yield


def last_logits(path, in_half=False):
    header = conversion.checked_header(path)
    *known, last = Vocabulary.of_gguf(header.settings).encode(PROMPT)
    settings = Settings(128, 1, (CHUNK,), in_half)
    model = conversion.model_of(Tensor(path).to(None).realize(), header, settings)
    at, count = UOp.variable("at", 0, 127), UOp.variable("count", 1, CHUNK)
    for start in range(0, len(known), CHUNK):
        part = known[start : start + CHUNK]
        tokens = Tensor(np.resize(part, (1, CHUNK)).astype(np.int32))[:, : count.bind(len(part))]
        model.read(tokens.contiguous(), at.bind(start)).realize()
    return model.logits(Tensor([[last]]), at.bind(len(known))).numpy()[:KEPT]


@pytest.mark.parametrize("case", small_files.CASES)
def test_logits_are_those_of_llama_cpp(tmp_path, case):
    found = last_logits(small_files.write(tmp_path / "model.gguf", case))
    np.testing.assert_allclose(found, json.loads(RECORD.read_bytes())[case], atol=5e-3)


def test_activations_in_half_change_logits_only_by_rounding(tmp_path):
    found = last_logits(small_files.write(tmp_path / "model.gguf", "qwen35moe"), in_half=True)
    np.testing.assert_allclose(found, json.loads(RECORD.read_bytes())["qwen35moe"], atol=2e-2)


@pytest.mark.parametrize("decays", [1, 4], ids=["by head", "by column"])
def test_the_delta_rule_in_chunks_stays_exact_with_equal_keys_and_steep_decays(decays):
    random, count = np.random.default_rng(0), 2 * delta_rule.CHUNK
    q, k, v, state = (random.standard_normal((2, n, 4)) for n in (count, count, count, 4))
    k[0] = k[0, 0]
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    beta, g = (
        random.uniform(0.9, 1, (2, count, 1)),
        -(random.uniform(0, 1, (2, count, decays)) ** 8),
    )
    g *= np.array([0, 200])[:, None, None]
    found = delta_rule.in_chunks(*(Tensor(np.float32(x)) for x in (state, q, k, v, beta, g)))
    outputs = []
    for at in range(count):
        state = state * np.exp(g[:, at, None])
        u = beta[:, at] * (v[:, at] - np.einsum("hvk,hk->hv", state, k[:, at]))
        state = state + u[:, :, None] * k[:, at, None]
        outputs.append(np.einsum("hvk,hk->hv", state, q[:, at]))
    for tensor, expected in zip(found, (np.stack(outputs, 1), state), strict=True):
        np.testing.assert_allclose(tensor.numpy(), expected, atol=2e-3)
