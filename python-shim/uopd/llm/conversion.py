"""Freezes a GGUF file's model, and saves it without the weights, which stay in that file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from tinygrad import Context, Tensor, UOp
from tinygrad.helpers import DEV

from uopd.backend.callers.pool import Capacity
from uopd.freezing import EXTERNAL_NAME, Live, Named, capture
from uopd.library import UopdError
from uopd.llm import support
from uopd.llm.delta_rule import DeltaBlock
from uopd.llm.engine import PROMPT, RECURRENT
from uopd.llm.header import Header, read_header
from uopd.llm.model import Model
from uopd.llm.sampling import sampled
from uopd.llm.settings import MODEL_FILE, Settings
from uopd.llm.vocabulary import Vocabulary
from uopd.progress import waiting


def checked_header(path: Path) -> Header:
    header = read_header(path)
    try:
        support.check(header)
    except TypeError as error:
        raise UopdError(f"one of its settings has the wrong type: {error}") from error
    return header


def convert(path: Path, header: Header, settings: Settings, folder: Path) -> None:
    Vocabulary.of_gguf(header.settings).save(folder)
    with Context(DEV=DEV.value if DEV.device == "UOPD" else "UOPD"):
        with waiting("reading the weights"):
            data = Tensor(path).to("UOPD").realize()
            model = model_of(data, header, settings)
        frozen(model, data, settings).save(folder / MODEL_FILE)


def model_of(data: Tensor, header: Header, settings: Settings) -> Model:
    try:
        return Model(data, header, settings)
    except KeyError as error:
        raise UopdError(f"it lacks {error}, which its architecture needs") from error
    except (ValueError, TypeError, AssertionError, ArithmeticError, IndexError) as error:
        raise UopdError(f"its settings do not fit its tensors: {error}") from error


@Context(SPLIT_REDUCEOP=0)  # tinygrad would look a token's embedding up in 256 parts
def frozen(model: Model, data: Tensor, settings: Settings) -> Live:
    """A prompt only adds to the state. Its last token goes through the step for a token."""
    context = model.transformer.max_context
    at = UOp.variable("at", 0, context - 1).bind(0)

    def prompt(tokens: Tensor, count: UOp, at: UOp) -> None:
        model.read(tokens[:, :count].contiguous(), at).realize()

    def token(token: Tensor, at: UOp, temperature: Tensor, top_p: Tensor) -> Tensor:
        return sampled(model.logits(token, at), temperature, top_p).reshape(1, 1)

    steps = {}
    for chunk in sorted({min(each, context) for each in settings.chunks}):
        tokens, count = np.zeros((1, chunk), np.int32), UOp.variable("count", 1, chunk).bind(chunk)
        with waiting(f"compiling a prompt of {chunk}"):
            steps[f"{PROMPT}{chunk}"] = capture(
                prompt, {"tokens": tokens, "count": count, "at": at}
            )
    with waiting("compiling a token"):
        writing = capture(token, {"token": [[0]], "at": at, "temperature": [0.0], "top_p": [1.0]})
    names = {EXTERNAL_NAME: Named.of(data, is_external=True)}
    for block in model.transformer.blk:
        if isinstance(block, DeltaBlock):
            names[RECURRENT] = Named.of(block.conv_state)
    with waiting(f"compiling for up to {settings.together} clients"):
        if settings.together > 1:
            writing = replace(writing, capacity=Capacity(settings.together))
        return Live({**steps, "token": writing}, names)
