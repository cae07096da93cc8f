"""A daemon goes on compiling after the folders of whatever started it are gone."""

import shutil

import pytest
from trials import check_arithmetic


@pytest.mark.parametrize("compiler", ["clang", "gcc"])
def test_programs_compile_once_the_temporary_and_working_folders_are_gone(
    start_daemon, tmp_path, monkeypatch, compiler
):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (folder := tmp_path / "starter").mkdir()
    with monkeypatch.context() as starter:
        starter.chdir(folder)
        variables = dict.fromkeys(["TMPDIR", "TMP", "TEMP"], str(folder))
        daemon = start_daemon("cpu", "compile", env={**variables, "UOPD_COMPILER": compiler})
    folder.rmdir()
    with daemon.session() as session:
        check_arithmetic(session)
        items = session.status()["items"]
    assert items["compiled"] and not items["interpreted"], daemon.log()
