"""The one seam to the hardware."""

from typing import Any

from .host import Device
from .hpu import Hpu
from .xla import Xla


def device_for(args: Any) -> Device:
    return {"hpu": Hpu, "xla": Xla}.get(args.device.type, Device)(args)
