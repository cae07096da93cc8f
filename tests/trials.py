"""What the soak and the tests of the service share: small programs with known results, a client
that ignores the protocol's rules, and a process's footprint."""

from __future__ import annotations

import array
import contextlib
import enum
import mmap
import os
import random
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from uopd.library import Batch, Call, Scalar, Session, View

THREADS = 32
WORD = 1 << 32


def load_each_word(count: int) -> str:
    """The opening of a program from %1 to %0: thread %4 of its block loads word %7 as %8."""
    return f"""
        %0 = buffer u32 {count}
        %1 = buffer u32 {count}
        %2 = const i32 {count // THREADS}
        %3 = block i32 %2 0
        %4 = thread i32 0 {THREADS}
        %5 = const i32 {THREADS}
        %6 = mul i32 %3 %5
        %7 = add i32 %6 %4
        %8 = load u32 %1 %7"""


def affine(count: int, factor: int) -> str:
    """out[i] = in[i] * factor + a scalar, over `count` words: a multiple of THREADS."""
    return f"""program affine {load_each_word(count)}
        %9 = scalar i32 0 1000000
        %10 = const u32 {factor}
        %11 = mul u32 %8 %10
        %12 = cast u32 %9
        %13 = add u32 %11 %12
        store %0 %7 %13"""


def mirror(count: int) -> str:
    """Reverses each run of THREADS words, through local memory and a barrier."""
    return f"""program mirror {load_each_word(count)}
        %9 = local u32 {THREADS}
        store %9 %4 %8
        barrier
        %10 = const i32 {THREADS - 1}
        %11 = sub i32 %10 %4
        %12 = load u32 %9 %11
        store %0 %7 %12"""


# Counts in its second word for as long as its first is 0: on a new buffer, for ever.
ENDLESS = """program endless
    %0 = buffer u32 2
    %1 = const i32 0
    %2 = const u32 0
    %3 = const u32 1
    %4 = loop
    %5 = load u32 %0 %1 1
    %6 = add u32 %5 %3
    store %0 %1 %6 1
    %7 = load u32 %0 %1
    %8 = eq bool %7 %2
    end %4 %8"""

# The same in so many blocks that they take every workgroup.
ENDLESS_BLOCKS = ENDLESS + "\n%20 = const i32 1000000\n%21 = block i32 %20 0"

# Each of two thousand million blocks stores its own index: as long a batch, but of short blocks.
MANY_BLOCKS = """program many_blocks
    %0 = buffer i32 1
    %1 = const i32 2000000000
    %2 = block i32 %1 0
    %3 = const i32 0
    store %0 %3 %2"""

# Stores at the index that its buffer holds, which only a check at run time can judge.
SCATTER = """program scatter
    %0 = buffer u32 2
    %1 = const i32 0
    %2 = load u32 %0 %1
    store %0 %2 %2"""


def upload(session: Session, words: Sequence[int]) -> View:
    view = View(session.buffer_create(4 * len(words)), 0, 0, 4 * len(words))
    session.write(view, array.array("I", words).tobytes())
    return view


def download(session: Session, view: View) -> list[int]:
    data = bytearray(view.size)
    session.read(view, data)
    return array.array("I", data).tolist()


def one_call(program: int, views: Sequence[View], *scalars: int) -> Batch:
    call = Call(program, len(views), len(scalars))
    return Batch([call], views, [Scalar(value) for value in scalars])


def start_endless(session: Session, text: str = ENDLESS) -> View:
    view = upload(session, [0, 0])
    session.run(one_call(session.program_create(text), [view]))
    return view


def check_arithmetic(session: Session, factor: int = 3, count: int = 2 * THREADS) -> None:
    """Runs a new program on new data, compares the result, and frees what it made."""
    words = [random.getrandbits(32) for _ in range(count)]
    view, program = upload(session, words), session.program_create(affine(count, factor))
    session.run(one_call(program, [view, view], 7))
    if download(session, view) != [(word * factor + 7) % WORD for word in words]:
        raise AssertionError(f"a wrong result, for the factor {factor}")
    session.program_destroy(program)
    session.buffer_destroy(view.buffer)


class Request(enum.IntEnum):
    """The first rows of REQUESTS in protocol/wire/wire.h."""

    HELLO = 0
    SHARE = 1
    STATUS = 2
    SYNCHRONIZE = 3
    CANCEL = 4
    BUFFER_CREATE = 5
    BUFFER_DESTROY = 6
    WRITE = 7
    READ = 8


HEADER = struct.Struct("<IHHQ")
MAGIC, VERSION = 0x44504F55, 2
DONE, ERROR = 0x100, 0x101
RING_START = 384  # in a link's memory: after the client's three counters


def frame(kind: int, body: bytes = b"", serial: int = 1, answer: bool = True) -> bytes:
    return HEADER.pack(len(body), kind, answer, serial) + body + bytes(-len(body) % 8)


class RawClient:
    """Speaks frames on the socket, with none of libuopd's checks."""

    def __init__(self, path: str, timeout: float = 20) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout)
        self.socket.connect(path)
        self.descriptors: list[int] = []

    def __enter__(self) -> RawClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()
        for descriptor in self.descriptors:
            os.close(descriptor)

    def _receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more, descriptors, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            self.descriptors += descriptors
            if not more:
                raise ConnectionResetError("the daemon ended the session")
            data += more
        return data

    def receive(self) -> tuple[int, bytes]:
        """The next reply's type and body."""
        size, kind, _, _ = HEADER.unpack(self._receive_exactly(HEADER.size))
        return kind, self._receive_exactly(size + -size % 8)[:size]

    def ask(self, kind: int, body: bytes = b"") -> tuple[int, bytes]:
        self.socket.sendall(frame(kind, body))
        return self.receive()

    def greet(self, version: int = VERSION) -> tuple[int, bytes]:
        return self.ask(Request.HELLO, struct.pack("<II", MAGIC, version))

    def share(self) -> mmap.mmap:
        """Moves to shared memory, and returns it."""
        self.greet()
        self.socket.sendall(frame(Request.SHARE, answer=False))
        return mmap.mmap(self.descriptors[0], 0)

    def send_until_stuck(self, data: bytes, most: int, patience: float = 0.3) -> int:
        """Repeats `data` and reads nothing. Returns how many bytes the daemon took."""
        self.socket.settimeout(patience)
        sent = 0
        with contextlib.suppress(TimeoutError, ConnectionError):
            while sent < most:
                self.socket.sendall(data)
                sent += len(data)
        return sent


def random_frames(chance: random.Random, count: int) -> bytes:
    """Sound headers before bodies of small numbers and extremes, which pass the first checks."""
    numbers = [0, 0, 0, 1, 1, 1, 2, 3, 8, 64, 4096, WORD - 1, 1 << 63, (1 << 64) - 1]
    frames = []
    for serial in range(2, count + 2):
        words = chance.choices(numbers, k=chance.choice([0, 1, 2, 2, 3, 3, 4, 6, 12]))
        body = struct.pack(f"<{len(words)}Q", *words)
        frames.append(frame(chance.randrange(Request.STATUS, 17), body, serial, serial % 2 == 0))
    return b"".join(frames)


def send_noise(client: RawClient, chance: random.Random) -> None:
    client.socket.sendall(chance.randbytes(chance.randrange(1, 4096)))


def send_half_a_frame(client: RawClient, chance: random.Random) -> None:
    client.greet()
    whole = frame(Request.WRITE, bytes(chance.randrange(1, 100_000)))
    client.socket.sendall(whole[: chance.randrange(1, len(whole))])


def send_random_frames(client: RawClient, chance: random.Random) -> None:
    client.greet()
    client.socket.sendall(random_frames(chance, 100))


def ask_and_never_read(client: RawClient, chance: random.Random) -> None:
    client.greet()
    size = chance.choice([8, 4096, 256 << 10])
    client.ask(Request.BUFFER_CREATE, struct.pack("<QQ", 1, size))
    read = frame(Request.READ, bytes(View(1, 0, 0, size)))
    client.send_until_stuck(read * 100, most=1 << 20, patience=0.05)


def scribble(client: RawClient, chance: random.Random) -> None:
    """Sends frames through shared memory, and overwrites it while the daemon reads."""
    with client.share() as memory:
        data = random_frames(chance, 200)
        memory[RING_START : RING_START + len(data)] = data
        memory[:8] = struct.pack("<Q", len(data))
        for reach in (RING_START + len(data), len(memory)):
            for _ in range(20):
                client.socket.sendall(b"\0")
                start = chance.choice([0, 128, len(memory) // 2, chance.randrange(reach - 64)])
                memory[start : start + 64] = chance.randbytes(64)


MISBEHAVIOURS = [send_noise, send_half_a_frame, send_random_frames, ask_and_never_read, scribble]


def misbehave(path: str, how: Callable[[RawClient, random.Random], None], seed: int) -> None:
    with RawClient(path) as client, contextlib.suppress(BrokenPipeError, ConnectionResetError):
        how(client, random.Random(seed))
        time.sleep(0.002)  # leaving at once would spare the daemon from reading it


class Footprint(NamedTuple):
    descriptors: int  # but for the one to each compiler, which starts on demand and then stays
    links: int  # mappings of memory shared with clients
    resident_bytes: int
    cpu_seconds: float


def footprint(pid: int) -> Footprint:
    process = Path(f"/proc/{pid}")
    fields = (process / "stat").read_text().rpartition(")")[2].split()
    compilers = sum(len(path.read_text().split()) for path in process.glob("task/*/children"))
    return Footprint(
        descriptors=len(os.listdir(process / "fd")) - compilers,
        links=(process / "maps").read_text().count("uopd-link"),
        resident_bytes=int(fields[21]) * mmap.PAGESIZE,
        cpu_seconds=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
    )


@contextlib.contextmanager
def as_user(user: int) -> Iterator[None]:
    """A session that is opened meanwhile is that user's."""
    before = os.geteuid()
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(before)


def eventually(condition: Callable[[], object], seconds: float = 15) -> bool:
    """Whether `condition` comes true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
