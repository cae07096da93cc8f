"""The daemon's own checks of a LOOP, which libuopd's keep its users from reaching."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import pytest
from harness import Daemon
from trials import DONE, ERROR, RawClient, Request

BATCH_CREATE, LOOP, ROUND = 11, 15, 0x102
SIZE = 1 << 20

View = tuple[int, int, int]  # buffer, offset, size


def views(*listed: View) -> bytes:
    return b"".join(struct.pack("<IIQQ", buffer, 0, *span) for buffer, *span in listed)


def loop(
    outputs: Sequence[View] = ((1, 0, 2),),
    feeds: Sequence[View] = (),
    stop: tuple[int, int] | None = None,
    batch: int = 1,
    rounds: int = 2,
) -> bytes:
    """`feeds` are targets and sources in turn, and `stop` is where to look for a 0."""
    counts = len(outputs), len(feeds) // 2, stop is not None
    header = struct.pack("<Q6I", rounds, *counts, *(stop or (0, 0)), 0)
    stops = bytes(8 if stop else 0)
    return header + views(*outputs, *feeds) + stops + struct.pack("<QII", batch, 0, 0)


@pytest.fixture
def client(cpu: Daemon) -> Iterator[RawClient]:
    """Buffer 1 starts with "abcd", and batch 1 does nothing."""
    with RawClient(cpu.socket) as client:
        client.greet()
        assert client.ask(Request.BUFFER_CREATE, struct.pack("<QQ", 1, SIZE))[0] == DONE
        assert client.ask(Request.WRITE, views((1, 0, 4)) + b"abcd")[0] == DONE
        assert client.ask(BATCH_CREATE, struct.pack("<QQ", 1, 0) + bytes(24))[0] == DONE
        yield client


def test_outputs_are_sent_before_feeds_are_copied(client: RawClient):
    replies = [client.ask(LOOP, loop(feeds=[(1, 0, 2), (1, 2, 2)]))]
    replies += client.receive(), client.receive()
    assert replies == [(ROUND, b"ab"), (ROUND, b"cd"), (DONE, b"")]
    assert client.ask(LOOP, loop(rounds=0)) == (DONE, b"")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (loop(batch=2), b"batch 2"),
        (loop(outputs=[(2, 0, 1)]), b"output 0"),
        (loop(outputs=[(1, SIZE, 1)]), b"output 0"),
        (loop(outputs=[(1, 0, SIZE)]), b"the limit is"),
        (loop(outputs=[(1, 0, 1)] * 1025), b"at most 1024"),
        (loop(feeds=[(1, 0, 2), (1, 2**64 - 1, 2)]), b"feed 0"),
        (loop(feeds=[(1, 0, 2), (1, 8, 3)]), b"of one size"),
        (loop(stop=(1, 2)), b"within the outputs"),
        (loop(stop=(2**32 - 1, 2)), b"within the outputs"),
        (loop() + bytes(8), b"one step for each variable"),
    ],
    ids=lambda value: value.decode() if len(value) < 32 else "",
)
def test_a_wrong_loop_is_refused_and_the_session_goes_on(client, body: bytes, message: bytes):
    kind, text = client.ask(LOOP, body)
    assert kind == ERROR and message in text
    assert client.ask(LOOP, loop()) == (ROUND, b"ab")


def test_a_loop_that_is_cut_short_anywhere_is_refused(client: RawClient):
    body = loop(feeds=[(1, 0, 2), (1, 2, 2)], stop=(0, 1))
    assert {client.ask(LOOP, body[:size])[0] for size in range(len(body))} == {ERROR}
