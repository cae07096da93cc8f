"""Resident models: those that stay in the daemon under a name, for any process to attach to."""

from __future__ import annotations

import hashlib
import json
import os
from ctypes import byref, c_void_p
from pathlib import Path

from uopd.abi import PublishOptions
from uopd.frozen import Frozen
from uopd.library import Session, Status, UopdError, check, library

PathLike = str | os.PathLike[str]


def attach(name: str, socket: PathLike | None = None) -> Frozen:
    """The model that was loaded as `name`, with shared weights and state of its own."""
    return _attach(Session(socket), name)


def publish(
    name: str,
    path: PathLike,
    *,
    share: bool = False,
    together: str | int | None = None,
    socket: PathLike | None = None,
) -> None:
    """As `uopd load`: keeps the model saved at `path` in the daemon until it is unloaded."""
    axis = None if together is None else str(together).encode()
    with Session(socket) as session:
        _publish(session, name, path, PublishOptions(share=share, together=axis))


def unload(name: str, socket: PathLike | None = None) -> None:
    with Session(socket) as session:
        check(library().uopd_model_unload(session.handle, _encoded(name)))


def load_shared(path: PathLike, socket: PathLike | None = None) -> Frozen:
    """As `uopd.load`, but all of this user's processes that load the same files share one copy of
    the weights, which goes when the last of them does."""
    session, name = Session(socket), _name_of(Path(path))
    try:
        return _attach(session, name)
    except UopdError as error:
        if error.status != Status.INVALID:
            raise
    _publish(session, name, path, PublishOptions(transient=True))
    return _attach(session, name)


def _encoded(name: str) -> bytes:
    return name.replace("\0", "?").encode(errors="replace")


def _attach(session: Session, name: str) -> Frozen:
    model = c_void_p()
    check(library().uopd_model_attach(session.handle, _encoded(name), byref(model)))
    return Frozen(session, model)


def _publish(session: Session, name: str, path: PathLike, options: PublishOptions) -> None:
    check(library().uopd_model_publish(session.handle, _encoded(name), os.fsencode(path), options))


def _name_of(path: Path) -> str:
    """A name that changes when either file does. Loading says what is wrong with a bad one."""
    try:
        weights = json.loads(path.read_bytes()).get("weights")
        files = [path.stat(), *([(path.parent / weights).stat()] if weights else [])]
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        return f"file.{os.urandom(16).hex()}"
    identity = os.geteuid(), [(file.st_dev, file.st_ino, file.st_ctime_ns) for file in files]
    return f"file.{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
