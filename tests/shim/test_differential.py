"""A few of the random programs in tests/differential, on the CPU and on each card that it poses as.

`make test-differential` runs 2,000.
"""

import pytest
from differential.mutants import MUTANTS
from differential.program import MOTIFS
from differential.trial import try_seed
from forcing import forcing
from harness import ROOT

from uopd.backend.analysis.chip import CARDS


@pytest.mark.parametrize("card", [None, *CARDS])
@pytest.mark.parametrize("number", [0, 3, 4])  # the seeds between are slow to interpret
def test_a_random_program_agrees_with_numpy(devices, card, number):
    seed = 100 * [None, *CARDS].index(card) + number
    with forcing(devices["cpu:gpu" if card else "cpu", "interpret"], card=card):
        assert try_seed(seed).faults == []


@pytest.mark.parametrize("card", [None, *CARDS])
def test_a_random_program_agrees_with_numpy_in_any_company(devices, card):
    with forcing(devices["cpu:gpu" if card else "cpu", "interpret"], card=card):
        assert try_seed(100 * [None, *CARDS].index(card), together=True).faults == []


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_each_mutant_undoes_a_guard_that_is_there(mutant):
    for path, guard, _ in mutant.edits(ROOT / "python-shim"):
        assert path.read_text().count(guard) == 1
    assert set(mutant.motifs.split()) <= {function.__name__ for function, _ in MOTIFS}


@pytest.mark.parametrize("card", CARDS)
def test_a_daemon_that_poses_as_a_card_gets_its_matrix_instructions(start_daemon, card):
    script = """
        from tinygrad import Tensor
        x = Tensor.ones(64, 64, dtype="half").contiguous().realize()
        print((x @ x).numpy().min())
    """
    env = {"DEBUG": "4", "UOPD_FORCE": "*_on_*", "UOPD_WITHOUT": "splitting"}
    printed = start_daemon(f"cpu:{card}", "interpret").run(script, env=env).stdout
    assert f"__{CARDS[card].matrix_forms.partition('.')[0]}_" in printed
    assert printed.endswith("64.0\n")
