"""The benchmark and the demo."""

import json

import gguf
import numpy as np
import pytest
from harness import ROOT
from onnx import TensorProto, helper, save

from scripts.bench.__main__ import difference
from scripts.bench.models import gguf_file
from scripts.bench.starts.timing import first_steady
from uopd.llm.vocabulary import Vocabulary

pytestmark = pytest.mark.usefixtures("from_the_root")


@pytest.fixture
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_bench_times_both_back_ends_and_compares_them(daemon):
    flags = "roundtrip", "explore", "--json", "--socket", daemon.socket
    done = daemon.run("-m", "scripts.bench", *flags)
    roundtrip, explore = json.loads(done.stdout)["results"]
    assert roundtrip["agrees"] and explore["agrees"]
    assert 0 < roundtrip["frozen"]["median_us"] < roundtrip["peer"]["median_us"]
    counts = roundtrip["uopd"]["counts"]
    assert counts["interpreted"] + counts["compiled"] + counts["native"] >= counts["steps"]
    assert "| roundtrip |" in done.stderr


def test_bench_names_a_workload_that_it_does_not_have(daemon):
    done = daemon.run("-m", "scripts.bench", "gemn", check=False)
    assert done.returncode == 2 and '"gemn"' in done.stderr


def test_the_benchmark_of_starts_times_a_file_cold_and_warm(daemon, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Sigmoid", ["x"], ["y"])], "small", [x], [y])
    save(helper.make_model(graph), path := tmp_path / "small.onnx")
    flags = "--no-peer", "--seconds=0", "--socket", daemon.socket
    done = daemon.run("-m", "scripts.bench.starts", str(path), *flags)
    result = json.loads(done.stderr.splitlines()[-1])
    assert all(0 <= result[side]["own"] <= result[side]["seconds"] for side in ("first", "again"))
    assert "| small " in done.stdout


@pytest.mark.parametrize(
    ("milliseconds", "first"),
    [
        ([900, 500, 20, 20, 20, 20], 2),
        ([900, 20, 30, 30, 30, 20, 20, 20, 20], 5),  # one quick step is not yet steady
        ([900, 20, 20, 90, 20, 20, 20, 20], 1),  # and one slow one does not undo it
        ([900, 500, 300, 100], 3),
    ],
)
def test_a_start_ends_with_the_first_step_at_the_final_speed(milliseconds, first):
    assert first_steady([each / 1000 for each in milliseconds]) == first


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([1.0, 100.0], [1.05, 100.0], True),
        ([1.0, 100.0], [1.5, 100.0], False),
        ([np.nan, 100.0], [1.0, 100.0], False),
        ([1, 100000], [1, 100001], False),
    ],
)
def test_bench_notices_one_wrong_element(tmp_path, ours, theirs, agrees):
    np.save(tmp_path / "ours.npy", ours)
    np.save(tmp_path / "theirs.npy", theirs)
    assert (difference(tmp_path / "ours.npy", tmp_path / "theirs.npy") <= 1e-3) == agrees


@pytest.mark.parametrize("mix", gguf_file.MIXES)
def test_a_generated_file_has_rows_of_about_unit_length_and_a_vocabulary(tmp_path, mix):
    gguf_file.write(tmp_path / "file.gguf", f"tiny-{mix}")
    reader = gguf.GGUFReader(tmp_path / "file.gguf")
    for tensor in reader.tensors:
        if len(tensor.shape) == 2:
            rows = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert 0.5 < np.linalg.norm(rows, axis=1).mean() < 2
    vocabulary = Vocabulary.of_gguf({key: each.contents() for key, each in reader.fields.items()})
    assert vocabulary.tokenizer.decode(vocabulary.tokenizer.encode("Grüß dich").ids) == "Grüß dich"


@pytest.mark.timeout(300)
def test_the_demo_chooses_the_tokens_of_tinygrads_cpu(daemon):
    """The same command prints these under DEV=CPU, which takes over a minute."""
    pytest.importorskip("tokenizers", reason="the demo needs the package's `demo` extra")
    from huggingface_hub import constants

    env = {"HF_HOME": constants.HF_HOME}  # the model is downloaded only once
    flags = "--numbers", "--tokens", "16"
    tokens = daemon.run("-m", "scripts.examples.demo", *flags, env=env, timeout=280).stdout
    assert tokens == "504 6376 4461 314 253 966 282 260 970 653 3497 13461 260 2380 4461 30\n"
