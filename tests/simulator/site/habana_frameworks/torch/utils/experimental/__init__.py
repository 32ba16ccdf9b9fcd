import enum

from ...hpu import get_device_name

synDeviceType = enum.Enum("synDeviceType", {"synDeviceGaudi": 0, "synDeviceGaudi2": 4, "synDeviceGaudi3": 5})


def _get_device_type():
    return synDeviceType[f"synDevice{get_device_name().capitalize()}"]


def _is_fp16_supported():
    return get_device_name() != "GAUDI"
