"""Weights that bitsandbytes has packed, two values to a byte. Whatever dtype holds them, a cast destroys them."""

import torch
from torch import nn

from ..fp8.stored import carry_bytes_as


def packed_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get("quant_state") is not None]


def keep_packing(model: nn.Module) -> None:
    """On some CPUs a layer repacks its weight at its first evaluation, for a kernel that has no backward pass."""
    for layer in packed_layers(model):
        vars(layer)["support_avx512bf16_for_cpu"] = False


def carry_as(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """View the packed bytes as the dtype to which an engine casts all weights, so that its cast changes nothing."""
    carry_bytes_as(model, dtype)
    for layer in packed_layers(model):
        weight = layer.get_parameter("weight")
        vars(layer)["quant_state"].to(device)
        if weight.nbytes % dtype.itemsize == 0 and weight.numel():
            weight.data = weight.data.flatten().view(dtype).view(-1, 1)
            vars(layer)["quant_storage"] = vars(weight)["quant_storage"] = dtype


def require_shardable(model: nn.Module, tensor_parallel_size: int) -> None:
    """FSDP puts plain tensors in the weights' places. Only bitsandbytes' 4-bit layers can work from those."""
    packed = {layer.get_parameter("weight") for layer in packed_layers(model)}
    if packed and tensor_parallel_size > 1:
        raise ValueError(
            f"tensor_parallel_size={tensor_parallel_size} cannot cut weights that are packed in 4 bits. "
            "Use fsdp=True alone."
        )
    if any(vars(module).get("is_quantized") for module in model.modules()):
        for name, weight in model.named_parameters():
            if type(weight) is not nn.Parameter and weight not in packed:
                raise ValueError(
                    f"fsdp cannot shard '{name}', a quantized {type(weight).__name__}. Load the model in 4 bits with "
                    "bitsandbytes, or train without fsdp (DDP)."
                )
