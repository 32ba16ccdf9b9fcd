"""The one seam to the hardware."""

from typing import Any

from .host import Device


def device_for(args: Any) -> Device:
    return Device(args)
