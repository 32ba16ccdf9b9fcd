from hpusim.events import vendor_call

from .. import hpu  # noqa: F401


def mark_step(device_str="", sync=False):
    """Only recorded: the simulated device has no pending graph to launch."""
    vendor_call("mark_step", device_str=device_str, sync=sync)
