"""Opens each device once."""

import functools
import os
import sys

from ._native import Device, Signature

CPU = Device("cpu")
# CUDA's handles 1 and 2 are the legacy and the per-thread default stream. Work on stream 0 is in order with both.
_LAST_DEFAULT_STREAM = 2

_on_streams: dict[tuple[int, int], tuple[Device, object]] = {}


def _find_wheels() -> None:
    """Tells the engine where pip may have put NVIDIA's libraries."""
    for folder in sys.path:
        if os.path.isdir(os.path.join(folder, "nvidia")):
            Device.add_library_folder(os.path.abspath(folder))


@functools.cache
def named(name: str) -> Device:
    """The device `auto`, `cpu`, `cuda[:N]` or `wgpu[:N]`."""
    _find_wheels()
    device = Device(name)
    return CPU if device.is_cpu else device


def chosen(name: str | None, signature: Signature) -> Device:
    """The device for operands on the host: the CPU unless one is named. `auto` is one that has their dtypes."""
    device = named(name or "cpu")
    return CPU if name == "auto" and not device.holds(signature) else device


def on_stream(ordinal: int, handle: int, owner: object = None) -> Device:
    """The CUDA card that queues its work on a stream. `owner` is kept for good, since plans outlive any call."""
    key = ordinal, handle if handle > _LAST_DEFAULT_STREAM else 0
    if key not in _on_streams:
        _find_wheels()
        _on_streams.setdefault(key, (Device.on_stream(*key), owner))
    return _on_streams[key][0]
