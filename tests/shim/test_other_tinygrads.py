"""The tinygrad that pip brings, and those that the shim was not written for."""

import shutil
from pathlib import Path

import pytest
import tinygrad

USES = {
    "device": "from tinygrad import Tensor; print((Tensor([1]) + 1).item())",
    "freeze": "import uopd; print(uopd.freeze(lambda x: x + 1, x=[0])(x=[1]).item())",
}


def test_the_llm_app_can_be_imported(daemon):
    assert "--max_context" in daemon.run("import tinygrad.llm.cli as c; c.main()", "--help").stdout


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_another_release_is_one_message_with_both_versions(daemon, tmp_path, use):
    (tmp_path / "tinygrad").symlink_to(Path(tinygrad.__file__).parent)
    (tmp_path / "tinygrad-0.15.1.dist-info").mkdir()
    env = daemon.importing_from(tmp_path)
    last = daemon.run(use, env=env, check=False).stderr.splitlines()[-1]
    assert "needs tinygrad 0.14" in last and "is tinygrad 0.15.1" in last


def test_a_checkout_works_if_it_fits_and_names_both_versions_if_not(daemon, tmp_path):
    shutil.copytree(Path(tinygrad.__file__).parent, tmp_path / "tinygrad")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "tinygrad"\nversion = "0.13.0"\n')
    env = daemon.importing_from(tmp_path)
    assert daemon.run(USES["device"], env=env).stdout == "2\n"
    jit = tmp_path / "tinygrad" / "engine" / "jit.py"
    jit.write_text(jit.read_text().replace("jit_lower", "lower"))
    last = daemon.run(USES["device"], env=env, check=False).stderr.splitlines()[-1]
    assert "needs tinygrad 0.14" in last and "is tinygrad 0.13.0" in last
