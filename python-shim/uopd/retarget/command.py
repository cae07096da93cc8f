"""Schedules a saved model's kernels again, for the device of the daemon at hand."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from tinygrad.device import Buffer, Device
from tinygrad.helpers import DEV, Context

from uopd.backend.connection import connection_of
from uopd.backend.tinygrad.private import free_cached_memory
from uopd.document import FILE_VERSION, Document, Json, Step
from uopd.library import UopdError, check, library
from uopd.pooled_steps import lowered
from uopd.progress import printable, waiting
from uopd.retarget.reading import Reader, reading
from uopd.together import with_together

MOST_BYTES = 1 << 30
DAMAGED = "its unscheduled kernels are damaged"


def retarget(old: Path, new: Path) -> None:
    """Saves the model at `old` as `new`, for tinygrad's default device, which must be uopd's."""
    document, device = read_document(old), Device.DEFAULT
    with reading(DAMAGED):
        reader = Reader(document, device)
        steps = reader.steps()
    try:
        text = json.dumps(document | scheduled(steps, reader.declared)).encode()
    except UopdError:
        raise
    except Exception as error:  # tinygrad has many ways to refuse
        raise UopdError(f"{DAMAGED}, since they do not compile: {error!r:.200}") from error
    finally:
        for buffer in filter(Buffer.is_allocated, reader.declared):
            buffer.deallocate()
        free_cached_memory(device)
    with waiting(f"saving {new.name}"):
        session, paths = connection_of(device).session, (os.fsencode(old), os.fsencode(new))
        check(library().uopd_model_rewrite(session.handle, paths[0], text, paths[1]))


def read_document(path: Path) -> Json:
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise UopdError("expected a batch file, of at most 1 GiB")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UopdError(f"it is not JSON: {error}") from error
    version = document.get("uopd_batch") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise UopdError("it is not a batch file")
    if version > FILE_VERSION:
        raise UopdError(f"it has version {version}, and this uopd reads up to {FILE_VERSION}")
    section = document.get("unscheduled")
    if not isinstance(section, dict):
        why = f"version {version} did not keep them" if version < FILE_VERSION else "it has none"
        raise UopdError(f"that takes its unscheduled kernels, and {why}; freeze the model again")
    if "missing" in section:
        raise UopdError(f"{section['missing']!s:.300}; freeze the model on this device")
    return cast(Json, document)


def scheduled(steps: dict[str, Step], declared: dict[Buffer, Json]) -> Json:
    """Returns the members of the batch file that depend on the device."""
    compiled = {}
    with waiting("scheduling entries", len(steps)) as wait:
        for name, step in steps.items():
            made = lowered(step, step.recording.launches, step.recording.inputs, (), declared)
            compiled[name] = replace(made, scratch=made.scratch | step.scratch)
            wait.done += 1
    members = with_together(Document(compiled, {}, False, declared=declared))
    return {key: each for key, each in members.items() if key not in ("aliases", "pad")}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m uopd.retarget", description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD.json")
    parser.add_argument("new", type=Path, metavar="NEW.json", help="which may be the same")
    options = parser.parse_args(arguments)
    if options.new.suffix == ".safetensors" or not os.access(options.new.parent, os.W_OK):
        parser.error(f"cannot save a model as {options.new}; name a .json in a writable folder")
    try:
        with Context(DEV=DEV.value if DEV.device == "UOPD" else "UOPD"):
            retarget(options.old, options.new)
    except (UopdError, OSError) as error:
        sys.exit(printable(f"uopd.retarget: error: cannot retarget {options.old}: {error}"))
