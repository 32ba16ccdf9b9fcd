"""Where ranks can take different paths through a model, found from its structure."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from ..structure import CONTAINERS, find_blocks, input_embedding, pretrained_model

_KNOWN = ("torch", "transformers", "peft")


def optional_parts(model: nn.Module) -> list[nn.Module]:
    """The modules that a batch may skip: towers for images or sound, experts, and layers dropped at random."""
    parts = _towers(model, wary=False)
    for module in model.modules():
        drops = getattr(module, "layerdrop", None) or getattr(vars(module).get("config"), "layerdrop", None)
        for name, child in module.named_children():
            if isinstance(child, nn.ModuleList | nn.ModuleDict) and ("expert" in name or (drops and "layer" in name)):
                parts += child.children()
    return [part for part in parts if _has_weights(part)]


def optional_weights(model: nn.Module, wary: bool = False) -> dict[str, nn.Parameter]:
    """With `wary`, a model with unknown code is taken to have towers."""
    towers = set(_towers(model, wary))
    optional = {weight for part in (*towers, *optional_parts(model)) for weight in part.parameters()}
    holders = (module for module in model.modules() if not towers.isdisjoint(module.children()))
    optional |= {weight for holder in holders for weight in holder.parameters(recurse=False)}  # as a row separator
    return {name: weight for name, weight in model.named_parameters() if weight in optional}


def _towers(model: nn.Module, wary: bool) -> list[nn.Module]:
    """Of a model that needs text and accepts more: all but its embedding, its text blocks and its head."""
    inner = pretrained_model(model)
    embedding = input_embedding(inner)
    if inner is None or embedding is None or inner.main_input_name != "input_ids":
        return []
    if not (_is_multimodal(inner) or (wary and any(map(is_unknown, (inner, inner.base_model))))):
        return []
    blocks, head = set(find_blocks(inner)), inner.get_output_embeddings()
    trunk, table = {embedding, head}, set(embedding.parameters())
    for name, module in inner.named_modules():
        if module is embedding or (module is not head and table & set(module.parameters(recurse=False))):
            trunk |= {module, *_nearest_blocks(inner, name, blocks)}
    return list(_beside(trunk, inner))


def _beside(trunk: set[nn.Module], module: nn.Module) -> Iterator[nn.Module]:
    for child in set(module.children()) - trunk:
        yield from [child] if trunk.isdisjoint(child.modules()) else _beside(trunk, child)


def _is_multimodal(model: PreTrainedModel) -> bool:
    """`input_modalities` alone will not do: text models inherit it from their multimodal relatives."""
    names = [name for name, value in vars(model.config).items() if name.endswith("config") and value]
    declared = model.input_modalities not in ("text", ["text"], ("text",))
    composite = "text_config" in names or (declared and model.config.get_text_config() is not model.config)
    return composite or any(word in name for name in names for word in ("vision", "audio", "image"))


def _nearest_blocks(model: nn.Module, name: str, blocks: set[nn.Module]) -> list[nn.Module]:
    """Without the cross-attention layers among them, which a batch of text skips."""
    while name:
        name = name.rpartition(".")[0]
        found = {key: block for key, block in model.get_submodule(name).named_modules() if block in blocks}
        if found:
            depth = min(key.count(".") for key in found)
            nearest = [block for key, block in found.items() if key.count(".") == depth]
            return [block for block in nearest if "CrossAtt" not in type(block).__name__]
    return []


def forks(model: nn.Module) -> list[nn.Module]:
    """The modules that may choose which children to call: the holders of optional parts, and unknown code."""
    optional, in_blocks = set(optional_parts(model)), {m for block in find_blocks(model) for m in block.modules()}
    return [
        module
        for module in model.modules()
        if not isinstance(module, CONTAINERS)
        and (not optional.isdisjoint(branches(module)) or (is_unknown(module) and module not in in_blocks))
    ]


def is_unknown(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in _KNOWN


def branches(module: nn.Module) -> Iterator[nn.Module]:
    """Its children that have weights, with lists opened."""
    for child in filter(_has_weights, module.children()):
        yield from branches(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def later_blocks(model: nn.Module) -> set[nn.Module]:
    """Those that are sure to run once the first of their list has."""
    optional = set(optional_parts(model))
    stacks = (child for module in model.modules() if isinstance(module, PreTrainedModel) for child in module.children())
    return {block for s in stacks if isinstance(s, nn.ModuleList) and optional.isdisjoint(s) for block in s[1:]}


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def backward_on_every_rank(model: nn.Module) -> None:
    """If only a tower is trained, a rank with no image would have no backward pass, and the others would wait."""
    embedding, weights = input_embedding(pretrained_model(model)), optional_weights(model).values()
    if embedding is not None and any(weight.requires_grad for weight in weights):
        embedding.register_forward_hook(_requiring_grad)


def _requiring_grad(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor | None:
    if output.requires_grad or not torch.is_grad_enabled():
        return None
    return output + output.new_zeros((), requires_grad=True)  # not a leaf, since models write images into it
