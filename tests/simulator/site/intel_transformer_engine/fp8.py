"""The process-wide FP8 switch."""

import contextlib
import dataclasses

from habana_frameworks.torch import hpu

from .recipe import DelayedScaling


@dataclasses.dataclass
class _Settings:
    enabled: bool = False
    recipe: DelayedScaling | None = None
    group: object = None
    manual_measurement: bool | None = None  # None follows the recipe's interval
    checkpointing: bool = False
    depth: int = 0  # of nested contexts. Only the outermost can force a measurement


settings = _Settings()


def is_fp8_enabled():
    return settings.enabled


def set_measurement_mode(manual, manual_value=True):
    settings.manual_measurement = manual_value if manual else None


@contextlib.contextmanager
def fp8_autocast(enabled=False, force_measurement=None, fp8_recipe=None, fp8_group=None):
    assert not enabled or hpu.get_device_name() != "GAUDI", "FP8 is not supported on first-generation Gaudi"
    before = settings.enabled, settings.recipe, settings.group, settings.manual_measurement
    settings.enabled, settings.recipe, settings.group = enabled, fp8_recipe or DelayedScaling(), fp8_group
    if force_measurement is not None and settings.depth == 0:
        settings.manual_measurement = force_measurement
    settings.depth += 1
    try:
        yield
    finally:
        settings.depth -= 1
        settings.enabled, settings.recipe, settings.group = before[:3]
        if force_measurement is not None:
            settings.manual_measurement = before[3]
