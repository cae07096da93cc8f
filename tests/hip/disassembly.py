"""A code object's instructions as text, from the comgr library that comes with hiprtc."""

import ctypes
import os
import re
from ctypes import CFUNCTYPE, byref, c_char_p, c_uint64, c_void_p

import pytest

READ = CFUNCTYPE(c_uint64, c_uint64, c_void_p, c_uint64, c_void_p)
PRINT = CFUNCTYPE(None, c_char_p, c_void_p)
ANNOTATE = CFUNCTYPE(None, c_uint64, c_void_p)


class Disassembly:
    """All that the kernel can reach without a call. `text` and `successors` go by address."""

    def __init__(self, code, target):
        comgr = ctypes.CDLL(os.path.join(os.environ["ROCM"], "lib/libamd_comgr.so"))
        printed, jumps, info, size = [], [], c_uint64(), c_uint64()

        def read(address, room, most, _):
            data = bytes(code.image[address : address + most])
            ctypes.memmove(room, data, len(data))
            return len(data)

        callbacks = (
            READ(read),
            PRINT(lambda text, _: printed.append(text.decode().strip())),
            ANNOTATE(lambda address, _: jumps.append(address)),
        )
        name = f"amdgcn-amd-amdhsa--{target}".encode()
        assert comgr.amd_comgr_create_disassembly_info(name, *callbacks, byref(info)) == 0
        self.text, self.successors, waiting = {}, {}, [code.entry]
        while waiting:
            if (address := waiting.pop()) in self.text:
                continue
            jumps.clear()
            status = comgr.amd_comgr_disassemble_instruction(
                info, c_uint64(address), None, byref(size)
            )
            if status and os.environ.get("CLANG"):
                pytest.skip("ROCm's disassembler is too old for this clang's code")
            assert status == 0, f"there is no instruction at {address:#x}"
            self.text[address] = text = printed.pop()
            goes_on = not re.match("s_(branch|endpgm|setpc)", text)
            self.successors[address] = [address + size.value, *jumps] if goes_on else [*jumps]
            waiting += self.successors[address]
        comgr.amd_comgr_destroy_disassembly_info(info)

    def matching(self, pattern):
        return {address for address, text in self.text.items() if re.match(pattern, text)}

    def reached_from(self, start, stops):
        """What can run after `start`, up to and with any of `stops`."""
        reached, waiting = set(), list(self.successors[start])
        while waiting:
            if (address := waiting.pop()) not in reached:
                reached.add(address)
                if address not in stops:
                    waiting += self.successors[address]
        return reached
