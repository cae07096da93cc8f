"""`uopd doctor`: its page for a sound device, and for each way in which a check can end."""

import os
import re

import pytest
from cards import ABORT


def verdicts(page):
    return {name: word for word, name in re.findall(r"(?m)^(ok|FAILED|skipped) +(\w+)", page)}


def test_the_cpu_passes_every_check_that_the_help_lists(card):
    code, page = card.uopd("doctor", "--device", "cpu")
    listed = card.uopd("doctor", "--help")[1].split("run:")[1].split()
    assert code == 0 and verdicts(page) == dict.fromkeys(listed, "ok"), page
    assert re.match(r"uopd \d.*\nLinux ", page) and f"ROCM_PATH={card.env['ROCM_PATH']}" in page


@pytest.mark.parametrize("check", ["compiler", "coherence", "copies", "allocation", "parking"])
def test_a_check_keeps_the_runtimes_rules(card, check):
    code, page = card.uopd("doctor", "--device", "hip", check)
    assert (code, verdicts(page)) == (0, {check: "ok"}), page


def test_what_rests_on_a_failed_check_is_skipped(card):
    card.fail("hipInit")
    code, page = card.uopd("doctor", "--device", "hip")
    assert code == 1 and re.search(
        r"FAILED +driver .*hipInit.*hipErrorUnknown.*\n +what to do", page
    )
    assert list(verdicts(page).values())[2:] == ["skipped"] * (len(verdicts(page)) - 2)


def test_a_crash_is_a_failed_check(card):
    card.fail("hipModuleLaunchKernel", code=ABORT)
    code, page = card.uopd("doctor", "--device", "hip", "worker")
    assert code == 1 and "it crashed: Aborted" in page


def test_a_hang_is_a_failed_check(card):
    os.mkfifo(card.folder / "calls")  # which the stand-in's first call waits to open
    code, page = card.uopd("doctor", "--device", "hip", "driver")
    assert code == 1 and "it did not finish in 15 s" in page


def test_wrong_results_are_noticed(card):
    """Without the emulator, compiled programs do nothing."""
    code, page = card.uopd("doctor", "--device", "hip", "compiled")
    assert code == 1 and "block 0 gave 0xffffffff" in page and "--tier interpret" in page


@pytest.mark.parametrize("arguments", [["teeth"], ["--patience", "0"], ["driver", "worker"]])
def test_a_mistake_in_the_command_is_named(card, arguments):
    code, page = card.uopd("doctor", *arguments)
    assert code == 2 and arguments[-1] in page
