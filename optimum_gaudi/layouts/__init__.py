"""How the weights of a model are spread over the ranks."""

from .. import ranks
from ..devices.base import Device, SpmdDevice
from ..settings import LayoutSettings
from .base import Layout
from .ddp import Ddp
from .fsdp1 import Fsdp1
from .fsdp2 import Fsdp2
from .spmd import Spmd
from .zero import Zero


def choose_layout(settings: LayoutSettings, device: Device) -> Layout:
    if isinstance(device, SpmdDevice):
        return Spmd(settings, device)
    if settings.deepspeed_plugin is not None:
        return Zero(settings, device, settings.deepspeed_plugin)
    if settings.fsdp is None or ranks.world_size() == 1:
        return Ddp(settings, device)
    return (Fsdp1 if settings.fsdp.version == 1 else Fsdp2)(settings, device, settings.fsdp)
