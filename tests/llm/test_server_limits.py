"""What the server does with requests that wait or hang up, on a model that writes without end."""

import asyncio
import itertools
import threading
import time
from types import SimpleNamespace

import small_files
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Listener
from trials import eventually

from uopd.llm.conversion import checked_header
from uopd.llm.server import MOST_WAITING, Server
from uopd.llm.vocabulary import Vocabulary


def test_waiting_requests_are_limited_and_a_hang_up_ends_the_work(tmp_path):
    started, ended = threading.Event(), threading.Event()

    def generate(prompt, most, sampling, job):
        started.set()
        for token in itertools.takewhile(lambda _: not job.is_cancelled, itertools.repeat(40)):
            time.sleep(0.001)
            yield token
        ended.set()

    header = checked_header(small_files.write(tmp_path / "m.gguf", "llama"))
    engine = SimpleNamespace(generate=generate, context=100, ends=[])
    server = Server(engine, Vocabulary.of_gguf(header.settings), "endless", 1, None)

    async def crowd():
        async with Client(Listener(server.application)) as client:
            client.session.connector._limit = 0
            posts = (
                client.post("/v1/completions", json={"prompt": "a"}) for _ in itertools.count()
            )
            held = list(map(asyncio.ensure_future, itertools.islice(posts, 1 + MOST_WAITING)))
            assert await asyncio.to_thread(eventually, lambda: started.is_set() and not server.room)
            assert (await next(posts)).status == 429 and not ended.is_set()
            for each in held:
                each.cancel()
            assert await asyncio.to_thread(ended.wait, 15)
            assert await asyncio.to_thread(eventually, lambda: server.room == 1 + MOST_WAITING)

    asyncio.run(crowd())
