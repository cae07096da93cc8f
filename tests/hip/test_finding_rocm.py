"""Where ROCm is found, and what is said of a copy that is there but cannot be used."""

import ctypes.util
import os
import shutil
import subprocess
from pathlib import Path

import cards
import pytest

SITE = "lib/python3.12/site-packages"
pytestmark = pytest.mark.skipif(
    bool(ctypes.util.find_library("amdhip64")) or Path("/opt/rocm").exists(),
    reason="this machine has ROCm, which would be found first",
)


def build(library, source="", *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", *flags, "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def damaged(library):
    """It needs libgone.so, which is no longer there."""
    build(gone := library.with_name("libgone.so"))
    build(library, "", "-Wl,--no-as-needed", f"-L{gone.parent}", "-lgone")
    gone.unlink()


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("PATH", "bin"), ("PYTHONPATH", SITE), (None, "bin"), (None, f"{SITE}/uopd")],
    ids=["activated", "pip --target", "the command", "the package's daemon"],
)
@pytest.mark.parametrize(("package", "ending"), [("_rocm_sdk_core", ".7"), ("torch", "")])
def test_the_wheels_of_an_environment_are_found(
    card, rocm, monkeypatch, variable, folder, package, ending
):
    (wheel := card.folder / "venv" / SITE / package / "lib").mkdir(parents=True)
    for library in (rocm / "lib").iterdir():
        if library.name in ("libamdhip64.so", "libhiprtc.so"):
            (wheel / (library.name + ending)).symlink_to(library)
        elif not library.name.startswith("libhiprtc.so"):
            (wheel / library.name).symlink_to(library)
    (place := card.folder / "venv" / folder).mkdir(exist_ok=True)
    card.env["ROCM_PATH"] = ""
    if variable:
        card.env[variable] = f"{os.defpath}:{place}"
    else:
        monkeypatch.setattr(cards, "BINARY", shutil.copy(cards.BINARY, place))
    code, page = card.uopd("doctor", "--device", "hip", "compiler")
    assert code == 0 and "an empty program took" in page, page


@pytest.mark.parametrize("variable", ["ROCM_PATH", "LD_LIBRARY_PATH"])
def test_a_missing_dependency_is_named_in_the_loaders_words(card, variable):
    damaged(library := card.folder / "lib/libamdhip64.so.7")
    place = card.folder if variable == "ROCM_PATH" else library.parent
    card.env |= {"ROCM_PATH": "", variable: str(place)}
    told = f"{library} is there, but does not load: libgone.so: cannot open shared object file"
    code, page = card.uopd("doctor", "--device", "hip", "driver")
    assert code == 1 and told in page and "not installed" not in page, page
    assert told in card.uopd("doctor", "--device", "auto", "driver")[1]


@pytest.mark.parametrize("name", ["libhiprtc.so", "libamd_comgr.so"])
def test_so_is_one_of_the_compiler(card, rocm, name):
    damaged(card.folder / "lib" / name)
    for sound in {"libamdhip64.so", "libhiprtc.so"} - {name}:
        (card.folder / "lib" / sound).symlink_to(rocm / "lib" / sound)
    card.env |= {"ROCM_PATH": str(card.folder), "XDG_CACHE_HOME": str(card.folder)}
    code, page = card.uopd("doctor", "--device", "hip", "compiler")
    assert code == 1 and f"{name} is there, but does not load: libgone.so" in page, page


def test_a_damaged_copy_gives_way_to_a_sound_one(card, rocm):
    damaged(card.folder / "lib/libamdhip64.so.7")
    card.env |= {"ROCM_PATH": str(card.folder), "LD_LIBRARY_PATH": str(card.folder / "sound")}
    (card.folder / "sound").mkdir()
    (card.folder / "sound/libamdhip64.so").symlink_to(rocm / "lib/libamdhip64.so")
    assert card.uopd("doctor", "--device", "hip", "driver")[0] == 0


def test_a_compiler_that_does_not_know_the_card_says_so(card, rocm):
    comgr = """
        int amd_comgr_get_isa_count(long *count) { return *count = 1, 0; }
        int amd_comgr_get_isa_name(long n, char **name) { return *name = "amdhsa--gfx942", 0; }"""
    build(card.folder / "lib/libamd_comgr.so", comgr)
    for name in ("libamdhip64.so", "libhiprtc.so"):
        (card.folder / "lib" / name).symlink_to(rocm / "lib" / name)
    card.env |= {"ROCM_PATH": str(card.folder), "XDG_CACHE_HOME": str(card.folder)}
    card.env["STAND_IN_TARGET"] = "gfx950"
    code, page = card.uopd("doctor", "--device", "hip", "compiler")
    assert code == 1 and "libhiprtc.so is too old to compile for gfx950" in page, page
