"""Steps that were written for one caller give each row of a shared run that caller's results."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from company import in_one_run
from forcing import forcing
from tinygrad import Device, Tensor, UOp, Variable, nn
from tinygrad.llm.gguf import ggml_data_to_tensor
from tinygrad.llm.model import SSMConfig, Transformer
from tinygrad.uop.ops import KernelInfo

import uopd
from scripts.bench import sizes
from scripts.bench.workloads import llama
from uopd.together import row_counts

RANDOM = np.random.default_rng(0)
HOSTILE = np.nan, np.inf, -3e38


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@pytest.fixture(params=["cpu", "sm_90", "gfx1100"])
def card(request, devices, shared_daemons):
    """Poses as each, takes any rewrite, and gives the daemon's socket."""
    kind = ("cpu" if request.param == "cpu" else "cpu:gpu", "interpret")
    with forcing(devices[kind], "flash", card=None if request.param == "cpu" else request.param):
        yield shared_daemons[kind].socket


@pytest.fixture
def resident(tmp_path):
    published = []

    def publish(model, socket):
        model.save(tmp_path / "m.json")
        uopd.publish("mapped", tmp_path / "m.json", socket=socket)
        published.append(socket)
        return tmp_path / "m.json"

    yield publish
    for socket in published[-1:]:
        uopd.unload("mapped", socket)


def section(path):
    return json.loads(path.read_text())["together"]


def check(path, socket, callers, prepare=lambda model, number: None, tolerance=1e-5):
    """Each must get what it would from a model of its own, which has no pool."""
    found = in_one_run("mapped", socket, callers, prepare)
    for number, inputs in enumerate(callers):
        alone = uopd.load(path, socket)
        prepare(alone, number)
        expected = alone(**inputs)
        for name in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_allclose(found[number][name], expected[name], tolerance, tolerance)
    return found


def check_apart(socket, first, others, prepare=lambda model, number: None):
    """The first caller gets the same bits in any of these companies."""
    results = [in_one_run("mapped", socket, [first, *each], prepare)[0] for each in others]
    assert np.isfinite(results[0]).all() and len({each.tobytes() for each in results}) == 1


def test_an_lstm(card, resident):
    cells = [nn.LSTMCell(32, 32) for _ in range(2)]
    states = [[Tensor.zeros(1, 32).contiguous().realize() for _ in "hc"] for _ in cells]

    def step(x):
        for cell, state in zip(cells, states, strict=True):
            x, c = (each.contiguous().realize() for each in cell(x, tuple(state)))
            Tensor.realize(state[0].assign(x), state[1].assign(c))
        return x

    path, past = resident(uopd.freeze(step, x=normal(1, 32)).together(4), card), normal(3, 1, 32)
    callers = [{"x": normal(1, 32)} for _ in range(3)]
    check(path, card, callers, lambda model, number: model(x=past[number]))
    hostile = [{"x": np.full((1, 32), each, np.float32)} for each in HOSTILE]
    check_apart(card, callers[0], [callers[1:], hostile])


def attending(heads=2, width=16, length=200):
    """Writes a key and a value at `at`, and attends to all so far."""
    cache = Tensor.zeros(2, heads, length, width).contiguous().realize()

    def step(x, at):
        cache[:, :, at : at + 1].assign(x[:2]).realize()
        keys, values = cache[:, :, : at + 1]
        return x[2].scaled_dot_product_attention(keys, values)

    at = Variable("at", 0, length - 1).bind(0)
    return uopd.freeze(step, x=normal(3, heads, 1, width), at=at)


def test_attention_over_histories_of_different_lengths(card, resident):
    path, past = resident(attending().together(4), card), normal(3, 2, 1, 16)
    assert section(path)["entries"][0]["reach"] == ["at", 1]
    programs = [call["program"] for call in section(path)["entries"][-1]["calls"]]
    assert any("decode" in each for each in programs) == Device.default.renderer.chip.is_gpu

    def prepare(model, number):
        for at in (0, 5, 63, 64, 130):
            model(x=past * (at + number) / 50, at=at)

    callers = [{"x": normal(3, 2, 1, 16), "at": at} for at in (70, 0, 199, 131)]
    check(path, card, callers, prepare)
    hostile = [{"x": np.full((3, 2, 1, 16), each, np.float32), "at": 150} for each in HOSTILE]
    check_apart(card, callers[0], [callers[1:], hostile, [callers[1]]], prepare)


def test_quantised_weights_keep_rows_apart(card, resident):
    blocks = RANDOM.integers(0, 256, (64, 144), np.uint8)
    blocks[:, :4] = np.full((64, 2), 0.01, np.float16).view(np.uint8)
    weights = ggml_data_to_tensor(Tensor(blocks.reshape(-1)).realize(), 64 * 256, 12).reshape(
        64, 256
    )
    path = resident(uopd.freeze(lambda x: x @ weights.T, x=normal(256)).together(4), card)
    callers = [{"x": normal(256)} for _ in range(4)]
    check(path, card, callers, tolerance=1e-3)
    hostile = [{"x": np.full(256, each, np.float32)} for each in (*HOSTILE, 1e-30)]
    check_apart(card, callers[0], [callers[1:], hostile[:3], hostile[1:]])


def test_a_language_model_with_a_prompt_entry(on_cpu, cpu, resident):
    model, cold = llama(**sizes.model(1, 64, 64, 4, 2, 32)), Tensor([0.0]).realize()
    at, count = Variable("at", 0, model.max_context - 1).bind(0), Variable("count", 1, 8).bind(2)
    prompt = uopd.freeze(
        lambda tokens, at, count: model.forward(tokens[:, :count], at, cold),
        tokens=[[1] * 8],
        at=at,
        count=count,
    )
    token = uopd.freeze(lambda token, at: model.forward(token, at, cold), token=[[1]], at=at)
    path = resident(uopd.bundle(prompt=prompt, token=token.together(4)), cpu.socket)
    assert [each.get("reach") for each in section(path)["entries"]] == [
        ["at", "count", 0],
        ["at", 1],
        None,
        None,
    ]

    def prepare(model, number):
        for start in range(0, 32 * number + 8, 8):
            model(tokens=[np.arange(start, start + 8) * (number + 1) % 32], at=start, count=8)

    callers = [{"token": [[number]], "at": 32 * number + 8} for number in range(4)]
    check(path, cpu.socket, callers, prepare)


def test_a_hybrid_language_model_with_experts(on_cpu, cpu, resident):
    config = llama(**sizes.model(2, 32, 32, 2, 1, 32)).blk[0].config
    layers = {"ssm": SSMConfig(4, 8, 2, 2, 16), "ssm_layers": (True, False)}
    model = Transformer(replace(config, **layers, num_experts=4, num_experts_per_tok=2))
    for weight in nn.state.get_parameters(model):
        weight.replace(Tensor(normal(*weight.shape) / 4)).realize()

    def step(token, at):
        x = model.token_embd(token).float()
        for block in model.blk:
            x = block(x, at)
        return x

    at = Variable("at", 0, model.max_context - 1).bind(0)
    path = resident(uopd.freeze(step, token=[[1]], at=at).together(3), cpu.socket)

    def prepare(model, number):
        for at in range(3 * number):
            model(token=[[at + number]], at=at)

    check(path, cpu.socket, [{"token": [[n]], "at": 3 * n} for n in range(3)], prepare, 1e-2)


def test_each_row_draws_from_its_own_random_stream(card, resident):
    path = resident(uopd.freeze(lambda x: x + Tensor.rand(5), x=normal(5)).together(4), card)
    callers = [{"x": np.zeros(5, np.float32)}] * 3

    def seeded(model, number):
        model.seed(number // 2)
        model(**callers[0])

    found = check(path, card, callers, seeded)
    assert np.array_equal(found[0], found[1]) and not np.array_equal(found[0], found[2])
    assert len({each.tobytes() for each in in_one_run("mapped", card, callers)}) == 3


def test_integers_of_any_sign_and_lengths_that_shrink(card, resident):
    table = Tensor(normal(40)).realize()

    def step(x, n, shift):
        return {"tail": (table[n:] * x).sum(), "most": table[:n].max() + shift, "x": x[...]}

    integers = {"n": Variable("n", 1, 39).bind(1), "shift": Variable("shift", -9, -2).bind(-3)}
    path = resident(uopd.freeze(step, x=normal(1), **integers).together(3), card)
    check(path, card, [{"x": normal(1), "n": n, "shift": -2 - n % 8} for n in (1, 39, 15)])


@pytest.mark.parametrize(
    "shown", [lambda room: room, lambda room: room + 0.5], ids=["as is", "read"]
)
@pytest.mark.parametrize("written", [lambda n: slice(n - 1, n), slice], ids=["one", "ragged"])
def test_what_a_step_leaves_unwritten_shows_no_other_row(on_cpu, cpu, resident, written, shown):
    def step(x, n):
        room = Tensor.empty(8)
        room[written(n)].assign(x[written(n)] * 2).realize()
        return shown(room)

    x = np.ones(8, np.float32)
    resident(uopd.freeze(step, x=x, n=Variable("n", 1, 8).bind(1)).together(2), cpu.socket)
    for counts in (8, 7), (1, 3):
        found = in_one_run("mapped", cpu.socket, [{"x": x, "n": n} for n in counts])
        for n, result in zip(counts, found, strict=True):
            expected = np.zeros(8)
            expected[written(n)] = 2
            np.testing.assert_equal(result, shown(expected))


def chunk(cache, x, at, n):
    cache[:, at : at + n].assign(x[:, :n]).realize()
    return cache[:, : at + n].sum(1) + cache[:, 0]


def window(cache, x, at, n):
    cache[:, at : at + 1].assign(x[:, :1]).realize()
    return cache[:, at - 3 : at + 1].sum(1) * n


def ring(cache, x, at, n):
    cache[:, at : at + 1].assign(x[:, :1]).realize()
    return cache.repeat(1, 2, 1)[:, at : at + 4] * n


def whole(cache, x, at, n):
    cache[:, at : at + 1].assign(x[:, :1] + Tensor([1.0] * 8)).realize()
    return cache.sum(1) * n


@pytest.mark.parametrize(
    ("step", "reach"),
    [(chunk, ["at", "n", 1]), (window, ["at", 1]), (ring, ["at", 4]), (whole, None)],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_cache_takes_pages_as_far_as_a_step_reaches(on_cpu, cpu, resident, step, reach):
    cache = Tensor(normal(2, 130, 8)).realize()
    integers = {"at": Variable("at", 3, 129).bind(3), "n": Variable("n", 1, 4).bind(1)}
    model = uopd.freeze(partial(step, cache), x=normal(2, 4, 8), **integers)
    path = resident(model.together(3), cpu.socket)
    assert section(path)["entries"][0].get("reach") == reach
    callers = [{"x": normal(2, 4, 8), "at": at, "n": n} for at, n in ((3, 1), (62, 4), (128, 2))]
    check(path, cpu.socket, callers)
    attached, loaded = uopd.attach("mapped", cpu.socket), uopd.load(path, cpu.socket)
    for inputs in callers:
        np.testing.assert_allclose(attached(**inputs), loaded(**inputs), 1e-5, 1e-5)
    np.testing.assert_equal(dict(attached.state), dict(loaded.state))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int64])
def test_a_result_that_is_the_same_for_every_caller(on_cpu, cpu, resident, dtype):
    x = np.zeros(32, dtype)
    model = uopd.freeze(lambda x: {"ones": x * 0 + 1, "x": x + 2}, x=x).together(4)
    check(resident(model, cpu.socket), cpu.socket, [{"x": x}] * 2)


def custom(x):
    def kernel(out, x):
        i = UOp.range(4, 0)
        return out[i].store(x[i] + 1).end(i).sink(arg=KernelInfo(name="plus_one"))

    return Tensor.custom_kernel(Tensor.empty(4), x, fxn=kernel)[0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (custom, r"kernel 0 \(plus_one\): it is a custom kernel"),
        (lambda x: x.assign(x + 1), 'it assigns to its input "x"'),
    ],
)
def test_a_step_that_cannot_be_mapped_is_refused_and_still_runs(on_cpu, step, message):
    model = uopd.freeze(step, x=normal(4))
    with pytest.raises(uopd.UopdError, match=f"cannot run together: {message}"):
        model.together(4)
    assert model(x=[1.0, 2, 3, 4]).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (1, {}, "2 to 256"),
        (257, {}, "2 to 256"),
        (4, {"clients": 0}, "at least 1"),
        (4, {"clients": 1 << 16}, "at most 65535 clients"),
        (4, {"positions": 1 << 40}, "at most .* positions"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(on_cpu, rows, options, message):
    with pytest.raises(uopd.UopdError, match=message):
        attending().together(rows, **options)


def test_shared_runs_come_in_sizes_that_double():
    on_a_gpu = [row_counts(most, is_gpu=True) for most in (2, 7, 24, 64)]
    assert on_a_gpu == [[2], [7], [6, 12, 24], [4, 8, 16, 32, 64]]
    assert row_counts(8, is_gpu=False) == [2, 4, 8]
