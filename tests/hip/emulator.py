"""Executes the stand-in's launches in the AMD emulator of a tinygrad checkout on PYTHONPATH.

    emulator.py SOCKET LIBRARY

tinygrad gives the instructions their meaning. This adds what a resident kernel needs: workgroups
that run side by side in a random order, calls, a clock and atomics. Registers, stacks and local
memory start as rubbish. A launch fails if a workgroup's waves stop at different barriers, if it
makes a flat access or a masked matrix instruction, or if the worker reads what may change through
the scalar cache.
"""

import array
import ctypes
import functools
import itertools
import mmap
import os
import random
import re
import select
import socket
import struct
import sys
import time
import traceback

from code_object import CodeObject
from test.mockgpu.amd import emu
from tinygrad.renderer.amd import decode_inst

LOCAL_LIMIT = 64 << 10
RUBBISH = 0xA5
SPARE = 252  # the first of four vector registers that are borrowed for one instruction
TURNS = (50, 500, 5000)  # instructions that a wave runs before another does
MAP_NORESERVE, MAP_FIXED_NOREPLACE = 0x4000, 0x100000
# There are no caches and no pipeline.
NO_EFFECT = re.compile(
    r"S_(WAIT|DELAY|NOP|SLEEP|SETPRIO|CLAUSE|SET_INST_PREFETCH|SENDMSG$|BARRIER_SIGNAL)"
    r"|(BUFFER|GLOBAL)_(GL._)?(INV|WB)"
)
RDNA3_INVALIDATIONS = (
    "0000ace0",
    "0000b0e0",
)  # buffer_gl0_inv and gl1: tinygrad cannot decode them
# v_wmma for f16 and bf16. Compiled during a launch, they take long enough to look like a stall.
SLOW_TO_COMPILE = ("024040cc122d0a1c", "024041cc122d0a1c")
# s_setprio 1. Only ping-pong has it, where each half of a workgroup keeps to its own barriers.
RAISE_PRIORITY = bytes.fromhex("01008fbf")
# The sizes, in registers, of what a kernel may ask to start with. The fourth is its argument.
USER_REGISTERS = (4, 2, 2, 2, 2, 2, 1)

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p


class Step(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("buffers", ctypes.c_uint8 * 6),
        ("skip", ctypes.c_uint16),
    )


def memory(content):
    return (ctypes.c_char * len(content)).from_buffer_copy(content)


def rubbish(size):
    """tinygrad reads for idle lanes too, so any 32-bit offset from here must be readable."""
    area = mmap.mmap(-1, 9 << 30, mmap.MAP_PRIVATE | MAP_NORESERVE)
    area.write(bytes([RUBBISH]) * size)
    return ctypes.c_char.from_buffer(area)


class Clock:
    """Real time, less what went into compiling instructions, in ticks of the card's counter."""

    lost_ns, kilohertz = 0, 0

    @classmethod
    def ticks(cls):
        return (time.monotonic_ns() - cls.lost_ns) * cls.kilohertz // 10**6


class Wave:
    def __init__(self, launch, workgroup, first_thread, local):
        code, size = launch.code, emu._wave_size(launch.code.family)
        self.state = emu._init_wave(
            *(code.address + code.entry, first_thread, launch.threads, launch.threads, 1, 1, 0),
            *(code.resources, code.scratch_bytes, code.family, workgroup, 0, 0),
            *(launch.user_registers(), size),
        )
        self.scalars, self.vectors, self.size = self.state._sgpr_mv, self.state._vgpr_mv, size
        scalars, vectors, accumulators = (
            buffer._buf.va_addr
            for buffer in (self.state.sgpr_buf, self.state.vgpr_buf, self.state.accvgpr_buf)
        )
        self.accumulators = self.state.accvgpr_buf.as_memoryview(force_zero_copy=True).cast("I")
        ctypes.memset(vectors + 4 * size, RUBBISH, 4 * size * 255)
        self.stack = rubbish(code.scratch_bytes * size)
        local, stack = ctypes.addressof(local), ctypes.addressof(self.stack)
        self.buffers = (ctypes.c_uint64 * 6)(scalars, vectors, 0, local, stack, accumulators)
        self.launch, self.at_barrier, self.ended = launch, False, False

    def pair(self, register):
        return self.scalars[register] | self.scalars[register + 1] << 32

    def set_pair(self, register, value):
        self.scalars[register], self.scalars[register + 1] = value & 0xFFFFFFFF, value >> 32

    def lanes(self):
        mask = self.pair(emu.EXEC_LO.offset)
        return [lane for lane in range(self.size) if mask >> lane & 1]

    def vector(self, register, lane, words=1):
        first = (register.offset - 256) * self.size + lane
        return sum(self.vectors[first + n * self.size] << 32 * n for n in range(words))

    def set_vector(self, register, lane, value):
        self.vectors[(register.offset - 256) * self.size + lane] = value

    def run(self, budget):
        code = self.launch.code
        while budget and not self.at_barrier and not self.ended:
            budget = run_wave(code.steps, code.address, len(code.image), self.buffers, budget)
            assert budget >= 0, f"a jump to {self.state.pc:#x}"
            if budget and (own := code.prepare(self.state.pc)):
                action, instruction, size = own
                self.state.pc += size
                action(self, instruction)

    # ---- The instructions that tinygrad lacks, or that need checking ----

    def end(self, _):
        self.ended = True

    def barrier(self, _):
        self.at_barrier = True

    def get_counter(self, instruction):
        self.set_pair(instruction.sdst.offset, self.state.pc)

    def jump(self, instruction):
        self.state.pc = self.pair(instruction.ssrc0.offset)

    def call(self, instruction):
        target = self.pair(instruction.ssrc0.offset)
        self.get_counter(instruction)
        self.state.pc = target

    def read_clock(self, instruction):
        register = instruction.sdata if self.size == 64 else instruction.sdst
        self.set_pair(register.offset, Clock.ticks())

    def access(self, instruction):
        """A global access's address in each active lane, and its first register of data."""
        newer = hasattr(instruction, "vaddr")
        names = ("vaddr", "vsrc", "ioffset") if newer else ("addr", "data", "offset")
        address, data, offset = (getattr(instruction, name) for name in names)
        sign, base = 1 << (23 if newer else 12), instruction.saddr.offset
        offset = (offset & sign - 1) - (offset & sign)
        start, words = (self.pair(base) + offset, 1) if base < 124 else (offset, 2)
        return {lane: start + self.vector(address, lane, words) for lane in self.lanes()}, data

    def store_words(self, instruction):
        """tinygrad's rounds an address down to a whole word. The hardware takes any, so the
        compiler joins neighbouring halves wherever they start."""
        addresses, data = self.access(instruction)
        if not any(at % 4 for at in addresses.values()):
            self.execute(instruction)
            return
        file = self.accumulators if getattr(instruction, "acc", 0) else self.vectors
        registers = [self.register(data.offset - 256 + n, file) for n in range(data.sz)]
        for lane, at in addresses.items():
            words = array.array("I", (register[lane] for register in registers)).tobytes()
            ctypes.memmove(at, words, len(words))

    def fetch_add(self, instruction):
        addresses, data = self.access(instruction)
        for lane, at in addresses.items():
            word = ctypes.c_uint32.from_address(at)
            old, word.value = word.value, word.value + self.vector(data, lane)
            if any(getattr(instruction, bit, 0) for bit in ("glc", "sc0", "th")):
                self.set_vector(instruction.vdst, lane, old)

    def permute(self, instruction):
        """tinygrad's follows the addresses of idle lanes too, out of the registers."""
        values = {lane: self.vector(instruction.data0, lane) for lane in self.lanes()}
        for lane in values:
            source = (self.vector(instruction.addr, lane) + instruction.offset0) // 4 % self.size
            self.set_vector(instruction.vdst, lane, values.get(source, 0))

    def scalar_load(self, instruction):
        launch, address = self.launch, self.pair(instruction.sbase.offset)
        constant = any(
            0 <= address - ctypes.addressof(area) <= len(area)
            for area in (launch.argument, launch.code.memory)
        )
        assert constant or launch.code.kernel != "worker", f"a scalar load of {address:#x}"
        self.execute(instruction)

    def multiply_matrices(self, instruction):
        """tinygrad's takes no factor from accumulator registers."""
        assert len(self.lanes()) == self.size, f"{instruction!r} in a wave that is masked"
        bits, spares = int.from_bytes(instruction.to_bytes(), "little"), []
        for which, at in enumerate((32, 41)):
            if self.size == 64 and bits >> 59 + which & 1:
                first = bits >> at & 0xFF
                bits ^= 1 << 59 + which | (first ^ SPARE + len(spares)) << at
                spares += [self.register(first + n, self.accumulators) for n in range(2)]
        self.execute(instruction, bits, spares)

    def widen_negated(self, instruction):
        """tinygrad's ignores the bit that negates a part of a word."""
        bits = int.from_bytes(instruction.to_bytes(), "little")
        source = bits >> 32 & 0xFF
        negated = [word ^ 0x80008000 for word in self.register(source, self.vectors)]
        self.execute(instruction, bits ^ 1 << 52 ^ (source ^ SPARE) << 32, [negated])

    def register(self, number, file):
        return file[number * self.size :][: self.size].tolist()

    def execute(self, instruction, bits=None, spares=()):
        """Or another in its place, which reads `spares` from the registers at SPARE."""
        self.state.pc -= instruction.size()
        address, room = self.state.pc, self.vectors[SPARE * self.size :][: len(spares) * self.size]
        if spares:
            kept, room[:] = room.tolist(), array.array("I", itertools.chain(*spares))
            self.state.pc = ctypes.addressof(encoded_as(bits))
        (program, runtime), _ = compile_at(self.state.pc, self.launch.code.family)
        runtime.fxn(*(ctypes.c_uint64(self.buffers[n]) for n in program.arg.globals))
        if spares:
            room[:], self.state.pc = array.array("I", kept), address + instruction.size()


ACTIONS = {
    "S_ENDPGM": Wave.end,
    "S_BARRIER(_WAIT)?": Wave.barrier,
    "S_GETPC_B64": Wave.get_counter,
    "S_SETPC_B64": Wave.jump,
    "S_SWAPPC_B64": Wave.call,
    "S_SENDMSG_RTN_B64|S_MEMREALTIME": Wave.read_clock,
    "GLOBAL_ATOMIC_ADD(_U32)?": Wave.fetch_add,
    "GLOBAL_STORE_(DWORD(X.)?|B32|B64|B96|B128)": Wave.store_words,
    "DS_BPERMUTE_B32": Wave.permute,
    "S_LOAD_.*": Wave.scalar_load,
    "V_(WMMA|MFMA)_.*": Wave.multiply_matrices,
}


@functools.cache
def encoded_as(bits):
    return memory(bits.to_bytes(16, "little"))


@functools.cache
def compile_at(address, family):
    started = time.monotonic_ns()
    compiled = emu._decode_at(address, family)
    Clock.lost_ns += time.monotonic_ns() - started
    return compiled


@functools.cache
class Code(CodeObject):
    def __init__(self, path):
        super().__init__(path)
        self.memory = memory(self.image + bytes(16))
        self.address = ctypes.addressof(self.memory)
        self.steps = (Step * (len(self.image) // 4 + 1))()
        self.own = {}

    def prepare(self, address):
        """Returns what a Wave does for the instruction there, or else gives it a step."""
        if address in self.own:
            return self.own[address]
        encoded, step = ctypes.string_at(address, 16), self.steps[(address - self.address) // 4]
        if self.family == "rdna3" and encoded[:4].hex() in RDNA3_INVALIDATIONS:
            step.skip = 8
            return None
        instruction = decode_inst(encoded, self.family)
        name = emu._op_name(instruction)
        assert not name.startswith("FLAT_"), f"a flat access: {instruction!r}"
        if name.startswith("V_CVT_F32_F16") and getattr(instruction, "src0_neg", 0):
            return self.own.setdefault(address, (Wave.widen_negated, instruction, 8))
        for pattern, action in ACTIONS.items():
            if re.fullmatch(pattern, name):
                return self.own.setdefault(address, (action, instruction, instruction.size()))
        if NO_EFFECT.match(name):
            step.skip = instruction.size()
        else:
            (program, runtime), _ = compile_at(address, self.family)
            step.function = ctypes.cast(runtime.fxn, ctypes.c_void_p)
            step.buffers[: len(program.arg.globals)] = program.arg.globals
        return None


class Workgroup:
    def __init__(self, launch, index):
        self.local = rubbish(LOCAL_LIMIT)
        self.ping_pong = launch.code.family == "cdna" and RAISE_PRIORITY in launch.code.image
        firsts = range(0, launch.threads, emu._wave_size(launch.code.family))
        self.waves = [Wave(launch, index, first, self.local) for first in firsts]

    def run(self, chance):
        """Gives each wave a turn, and returns whether any is left."""
        for wave in chance.sample(self.waves, len(self.waves)):
            wave.run(chance.choice(TURNS))
        self.waves = [wave for wave in self.waves if not wave.ended]
        if all(wave.at_barrier for wave in self.waves):
            for team in (self.waves[:4], self.waves[4:]) if self.ping_pong else (self.waves,):
                assert len({wave.state.pc for wave in team}) <= 1, "waves at different barriers"
            for wave in self.waves:
                wave.at_barrier = False
        return bool(self.waves)


class Launch:
    def __init__(self, path, threads, local_bytes, argument):
        self.code, self.threads = Code(path), threads
        self.argument = memory(argument.ljust(4096, b"\0"))
        assert self.code.local_bytes + local_bytes <= LOCAL_LIMIT, "too much local memory"

    def user_registers(self):
        values = [bytes(4 * count) for count in USER_REGISTERS]
        values[3] = struct.pack("<Q", ctypes.addressof(self.argument))
        wanted = b"".join(v for bit, v in enumerate(values) if self.code.properties >> bit & 1)
        return list(memoryview(wanted).cast("I"))

    def run(self, workgroups, connection, chance):
        """Eight are resident at once. It gives up if the stand-in's process has gone."""
        waiting, resident = list(range(workgroups)), []
        while (waiting or resident) and not select.select([connection], [], [], 0)[0]:
            while waiting and len(resident) < 8:
                resident.append(Workgroup(self, waiting.pop()))
            resident = [workgroup for workgroup in resident if workgroup.run(chance)]


def serve(connection, chance):
    request, (arena,), _, _ = socket.recv_fds(connection, 8192, 1)
    line, argument = request.split(b"\n", 1)
    *numbers, _, path = line.decode().split(" ", 6)
    address, workgroups, threads, local_bytes, Clock.kilohertz = map(int, numbers)
    place = ctypes.c_void_p(address), ctypes.c_size_t(os.fstat(arena).st_size)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED_NOREPLACE
    assert libc.mmap(*place, access, flags, arena, ctypes.c_long(0)) == address
    try:
        Launch(path, threads, local_bytes, argument).run(workgroups, connection, chance)
        connection.send(b"!")
    except BrokenPipeError:
        pass
    except Exception:  # the stand-in reports a fault, and the test prints this
        traceback.print_exc()
    finally:
        libc.munmap(*place)
        os.close(arena)


if __name__ == "__main__":
    run_wave = ctypes.CDLL(sys.argv[2]).run_wave
    run_wave.restype = ctypes.c_long
    run_wave.argtypes = (ctypes.c_void_p, *[ctypes.c_uint64] * 2, ctypes.c_void_p, ctypes.c_long)
    for encoded, family in itertools.product(SLOW_TO_COMPILE, ("rdna3", "rdna4")):
        emu._get_runner(bytes.fromhex(encoded) + bytes(4), family)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(sys.argv[1])
        listener.listen()
        print("listening", flush=True)
        chance = random.Random(0)
        while True:
            with listener.accept()[0] as client:
                serve(client, chance)
