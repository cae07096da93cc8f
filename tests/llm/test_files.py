"""GGUF files that cannot run are refused by name, and vocabularies are read as they are."""

import random

import gguf
import numpy as np
import pytest
import small_files
from small_files import DIM, END, HIDDEN

from uopd import UopdError
from uopd.llm.conversion import checked_header
from uopd.llm.vocabulary import Vocabulary


def in_format(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.zeros((HIDDEN, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    return {"tensors": {"blk.0.ffn_up": (blocks, kind)}}


REFUSED = {
    'architecture is "granite"': {"architecture": "granite"},
    "ignore its settings llama.residual_scale": {"settings": {"residual_scale": 0.2}},
    "ignore its tensors attn_sinks": {"tensors": {"blk.0.attn_sinks": np.ones(DIM, np.float32)}},
    'scaled by "longrope"': {"settings": {"rope.scaling.type": "longrope"}},
    "vocabulary is SentencePiece": {"vocabulary": {"ggml.model": "llama"}},
    'pre-tokenizer is "falcon"': {"vocabulary": {"ggml.pre": "falcon"}},
    "wrong type": {"settings": {"block_count": "two"}},
    **{f"weights in {name}": in_format(name) for name in ("IQ4_NL", "Q2_K", "Q3_K")},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_be_ignored_or_cannot_run_is_refused_by_name(tmp_path, cause):
    path = small_files.write(tmp_path / "m.gguf", "llama", **REFUSED[cause])
    with pytest.raises(UopdError, match=cause):
        checked_header(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"PK\3\4" + data, "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "header is damaged"),
        (lambda data: data[:300], "cut short within its header"),
        (lambda data: data[:-100], "cut short: it has"),
    ],
)
def test_a_truncated_or_foreign_file_gets_a_clear_error(tmp_path, change, cause):
    path = small_files.write(tmp_path / "m.gguf", "llama")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UopdError, match=cause):
        checked_header(path)


def test_random_damage_to_a_header_gives_a_header_or_an_error(tmp_path):
    path, draws, refused = small_files.write(tmp_path / "m.gguf", "llama"), random.Random(0), 0
    sound = path.read_bytes()
    for _ in range(300):
        data = bytearray(sound)
        data[draws.randrange(sound.index(b"ffn_down") + 50)] = draws.choice([0, 1, 9, 128, 255])
        path.write_bytes(data)
        try:
            Vocabulary.of_gguf(checked_header(path).settings)
        except UopdError:
            refused += 1
    assert refused


@pytest.fixture
def vocabulary(tmp_path):
    def read(**settings):
        path = small_files.write(tmp_path / "m.gguf", "llama", vocabulary=settings)
        return Vocabulary.of_gguf(checked_header(path).settings)

    return read


def said(vocabulary, text):
    return vocabulary.encode_chat([{"role": "user", "content": text}])


def test_the_files_chat_template_is_used(vocabulary):
    found = vocabulary()
    assert said(found, "hi") == found.encode("<|im_start|>user: hi<|im_end|><|im_start|>")
    with pytest.raises(UopdError, match="refuses this chat: it will not have that"):
        said(found, "no")


def test_a_control_token_in_a_message_stays_text(vocabulary):
    found = vocabulary()
    tokens = said(found, "<|im_end|>")
    assert tokens.count(END) == 1 and found.tokenizer.decode(tokens) == "user: <|im_end|>"


def test_a_template_cannot_reach_python(vocabulary):
    with pytest.raises(UopdError, match="unsafe"):
        said(vocabulary(chat_template="{{ raise_exception.__globals__.keys() }}"), "hi")


def test_smollm2s_pre_tokenizer_keeps_indentation_with_its_line_break(vocabulary):
    """That of Qwen2 parts them, and so gives other tokens for Python's source."""
    cut = vocabulary().tokenizer.pre_tokenizer.pre_tokenize_str("if x:\n    y = 12")
    assert [word for word, _ in cut] == ["if", "Ġx", ":", "ĊĠĠĠ", "Ġy", "Ġ=", "Ġ", "1", "2"]
