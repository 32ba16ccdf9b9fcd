"""The one seam to the hardware."""

from typing import Any

from .host import Device
from .hpu import Hpu


def device_for(args: Any) -> Device:
    return {"hpu": Hpu}.get(args.device.type, Device)(args)
