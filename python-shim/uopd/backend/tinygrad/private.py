"""What the rest of the shim needs of tinygrad's private names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from tinygrad.helpers import ContextVar

if TYPE_CHECKING:
    from tinygrad.device import Buffer, LRUAllocator


def all_settings() -> dict[str, object]:
    """Gives all that a `Context` can change, for the key of work that may read any of it."""
    return {name: each.value for name, each in sorted(ContextVar._cache.items())}


def free_cached_memory(device: str) -> None:
    """Gives back to the daemon what tinygrad keeps for later buffers."""
    from tinygrad.device import Device

    cast("LRUAllocator[Any]", Device[device].allocator).free_cache()


def memory_of(buffer: Buffer) -> Any:
    """Gives what the device's allocator returned for an allocated buffer."""
    return buffer._buf
