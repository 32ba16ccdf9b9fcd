"""A tiny model of any causal-LM type, made by shrinking its default config."""

import inspect
import re

import torch
import transformers as hf

from .overrides import OVERRIDES

VOCABULARY = 128
WINDOW = 16  # wider than the trainer's probe, which cannot see a real model's window either
_MOST_WEIGHTS = 20_000_000
_DEPTH = re.compile(r"^(num_hidden_layers|n_layers?|num_layers|num_blocks|depth|(num_)?(de|en)coder_layers)$")
# The largest value of each kind of setting. The first pattern that matches holds.
_CEILINGS = {
    r"max_window_layers|_id$|_index$": None,
    r"vocab": VOCABULARY,
    # Whatever changes attention beyond some length, so that the long batches cross it.
    r"window|chunk_size$|local_attention$|index_topk$|budget|floor|original_max_pos|rel_extent": WINDOW,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions|context_length": 64,
    r"qk_(nope|rope)_head_dim|rotary_dim|state_size|d_state|_rank$": 8,
    r"head_?dim|head_size|d_head|dim_head|d_kv|kv_channels": 16,
    r"experts_per_tok|top_?k$|^moe_k$": 2,
    r"^(n_groups?|topk_group|num_expert_group)$": 1,
    r"experts$|expert_num": 4,
    r"heads?$|num_query_groups": 2,
    r"intermediate|ffn_(dim|hidden)|d_ff|dff|dim_ff|_inner|feed_forward_size": 48,
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|embed_proj_dim|lru_width|input_size|lowrank": 32,
}
_RANDOM = re.compile(r"drop|jitter|noise")


def _ceiling(key):
    return next((size for pattern, size in _CEILINGS.items() if re.search(pattern, key)), None)


def _fewer_layers(settings):
    """Two layers or more, with one of each kind that the config's per-layer lists tell apart."""
    changes = {}
    for key, depth in settings.items():
        if _DEPTH.search(key) and type(depth) is int:
            lists = {name: value for name, value in settings.items() if type(value) is list and len(value) == depth}
            lists = {name: value for name, value in lists.items() if value != list(range(depth)) and depth > 2}
            kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
            kept = sorted({kinds.index(kind) for kind in kinds})[:5]
            kept = kept if len(kept) > 1 else range(min(depth, 2))
            changes |= {key: len(kept)} | {name: [value[layer] for layer in kept] for name, value in lists.items()}
    return changes


def _shrunk(settings, config=None):
    """`config` is what the settings came from; None for a plain dict."""
    defaults = inspect.signature(type(config)).parameters if config is not None else {}
    small = {}
    for key, value in settings.items():
        key, whole = str(key), type(value) is int
        derived = key in defaults and defaults[key].default is None
        if key in ("id2label", "label2id", "transformers_version", "per_layer_config"):
            continue
        if isinstance(value, dict):
            inner = getattr(config, key, None)
            value = _shrunk(value, inner if isinstance(inner, hf.PreTrainedConfig) else None)
        elif _RANDOM.search(key) and type(value) is float:
            value = 0.0
        elif re.search(r"token_(id|index)$", key) and value is not None:
            value = value[0] if isinstance(value, list) else value
            value = value if value < 4 else VOCABULARY - 1 - value % 20  # clear of the batches' tokens
        elif key == "qk_head_dim":
            value = 16
        elif key == "head_dim" and settings.get("qk_rope_head_dim") == value:
            value = value and 8
        elif whole and derived and not re.search(r"head|window|_rank|expert", key):
            continue
        elif whole and _ceiling(key):
            value = min(value, _ceiling(key))
        small[key] = value
    small |= _fewer_layers(settings)
    for key, value in {"is_decoder": True, "first_k_dense_replace": 1, "num_kv_shared_layers": 0}.items():
        if settings.get(key) is not None:
            small[key] = value
    return small


def _merged(settings, changes):
    """`changes` laid over `settings`. An Ellipsis removes a setting, so that the config derives it."""
    merged = dict(settings)
    for key, value in changes.items():
        merged[key] = _merged(merged.get(key) or {}, value) if isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not ...}


def tiny_config(model_type, **changes):
    config_class = hf.CONFIG_MAPPING[model_type]
    default = config_class()
    settings = _shrunk(default.to_dict(), default)
    changes = OVERRIDES.get(model_type, {}) | changes
    if "text_config" in settings and "text_config" not in changes:
        changes = {"text_config": changes}
    settings = _merged(settings, changes)
    settings.pop("model_type", None)
    return config_class(**settings)


def save_tiny(model_type, folder, changes):
    def build():
        return hf.AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), dtype=torch.float32)

    with torch.device("meta"):
        size = sum(weight.numel() for weight in build().parameters())
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights when shrunk")
    torch.manual_seed(0)
    model = build()
    for weight in model.parameters():  # zeros would hide whole branches, and small weights the effect of positions
        if weight.is_floating_point():
            weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config = hf.GenerationConfig()
    model.save_pretrained(folder)
