"""Resident models: those that stay in the daemon under a name, for any process to attach to."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from ctypes import byref, c_void_p
from pathlib import Path

from uopd.abi import PublishOptions, Share
from uopd.frozen import Frozen, warn_about
from uopd.library import Session, Status, UopdError, check, library

PathLike = str | os.PathLike[str]


def attach(name: str, socket: PathLike | None = None) -> Frozen:
    """The model that was loaded as `name`, with shared weights and state of its own. It is this
    user's, or else one that root or the daemon's user shares; "USER/NAME" is that user's."""
    model = _attach(Session(socket), name)
    warn_about(name, model.warning)
    return model


def publish(
    name: str,
    path: PathLike,
    *,
    share: bool | None = None,
    together: str | int | None = None,
    external: PathLike | None = None,
    socket: PathLike | None = None,
) -> None:
    """As `uopd load`: keeps the model saved at `path` in the daemon until it is unloaded. Unless
    `share` is given, it is shared if the model that it replaces was. `external` is the file whose
    bytes the model was saved without."""
    axis = None if together is None else str(together).encode()
    sharing = Share.SHARE_WITH_ALL if share else Share.SHARE_WITH_NONE
    options = PublishOptions(Share.SHARE_AS_BEFORE if share is None else sharing, together=axis)
    with Session(socket) as session:
        _publish(session, name, path, external, options)
    warn_about(os.fspath(path), library().uopd_publish_warning().decode(errors="replace"))


def unload(name: str, socket: PathLike | None = None) -> None:
    with Session(socket) as session:
        check(library().uopd_model_unload(session.handle, _encoded(name)))


def load_shared(
    path: PathLike, socket: PathLike | None = None, external: PathLike | None = None
) -> Frozen:
    """As `uopd.load`, but all of this user's processes that load the same files share one copy of
    the weights, which goes when the last of them does."""
    session, name = Session(socket), _name_of(Path(path))
    try:
        model = _attach(session, name)
    except UopdError as error:
        if error.status != Status.INVALID:
            raise
        _publish(session, name, path, external, PublishOptions(transient=True))
        model = _attach(session, name)
    warn_about(os.fspath(path), model.warning)
    return model


def _encoded(name: str) -> bytes:
    return name.replace("\0", "?").encode(errors="replace")


def _attach(session: Session, name: str) -> Frozen:
    model = c_void_p()
    check(library().uopd_model_attach(session.handle, _encoded(name), byref(model)))
    return Frozen(session, model)


def _publish(
    session: Session, name: str, path: PathLike, external: PathLike | None, options: PublishOptions
) -> None:
    files = os.fsencode(path), None if external is None else os.fsencode(external)
    check(library().uopd_model_publish_external(session.handle, _encoded(name), *files, options))


def _places_for(path: Path, weights: str) -> Iterator[Path]:
    """Everywhere that the weights of a batch file are looked for."""
    for batch in path, path.resolve():
        stem = batch.name.removesuffix(".json")
        for name in weights, f"{stem}.safetensors", f"{stem}.uopd.safetensors":
            yield batch.parent / name


def _weights_of(text: bytes) -> str | None:
    """A saved file names them in its first lines, which spares parsing its programs."""
    head, found, _ = text.partition(b',\n  "weights_id": ')
    name: str | None = json.loads(head + b"}" if found else text).get("weights")
    return name


def _name_of(path: Path) -> str:
    """A name that changes when either file does. Loading says what is wrong with a bad one."""
    try:
        weights = _weights_of(path.read_bytes()) or path.name
        files = [
            path.stat(),
            *(each.stat() for each in _places_for(path, weights) if each.exists()),
        ]
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        return f"file.{os.urandom(16).hex()}"
    identity = os.geteuid(), [(file.st_dev, file.st_ino, file.st_ctime_ns) for file in files]
    return f"file.{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
