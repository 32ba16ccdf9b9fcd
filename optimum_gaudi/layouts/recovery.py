"""`auto_find_batch_size` on several ranks: they may start again only if all ran out of memory at the same point."""

import json
from datetime import timedelta
from itertools import count

from .. import ranks
from ..devices.base import Device
from ..internals.distributed import collectives_started, default_store

PATIENCE = timedelta(seconds=60)
_attempts = count()


def agree_to_retry(batch_size: int, cause: Exception, device: Device) -> None:
    """A rank that had enough memory waits in a collective and cannot be called back, so then the job must end."""
    if ranks.world_size() == 1:
        return
    attempt, store, started = next(_attempts), default_store(), collectives_started()
    keys = [f"optimum_gaudi/memory/{attempt}/{rank}" for rank in range(ranks.world_size())]
    own = json.dumps(started).encode()
    try:
        if started is None:  # hccl keeps no count, but a rank that is a collective ahead will not get past this
            device.synchronize()
        store.set(keys[ranks.rank()], own.decode())
        store.wait(keys, PATIENCE)
        if all(store.get(key) == own for key in keys):
            return
    except RuntimeError:  # the wait timed out, or the device failed again
        pass
    error = RuntimeError(  # in words that accelerate does not take for a reason to retry
        f"Rank {ranks.rank()} has too little memory for a batch of {batch_size}, but not every rank failed at the same "
        "point, so auto_find_batch_size=True cannot start them again together. Lower per_device_train_batch_size, or "
        "pad all batches to one length."
    )
    ranks.share_failure(error)
    raise error from cause
