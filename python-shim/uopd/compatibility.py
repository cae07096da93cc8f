"""Which tinygrad the shim works with: it uses names that tinygrad does not promise to keep."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from uopd.library import UopdError

RELEASE = "0.14"
# tinygrad's source keeps a release's number until the commit that makes the next.
SOURCE_LEADING_TO_RELEASE = "0.13"


def find_tinygrad() -> tuple[Path, str, bool]:
    """The folder of the tinygrad in use, its version if that is told, and whether it is a release.
    importlib.metadata would report an installed copy even while a checkout hides it."""
    import tinygrad

    folder = Path(tinygrad.__file__).parent
    for record in folder.parent.glob("tinygrad-*.dist-info"):
        return folder, record.stem.partition("-")[2], not (record / "direct_url.json").exists()
    with contextlib.suppress(OSError):
        project = (folder.parent / "pyproject.toml").read_text(errors="replace")
        if found := re.search(r'^name = "tinygrad"\nversion = "(.*)"', project, re.MULTILINE):
            return folder, found[1], False
    return folder, "", False


@contextlib.contextmanager
def fitting_tinygrad() -> Iterator[None]:
    """Surrounds an import of the shim. Another tinygrad is one error that names both versions."""
    folder, version, is_release = find_tinygrad()
    series = ".".join(version.split(".")[:2])

    def misfit(detail: str) -> UopdError:
        return UopdError(
            f"uopd needs tinygrad {RELEASE}, but {folder} is tinygrad "
            f"{version or 'of no stated version'}{detail}; run: pip install 'tinygrad=={RELEASE}.*'"
        )

    if series != RELEASE and (is_release or series not in ("", SOURCE_LEADING_TO_RELEASE)):
        raise misfit("")
    try:
        yield
    except (ImportError, AttributeError, UopdError) as error:
        if is_release:
            raise
        raise misfit(f", from source that differs ({error})") from error
