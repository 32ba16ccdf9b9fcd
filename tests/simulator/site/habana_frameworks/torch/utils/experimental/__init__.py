import enum

from ...hpu import _card_name  # these two take no card

synDeviceType = enum.Enum("synDeviceType", {"synDeviceGaudi": 0, "synDeviceGaudi2": 4, "synDeviceGaudi3": 5})


def _get_device_type():
    return synDeviceType[f"synDevice{_card_name().capitalize()}"]


def _is_fp16_supported():
    return _card_name() != "GAUDI"
