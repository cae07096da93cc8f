"""`python -m uopd.llm`, on the terminal and over HTTP."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import small_files
from served import Model

from uopd.llm.engine import Job, Sampling
from uopd.llm.server import MOST_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on completions
GREEDY = Sampling(temperature=0)
LONG = "A start that several prompts have in common. "
CHAT = {"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 12}


# ---- The terminal ----


def test_a_prepared_model_keeps_neither_weights_nor_an_empty_cache(home, llama):
    saved = (home.folder / "cache" / "uopd" / "llm").glob("*/model.safetensors")
    angles = (128 + 64) * small_files.HEAD * 4
    assert min(each.stat().st_size for each in saved) < angles + 2048


def test_a_second_process_attaches(home, llama):
    engine, _ = llama.engine()
    answers = {llama.run("--prompt", "hi", "--max-tokens", "8").stdout for _ in range(2)}
    other, _ = llama.engine()
    assert len(answers) == len(home.status()["models"]) == 1
    assert list(engine.generate([1], 5, GREEDY)) == list(other.generate([1], 5, GREEDY))


def test_a_chat_that_outgrows_its_context_says_so_and_goes_on(llama):
    lines = "one " * 10, "x" * 200, "two " * 10, "three " * 6
    done = llama.run(given="\n".join(lines))
    for cause in "answer was cut", "leaves no room", "early messages are left out":
        assert cause in done.stderr


def test_a_file_that_cannot_run_is_refused_in_a_line(home, tmp_path):
    path = small_files.write(tmp_path / "m.gguf", "llama", tensors={"blk.0.ffn_up": None})
    done = home.run("-m", "uopd.llm", str(path), "--prompt", "hi", check=False)
    assert done.returncode == 1 and "m.gguf: it lacks 'blk.0.ffn_up.weight'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_host_that_is_not_loopback_needs_a_key(llama):
    done = llama.run("--serve", "--host", "0.0.0.0", check=False)
    assert done.returncode == 2 and "give an --api-key" in done.stderr


# ---- Prefixes ----


def check_prefixes(model, reused):
    """Later prompts get the answers of a model that read them from their start."""
    engine, vocabulary = model.engine()
    turns = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "Yes, it is."}]
    chats = turns[:1], [*turns, {"role": "user", "content": "And?"}], turns[:1]
    parting = [{"role": "user", "content": LONG[:30] + "and then no longer"}]
    for chat, least in zip((*chats, parting), reused, strict=True):
        prompt, job = vocabulary.encode_chat(chat), Job()
        fresh = list(model.engine()[0].generate(prompt, 6, GREEDY))
        assert list(engine.generate(prompt, 6, GREEDY, job)) == fresh
        assert job.reused >= least if least else not job.reused


def test_a_cache_of_keys_is_rewound_to_a_common_prefix(llama):
    check_prefixes(llama, [0, 50, 50, 30])


@pytest.mark.timeout(240)
def test_a_recurrent_state_is_reused_but_never_rewound(home):
    check_prefixes(Model(home, "qwen35", "--context", "128", "--together", "2"), [0, 50, 50, 0])


# ---- OpenAI's API ----


@pytest.fixture(scope="module")
def address(llama):
    with llama.serving() as found:
        yield found


def client_of(address, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=address, api_key=key, max_retries=0, http_client=http)


@pytest.fixture
def client(address):
    return client_of(address)


def chat(client, **more):
    return client.chat.completions.create(**CHAT | more).choices[0].message.content


def test_it_lists_its_model(client):
    assert [model.id for model in client.models.list()] == ["llama"]


def test_a_chat_is_the_same_whole_streamed_and_on_the_terminal(client, llama):
    whole = client.chat.completions.create(**CHAT, temperature=0)
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *pieces, last = client.chat.completions.create(**CHAT, **usage, temperature=0)
    text = whole.choices[0].message.content
    assert "".join(each.choices[0].delta.content for each in pieces) == text
    assert pieces[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.usage.completion_tokens, last.usage.prompt_tokens) == (12, 14)
    printed = llama.run("--prompt", "hello", "--max-tokens", "12").stdout
    assert printed.split() == text.split()


def test_a_completion_ends_before_its_stop(client):
    asked = {"model": "any", "prompt": "hello", "max_tokens": 40, "seed": 1}
    text = client.completions.create(**asked).choices[0].text
    stop = next(text[at : at + 2] for at in range(3, 40) if text[at : at + 2].isascii())
    pieces = [
        each.choices[0] for each in client.completions.create(**asked, stop=stop, stream=True)
    ]
    assert "".join(each.text for each in pieces) == text[: text.index(stop)]
    assert pieces[-1].finish_reason == "stop"


def test_a_seed_gives_its_own_answer_alone_and_in_company(client, home):
    def answer(seed):
        return chat(client, seed=seed, top_p=0.9, max_tokens=60)

    alone, before = list(map(answer, range(6))), home.status()["calls_run_together"]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == alone
    assert len(set(alone)) == 6 and home.status()["calls_run_together"] > before


def test_a_common_prefix_is_read_once(client):
    ask = client.completions.create
    _, second = (ask(model="any", prompt=LONG + end, max_tokens=1).usage for end in ("xx", "yy"))
    assert second.prompt_tokens_details.cached_tokens == len(LONG)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"n": 2}, "n: this server does not honour it"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"extra_body": {"top_k": 4}}, "top_k"),
        ({"temperature": -1}, "temperature: expected a number"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop: expected"),
        ({"messages": []}, "messages: expected"),
        ({"messages": [{"role": "tool", "content": ""}]}, "role is one of"),
        ({"messages": [{"role": "user", "content": "x" * 200}], "stream": True}, "no room"),
    ],
)
def test_what_it_does_not_honour_is_a_400(client, more, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, **more)


def post(address, body, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    headers = {"Content-Type": "application/json"} | headers
    connection.request("POST", "/v1/completions", body, headers)
    return connection


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b'{"prompt": ', {}, 400),
        (b"[" * 100_000, {}, 400),
        (b"\xff{}", {}, 400),
        (b'{"prompt": "\\ud800"}', {}, 400),
        (b'{"prompt": [99999]}', {}, 400),
        (b'{"prompt": "a", "temperature": NaN}', {}, 400),
        (b" " * (MOST_BYTES + 1), {}, 413),
        (b'{"prompt": "a"}', {"Content-Type": "text/plain"}, 415),
        (b'{"prompt": "a"}', {"Host": "example.org"}, 403),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_request_gets_a_clear_error(address, body, headers, status):
    reply = post(address, body, **headers).getresponse()
    assert reply.status == status and json.load(reply)["error"]["message"]


def test_a_key_is_required_once_it_is_given(llama):
    with llama.serving("--api-key", "secret") as address:
        assert chat(client_of(address, "secret"))
        with pytest.raises(openai.AuthenticationError):
            chat(client_of(address, "secre"))


def test_it_survives_a_restart_of_the_daemon(llama, start_daemon, tmp_path):
    first, link = start_daemon("cpu", "interpret"), tmp_path / "socket"
    link.symlink_to(first.socket)
    with llama.serving(UOPD_SOCKET=str(link)) as address:
        before = chat(client_of(address), temperature=0)
        first.stop()
        link.unlink()
        link.symlink_to(start_daemon("cpu", "interpret").socket)
        assert chat(client_of(address), temperature=0) == before
