"""What differs from one kind of hardware to another. A vendor's package is imported only when its device is used."""

import torch

from ..settings import DeviceSettings
from .base import Device
from .host import Host
from .hpu import Hpu
from .xla import Xla


def device_for(chosen: torch.device, settings: DeviceSettings) -> Device:
    """`chosen` is the device that stock's arguments picked."""
    if chosen.type == "hpu":
        return Hpu(torch.device("hpu", 0), settings)  # each process sees its own card as the first
    if chosen.type == "xla":
        return Xla(chosen, settings)
    # accelerate 1.16 numbers CPU ranks' devices ("cpu:0"), which FSDP takes for a mismatch with "cpu".
    return Host(torch.device("cpu") if chosen.type == "cpu" else chosen, settings)
