"""What Hopper's programs do with a tensor map that their workgroup has kept, as their PTX shows."""

import re
import shutil
import subprocess

import pytest
from harness import ROOT

KERNEL = """
#include "device/kernel/target_cuda.h"
#include "device/kernel/hopper.h"
KERNEL(32) void find(u64 *map, u64 elements) {
    *map = find_map<u16, 64, 64>(0, 0, elements, 64, 64);
}
"""


def test_a_kept_map_is_acquired_again_in_each_launch(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    (tmp_path / "find.cu").write_text(KERNEL)
    command = ["nvcc", "-ptx", "-arch=sm_90a", "-std=c++17", "-rdc=true", "-w", f"-I{ROOT}"]
    subprocess.run([*command, "find.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "find.ptx").read_text()
    finding, rest = ptx.split("tensormap.cp_fenceproxy")
    written, acquired = rest.split("fence.proxy.tensormap::generic.acquire")
    branches = set(re.findall(r"bra\S*\s+(\S+);", finding))
    assert "%gridid" in finding
    assert any(f"{label}:" in written for label in branches), "only a new map is acquired"
    assert any(f"{label}:" in acquired for label in branches), "every use pays for an acquire"
