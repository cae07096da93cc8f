"""Serves OpenAI's API over HTTP. Each answer has a thread, and the daemon runs them together."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import secrets
import signal
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.typedefs import Handler

from uopd.library import Status, UopdError
from uopd.llm.answers import Answer
from uopd.llm.chat import note
from uopd.llm.engine import Engine
from uopd.llm.openai import Json, ParameterError, Reply, error_of, request_of
from uopd.llm.vocabulary import Vocabulary

MOST_BYTES = 8 << 20  # of a request
MOST_WAITING = 256  # requests, beside those that run
BODY_SECONDS = 30  # in which a request must arrive
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refusal(message: str, status: int, parameter: str | None = None) -> web.Response:
    return web.json_response(error_of(message, status, parameter), status=status)


def http_status(error: UopdError) -> int:
    is_passing = error.status in (Status.NO_MEMORY, Status.DISCONNECTED, Status.LIMIT)
    return 400 if error.status is Status.INVALID else 503 if is_passing else 500


class Server:
    """Up to `running` answers run at once."""

    def __init__(
        self, engine: Engine, vocabulary: Vocabulary, name: str, running: int, key: str | None
    ) -> None:
        self.engine, self.vocabulary, self.name, self.key = engine, vocabulary, name, key
        self.threads = ThreadPoolExecutor(running)
        self.room, self.started = running + MOST_WAITING, int(time.time())
        self.application = web.Application(client_max_size=MOST_BYTES, middlewares=[self.guarded])
        self.application.router.add_get("/v1/models", self.models)
        self.application.router.add_post("/v1/completions", self.complete)
        self.application.router.add_post("/v1/chat/completions", self.complete)

    async def run(self, host: str, port: int) -> None:
        """Serves until it is interrupted or terminated."""
        runner = web.AppRunner(self.application, handler_cancellation=True, shutdown_timeout=1)
        ended = asyncio.Event()
        for each in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(each, ended.set)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=self.room).start()
            host, port = runner.addresses[0][:2]
            note(f"serving {self.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            await ended.wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks who is asking, and gives every error OpenAI's form. Without a key, the Host header
        and the content type keep out the web pages that a user on this machine visits."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self.key and not secrets.compare_digest(given, f"Bearer {self.key}".encode()):
            return refusal("the API key is missing or wrong", 401)
        if not self.key and not is_loopback(request.url.host or ""):
            return refusal("without --api-key, this server answers only as localhost", 403)
        if not self.room:
            return refusal(f"{MOST_WAITING} requests are waiting already; try again later", 429)
        self.room -= 1
        try:
            return await handler(request)
        except web.HTTPException as error:
            return refusal(error.text or error.reason, error.status)
        except UopdError as error:
            parameter = error.parameter if isinstance(error, ParameterError) else None
            return refusal(str(error), http_status(error), parameter)
        finally:
            self.room += 1

    async def models(self, request: web.Request) -> web.Response:
        model = {"id": self.name, "object": "model", "created": self.started, "owned_by": "uopd"}
        return web.json_response({"object": "list", "data": [model]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        is_chat, body = "chat" in request.path, await body_of(request)
        asked = await asyncio.to_thread(request_of, body, is_chat, self.vocabulary)
        answer = Answer(
            self.engine, self.vocabulary, asked.prompt, asked.sampling, asked.most, asked.stops
        )
        reply = Reply(self.name, is_chat, answer)
        async with contextlib.aclosing(self.pieces(answer)) as pieces:
            if asked.streams:
                return await stream(request, reply, pieces, asked.streams_usage)
            return web.json_response(reply.whole("".join([each async for each in pieces])))

    async def pieces(self, answer: Answer) -> AsyncGenerator[str, None]:
        """Yields all the text that has come since it was last asked. Closing it ends the work."""
        loop, arrived, changed = asyncio.get_running_loop(), list[str](), asyncio.Event()

        def add(piece: str) -> None:
            arrived.append(piece)
            changed.set()

        def work() -> None:
            for piece in answer:
                loop.call_soon_threadsafe(add, piece)

        working = loop.run_in_executor(self.threads, work)
        working.add_done_callback(lambda _: changed.set())
        try:
            while arrived or not working.done():
                if arrived:
                    text = "".join(arrived)
                    arrived.clear()
                    yield text
                else:
                    changed.clear()
                    await changed.wait()
            await working
        finally:
            answer.is_cancelled = True
            working.cancel()


async def body_of(request: web.Request) -> object:
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="the Content-Type must be application/json")
    try:
        return json.loads(await asyncio.wait_for(request.read(), BODY_SECONDS))
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the request took over {BODY_SECONDS} s") from None
    except (ValueError, RecursionError) as error:
        raise UopdError(f"the request is not JSON: {error}") from None


async def stream(
    request: web.Request, reply: Reply, pieces: AsyncIterator[str], with_usage: bool
) -> web.StreamResponse:
    """An error before the first piece gets its status, and a later one is the last event."""
    response = web.StreamResponse(headers=STREAM_HEADERS)

    async def send(event: Json) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    first = await anext(pieces, "")
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            await send(reply.piece(first, is_first=True))
            async for text in pieces:
                await send(reply.piece(text))
            await send(reply.piece("", is_last=True))
            if with_usage:
                await send(reply.chunk([]) | {"usage": reply.usage})
            await response.write(b"data: [DONE]\n\n")
        except UopdError as error:
            await send(error_of(str(error), http_status(error)))
    return response
