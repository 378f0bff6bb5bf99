"""Opens each device once."""

import functools

from ._native import Device

CPU = Device("cpu")


@functools.cache
def named(name: str) -> Device:
    """The device `auto`, `cpu`, `cuda[:N]` or `wgpu[:N]`."""
    device = Device(name)
    return CPU if device.is_cpu else device
