"""Jobs whose activations outweigh their weights, so that a budget has something to decide."""

import re

import torch

from ..support.models import DECODER, VOCABULARY
from ..support.observe import messages
from ..trainer.compare import outcome

BLOCKS = 4
DEEP = {"num_hidden_layers": BLOCKS}
LLAMA_2_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
LLAMA_2_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 4096}
WIDE = DECODER | DEEP | {"hidden_size": 64, "intermediate_size": 192}


def long_rows(lengths=(128,) * 24):
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths)
    return [{"input_ids": row, "labels": row} for row in rows]


def run(job, stock=False, **keywords):
    """The log, the saved weights and the package's messages."""
    keywords = {"train_dataset": long_rows()} | keywords
    with messages() as said:
        return *outcome(job.trainer(stock, **keywords)), said


def choices(said):
    """Of each line that a budget has said: the blocks that are recomputed, and the MiB that it planned."""
    found = re.findall(r"memory_budget: (\d+) of \d+ blocks.* planned to take ([\d.]+) MiB", "\n".join(said))
    return [(int(blocks), float(size)) for blocks, size in found]


def assert_identical(ours, theirs):
    losses = [[entry[key] for entry in log for key in entry if key.endswith("loss")] for log, *_ in (ours, theirs)]
    assert len(losses[0]) > 2 and losses[0] == losses[1]
    assert ours[1]
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)
