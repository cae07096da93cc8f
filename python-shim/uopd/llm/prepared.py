"""Keeps what was made of each GGUF file in the user's cache, and makes it if it is not there."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

import uopd
from uopd.library import Device
from uopd.llm.settings import Settings
from uopd.progress import waiting

MOST_KEPT = 16  # the least lately used go first


def prepared(path: Path, settings: Settings, device: Device) -> Path:
    """Returns the folder of the saved model and its vocabulary. Of two processes that want the
    same one, the second waits for the first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uopd", "llm")
    folder = cache / key_of(path, settings, device)
    if not folder.is_dir():
        make(path, settings, folder)
        for old in sorted(cache.glob("?" * len(folder.name)), key=os.path.getmtime)[:-MOST_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
    folder.touch()
    return folder


def key_of(path: Path, settings: Settings, device: Device) -> str:
    """Gives a name that changes with the file, the settings, the device and uopd's own source."""
    file, digest = path.stat(), hashlib.sha256()
    identity = path.resolve(), file.st_ino, file.st_size, file.st_mtime_ns
    digest.update(repr((identity, settings, vars(device))).encode())
    for source in sorted(Path(uopd.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def make(path: Path, settings: Settings, folder: Path) -> None:
    from uopd.llm import conversion  # tinygrad takes long to import

    header, draft = conversion.checked_header(path), folder.with_suffix(".draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with waiting(f"preparing {path.name}, once"), path.open("rb") as lock:
        with waiting("another process is at it"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.is_dir():
            return
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            conversion.convert(path, header, settings, draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
