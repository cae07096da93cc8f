"""What a GGUF file is prepared with, beside the file itself."""

from __future__ import annotations

from typing import NamedTuple

from uopd.library import Device

MODEL_FILE = "model.json"
USUAL_CONTEXT = 8192


class Settings(NamedTuple):
    context: int  # or the file's own, if that is shorter
    together: int  # clients in a run
    chunks: tuple[int, ...]  # tokens of a prompt in a call, for each entry that reads one
    in_half: bool  # whether activations are rounded to half for their matmuls

    @staticmethod
    def suiting(
        device: Device, context: int | None = None, together: int | None = None, exact: bool = False
    ) -> Settings:
        """Fills in what the user has left open. A CPU gains nothing from halves."""
        rows, chunks = (64, (32, 512)) if device.wave_size > 1 else (8, (64,))
        in_half = device.wave_size > 1 and not exact
        return Settings(context or USUAL_CONTEXT, together or rows, chunks, in_half)
