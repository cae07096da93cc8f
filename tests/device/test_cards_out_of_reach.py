"""What `auto` does where Linux shows a card, and the vendor's library says that there is none.

Each machine is a private mount namespace, with a /sys and a /dev that the test made."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import BINARY, ROOT


class Vendor(NamedTuple):
    pci_vendor: str
    module: str
    node: str
    library: str
    filter: str


AMD = Vendor("0x1002", "amdgpu", "kfd", "libamdhip64.so.7", "HIP_VISIBLE_DEVICES")
NVIDIA = Vendor("0x10de", "nvidia", "nvidiactl", "libcuda.so.1", "CUDA_VISIBLE_DEVICES")
DISPLAY, ACCELERATOR, BRIDGE = "0x030000", "0x120000", "0x060400"
PRIVATELY = ["unshare", "--map-root-user", "--mount"]
# Without its capabilities, the namespace's root is held to a file's permissions.
ENTER = """mount --bind sys /sys && mount --bind dev /dev &&
    exec setpriv --bounding-set=-all --inh-caps=-all "$@" """

pytestmark = pytest.mark.parametrize("vendor", [AMD, NVIDIA], ids=lambda vendor: vendor.module)


@pytest.fixture(scope="module")
def blind_library(tmp_path_factory):
    """It has both vendors' calls, and each says that there is no card."""
    if subprocess.run(f"{' '.join(PRIVATELY)} setpriv true", shell=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    drivers = [ROOT / "device/drivers" / name for name in ("gpu_calls.h", "cuda.c", "hip.h")]
    calls = set(re.findall(r"\b(?:cu|hip)[A-Z]\w+", "".join(map(Path.read_text, drivers))))
    library = tmp_path_factory.mktemp("blind") / "library.so"
    source = "".join(f"int {call}(void) {{ return 100; }}" for call in calls)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


class Machine:
    """It has both vendors' libraries, so that none of this machine's own is used."""

    def __init__(self, folder, vendor, library):
        self.folder, self.vendor = folder, vendor
        self.env = {"PATH": os.defpath, "LD_LIBRARY_PATH": str(folder)}
        (folder / "dev").mkdir()
        for each in (AMD, NVIDIA):
            (folder / each.library).symlink_to(library)
        self.plug(BRIDGE, None)

    def plug(self, kind, driver):
        (device := self.folder / "sys/bus/pci/devices" / kind).mkdir(parents=True)
        (device / "vendor").write_text(f"{self.vendor.pci_vendor}\n")
        (device / "class").write_text(f"{kind}\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")

    def make_node(self, mode):
        (self.folder / "dev" / self.vendor.node).touch(mode)

    def doctor(self, check="driver"):
        command = [*PRIVATELY, "sh", "-c", ENTER, "sh", BINARY, "doctor", check]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    def refusal(self):
        page = self.doctor()
        assert re.search("FAILED +driver .*--device cpu", page), page
        return page

    def serves_on_the_cpu(self):
        page = self.doctor()
        assert re.search("ok +driver +cpu", page), page
        return page


@pytest.fixture
def machine(tmp_path, vendor, blind_library):
    return Machine(tmp_path, vendor, blind_library)


@pytest.mark.parametrize("kind", [DISPLAY, ACCELERATOR])
def test_a_card_whose_module_has_not_loaded_is_an_error(machine, vendor, kind):
    machine.plug(kind, None)
    machine.env[vendor.filter] = "0"
    assert f"run `modprobe {vendor.module}`" in machine.refusal()


def test_a_card_whose_node_was_not_given_to_a_container_is_an_error(machine, vendor):
    machine.plug(DISPLAY, vendor.module)
    assert f"cannot open /dev/{vendor.node} (No such file" in machine.refusal()


def test_a_card_that_this_user_may_not_open_is_an_error(machine, vendor):
    machine.plug(DISPLAY, vendor.module)
    machine.make_node(0)
    assert f"may not open /dev/{vendor.node}: join the group" in machine.refusal()
    assert "FAILED" in machine.doctor("permissions")


def test_a_card_whose_library_does_not_load_is_an_error(machine, vendor):
    if Path("/opt/rocm").exists():
        pytest.skip("this machine has ROCm, which would be taken instead")
    machine.plug(DISPLAY, vendor.module)
    (machine.folder / vendor.library).unlink()
    (machine.folder / vendor.library).write_text("an interrupted download")
    assert "too short" in machine.refusal()


def test_the_cpu_says_why_it_serves_beside_a_card_that_the_library_passes_over(machine, vendor):
    machine.plug(DISPLAY, vendor.module)
    machine.make_node(0o600)
    assert re.search("the CPU serves, since .* sees no card", machine.serves_on_the_cpu())


def test_a_machine_whose_only_card_is_a_virtual_machines_has_none(machine):
    machine.plug(DISPLAY, "vfio-pci")
    assert "warning" not in machine.serves_on_the_cpu()


@pytest.mark.parametrize("none", ["", "-1"])
def test_a_card_that_the_user_has_hidden_is_not_missed(machine, vendor, none):
    machine.plug(DISPLAY, None)
    machine.env[vendor.filter] = none
    assert "warning" not in machine.serves_on_the_cpu()


def test_the_system_unit_starts_after_the_module(vendor):
    unit = (ROOT / "scripts/packaging/systemd/system/uopd.service").read_text()
    for setting in ("Wants", "After"):
        assert re.search(rf"(?m)^{setting}=.*modprobe@{vendor.module}\.service", unit)
