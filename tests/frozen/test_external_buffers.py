"""Saved models whose weights stay in the file that they came from."""

import numpy as np
import pytest
from frozen.batches import command
from tinygrad import Tensor, dtypes

import uopd
from uopd import UopdError

WORDS = np.arange(9 << 20, dtype=np.int32)  # more than two of the pieces in which it is read
STEP = len(WORDS) // 8


@pytest.fixture
def files(on_cpu, tmp_path):
    source, saved = tmp_path / "words", tmp_path / "m.json"
    WORDS.tofile(source)
    data = Tensor(source).to(None).realize()
    step = uopd.freeze(lambda x: data.bitcast(dtypes.int32)[STEP - 1 :: STEP] + x, x=[1])
    step.external(data).save(saved)
    return source, saved


def test_it_is_left_out_of_a_save_and_named_at_loading(cpu, files):
    source, saved = files
    assert sum(each.stat().st_size for each in saved.parent.glob("m.*")) < 1 << 16
    command(cpu, "load", "external", saved, "--external", source)
    found = uopd.attach("external", cpu.socket)(x=[2])
    assert found.tolist() == (WORDS[STEP - 1 :: STEP] + 2).tolist()
    uopd.unload("external", cpu.socket)


def test_a_file_that_is_not_named_or_not_the_same_is_refused(cpu, files):
    source, saved = files
    with pytest.raises(UopdError, match="its bytes are in another file"):
        uopd.load(saved, cpu.socket)
    with pytest.raises(UopdError, match="but the model was made from one with"):
        uopd.publish("external", saved, external=saved, socket=cpu.socket)
    with pytest.raises(UopdError, match="cannot open it"):
        uopd.publish("external", saved, external=source.with_name("gone"), socket=cpu.socket)


def test_what_a_step_writes_cannot_be_external(on_cpu):
    count = Tensor.zeros(4).contiguous().realize()
    step = uopd.freeze(lambda: count.assign(count + 1).sum())
    with pytest.raises(UopdError, match="is external, but a call writes to it"):
        step.external(count)
