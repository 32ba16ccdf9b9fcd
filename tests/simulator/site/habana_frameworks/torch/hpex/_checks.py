from torch.distributed.tensor import DTensor


def require_plain_hpu(op, tensor):
    if isinstance(tensor, DTensor):
        raise NotImplementedError(f"{op} is a custom operator, and has no sharding strategy for DTensor.")
    if tensor.device.type != "hpu":
        raise RuntimeError(f"{op} takes hpu tensors; got one on {tensor.device}.")
