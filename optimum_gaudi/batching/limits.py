"""The lengths at which a model starts to compute differently. A short probe cannot see that far."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

UNLIMITED = 2**31
# Nothing in a model but these settings tells of them.
_POSITIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
# Beyond these, attention keeps its best keys only, and which of two equal ones it keeps depends on the row's width.
_TOP_KEYS = ("index_topk", "indexer_budget", "keep_window_size")
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "floor_scale", "index_block_size")
_BLOCKS = ("block_size", "global_block_size", "local_attn_chunk_length", "lsh_attn_chunk_length")
_CHUNKS, _USUAL_CHUNK = ("chunk_size", "mamba_chunk_size"), 64  # the delta rule's is in no config


@dataclass(frozen=True)
class Limits:
    longest: int  # a wider batch stays as it is, and no batch is made wider
    window: int  # up to this width, a token can move within its row
    block: int  # the size of the blocks in which the model works, if it has room for several, or 0
    chunk: int  # a state-space layer pads each row to a multiple of this, which takes memory but changes no result

    @classmethod
    def of(cls, model: nn.Module) -> "Limits":
        found = (vars(module).get("config") for module in model.modules())
        configs = {id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values()
        texts = [config for config in configs if hasattr(config, "vocab_size")]  # a vision tower has other positions

        def settings(names: tuple[str, ...]) -> list[int]:
            values = (getattr(config, name, None) for config in texts for name in names)
            return [value for value in values if type(value) is int and value > 0]

        longest = min([UNLIMITED, *settings(_POSITIONS + _TOP_KEYS), *_rope_limits(model)])
        block = max((size for size in settings(_BLOCKS) if 4 * size <= longest), default=0)
        scans = any(isinstance(module, nn.Conv1d) for module in model.modules())
        chunk = max(settings(_CHUNKS), default=_USUAL_CHUNK) if scans else 1
        return cls(longest, min([longest, *settings(_WINDOWS)]), block, chunk)


def _rope_limits(model: nn.Module) -> Iterator[int]:
    """Some rotary embeddings pick their frequencies by the largest position in the batch."""
    for module in model.modules():
        kinds = vars(module).get("rope_type")
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "longrope":
                parameters = vars(module)["config"].rope_parameters
                yield parameters.get(layer_type, parameters)["original_max_position_embeddings"]
            elif "dynamic" in str(kind):  # only a batch shorter than this undoes what a long one did
                yield vars(module).get("original_max_seq_len", 1) - 1
