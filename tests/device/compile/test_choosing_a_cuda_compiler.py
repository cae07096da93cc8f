"""Which NVRTC and nvJitLink the daemon takes, among stand-ins, and what the doctor says of it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, ROOT

STAND_INS = Path(__file__).with_name("stand_ins")
NVRTC_CALLS = "CreateProgram CompileProgram DestroyProgram GetProgramLogSize GetProgramLog"
SITE = "lib/python3.12/site-packages"


def build(source, library, other_calls, **macros):
    text = (STAND_INS / source).read_text()
    aliases = [f"-Wl,--defsym={call}=succeed" for call in other_calls if f" {call}(" not in text]
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-I{ROOT}", *defines, *aliases, STAND_INS / source]
    subprocess.run([*command, "-o", library], check=True)


class Machine:
    def __init__(self, folder):
        self.folder, self.binary = folder, BINARY
        self.env = {
            "PATH": os.defpath,
            "LD_LIBRARY_PATH": str(folder / "driver"),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def driver(self, version, cards="90"):
        major, minor = map(int, version.split("."))
        sources = [ROOT / "device/drivers" / name for name in ("gpu_calls.h", "cuda.c")]
        calls = set(re.findall(r"\bcu[A-Z]\w+", "".join(path.read_text() for path in sources)))
        library = self.folder / "driver/libcuda.so.1"
        build("cuda.c", library, calls, VERSION=major * 1000 + minor * 10, CARDS=cards)

    def install(self, place, version, names="nvrtc nvJitLink", **macros):
        major, minor = version.split(".")
        macros |= {
            "MAJOR": major,
            "MINOR": minor,
            "CARDS": "75,90" if major == "13" else "70,75,90",
        }
        for name in names.split():
            calls = [f"nvrtc{call}" for call in NVRTC_CALLS.split()]
            build("compiler.c", self.folder / place / f"lib{name}.so.{major}", calls, **macros)

    def look_only_in(self, *places):
        self.env["UOPD_CUDA_LIBRARIES"] = ":".join(str(self.folder / place) for place in places)

    def toolkits(self, versions):
        for version in versions.split():
            self.install(version, version)
        self.look_only_in(*versions.split())

    def doctor(self, check="compiler", device="cuda"):
        command = [self.binary, "doctor", "--device", device, check]
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout

    def chosen(self):
        """The versions of NVRTC and of nvJitLink, once the first is seen to have compiled."""
        page = self.doctor()
        versions = dict(re.findall(r"(NVRTC|nvJitLink) ([\d.]+), .*: chosen$", page, re.MULTILINE))
        assert "All is well" in page, page
        (cached,) = self.folder.glob("cache/uopd/*/*")
        assert cached.read_bytes().endswith(f"made by {versions['NVRTC']}".encode())
        return versions["NVRTC"], versions["nvJitLink"]


@pytest.fixture
def machine(tmp_path):
    """Its folder's name has all that a pattern would take for its own."""
    return Machine(tmp_path / "my {files, [1]} *")


@pytest.mark.parametrize(
    ("driver", "card", "toolkits", "chosen", "other", "reason"),
    [
        ("13.0", "90", "12.6 13.0", "13.0", "12.6", "a newer one fits"),
        ("12.8", "90", "13.0 12.6", "12.6", "13.0", "the driver runs only CUDA 12 and earlier"),
        ("12.8", "90", "12.9 12.6", "12.6", "12.9", "it is newer than the driver"),
        ("12.2", "90", "12.9 12.6", "12.6", "12.9", "it is newer than the driver"),
        ("12.4", "90", "12.4 12.9", "12.9", "12.4", "its code cannot use Hopper's TMA"),
        ("12.2", "90", "12.9 12.4", "12.9", "12.4", "its code cannot use Hopper's TMA"),
        ("12.4", "75", "12.9 12.4", "12.4", "12.9", "it is newer than the driver"),
        ("13.0", "70", "13.0 12.9", "12.9", "13.0", "it does not compile for sm_70"),
        ("12.2", "90", "12.1 12.9", "12.9", "12.1", "uopd needs CUDA 12.4 or later"),
    ],
)
def test_of_several_toolkits_one_that_fits_is_chosen(
    machine, driver, card, toolkits, chosen, other, reason
):
    machine.driver(driver, card)
    machine.toolkits(toolkits)
    assert machine.chosen() == (chosen, chosen)
    assert re.search(rf"NVRTC {other}, .*/libnvrtc.so.\d+: {reason}\n", machine.doctor())


@pytest.mark.parametrize(
    ("card", "toolkits", "lacks"),
    [("90", "12.4", True), ("90", "12.4 12.5", False), ("75", "12.4", False)],
)
def test_the_figures_say_whether_the_chosen_compiler_does_without_tma(
    machine, card, toolkits, lacks
):
    machine.driver("12.4", card)
    machine.toolkits(toolkits)
    page = machine.doctor("driver")
    assert "132 units" in page and ("tiles copied without TMA" in page) == lacks, page


def test_the_linker_is_the_nearest_that_is_no_older_and_of_the_same_major_version(machine):
    machine.driver("13.0")
    machine.install("newest", "13.1", "nvrtc")
    machine.install("older", "12.6", "nvrtc")
    linkers = ["13.0", "12.1", "12.4", "12.9", "12.8"]
    for version in linkers:
        machine.install(version, version, "nvJitLink")
    machine.look_only_in("newest", "older", *linkers)
    assert machine.chosen() == ("12.6", "12.8")
    assert "there is no nvJitLink of 13.1 or a later 13.x" in machine.doctor()


def test_a_damaged_copy_is_passed_over(machine):
    machine.driver("13.0")
    machine.install("crashes", "13.0", FAULTY=1)
    machine.install("sound", "12.6")
    (machine.folder / "sound/libnvrtc.so.13").write_text("an interrupted download")
    machine.look_only_in("crashes", "sound")
    assert machine.chosen() == ("12.6", "12.6")
    assert re.search("it crashed as it was opened(.|\n)*too short", machine.doctor())


@pytest.mark.parametrize(
    ("driver", "card", "toolkits", "message"),
    [
        ("13.0", "90", "", "cannot find libnvrtc; run `pip install 'uopd[cu13]'`"),
        ("12.1", "90", "12.1", "uopd needs CUDA 12.4 or later; run `pip install 'uopd[cu12]'`"),
        ("13.0", "70", "13.0", "it does not compile for sm_70; run `pip install 'uopd[cu12]'`"),
        ("11.8", "90", "12.6", "the driver is that of CUDA 11.8, and uopd needs CUDA 12's (525)"),
    ],
)
def test_where_none_fits_the_way_out_is_named(machine, driver, card, toolkits, message):
    machine.driver(driver, card)
    machine.toolkits(toolkits)
    machine.look_only_in("empty", *toolkits.split())
    assert message in machine.doctor()


# A version from the future outdoes any real toolkit that this machine has.
@pytest.mark.parametrize(
    ("variable", "folder"),
    [("PATH", "bin"), ("PYTHONPATH", SITE), (None, "bin"), (None, f"{SITE}/uopd")],
    ids=["activated", "pip --target", "the command", "the package's daemon"],
)
@pytest.mark.parametrize("packages", [("cuda_nvrtc", "nvjitlink"), ("cu13", "cu13")], ids=str)
def test_the_wheels_of_an_environment_are_found(machine, variable, folder, packages):
    machine.driver("99.1")
    machine.install(f"venv/{SITE}/nvidia/{packages[0]}/lib", "99.1", "nvrtc")
    machine.install(f"venv/{SITE}/nvidia/{packages[1]}/lib", "99.1", "nvJitLink")
    place = machine.folder / "venv" / folder
    place.mkdir(exist_ok=True)
    if variable:
        machine.env[variable] = f"/nowhere::{place}"
    else:
        machine.binary = shutil.copy(BINARY, place)
    assert machine.chosen() == ("99.1", "99.1")


def test_the_toolkit_that_cuda_path_names_comes_before_a_newer_one(machine):
    machine.driver("99.1")
    machine.install("named/lib64", "99.0")
    machine.install("driver", "99.1")
    machine.env["CUDA_PATH"] = str(machine.folder / "named")
    assert machine.chosen() == ("99.0", "99.0")
    assert "CUDA_PATH names another" in machine.doctor()


def test_a_card_that_is_too_old_gives_way_to_the_next(machine):
    machine.driver("12.8", "61,90")
    page = machine.doctor("driver", "auto")
    assert "stand-in 1 (sm_90)" in page
    assert "132 units at 1.98 GHz, 50.0 MiB of L2, memory at 3352 GB/s" in page


def test_a_card_that_is_too_old_does_not_give_way_to_the_cpu(machine):
    machine.driver("12.8", "61")
    if Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD card, which would be taken")
    assert "the card is sm_61, and the worker needs sm_70" in machine.doctor("driver", "auto")
