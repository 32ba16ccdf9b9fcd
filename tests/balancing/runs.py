"""Runs on rows of very different lengths, in small micro-batches, and what the blocks get to see of them."""

import os
import random
from typing import NamedTuple

import torch
import transformers as hf

from ..support.models import VOCABULARY
from ..support.observe import FirstArguments, messages
from ..trainer.compare import mixed, one_process, outcome

DEALS = "balance_steps deals each step's examples out anew"
ACCUMULATION, STEPS = 4, 3
SETTINGS = {
    "gradient_accumulation_steps": ACCUMULATION,
    "max_steps": -1,
    "num_train_epochs": 1,
    "include_num_input_tokens_seen": "all",
}


class Seen(NamedTuple):
    log: list
    weights: list
    shapes: list  # rows and width of each pass
    said: str


def uneven_rows(count, seed=0):
    generator, rows = random.Random(seed), []
    for _ in range(count):
        length = generator.randint(30, 64) if generator.random() < 0.25 else generator.randint(3, 14)
        tokens, prompt = [generator.randrange(3, VOCABULARY) for _ in range(length)], generator.randrange(length)
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def watched(trainer, resume=None):
    """Each pass of a tiny Llama has two activations, or four if they are computed again."""
    with messages() as said, FirstArguments(torch.nn.functional.silu) as shapes:
        log, weights = outcome(trainer, resume)
    return Seen(log, weights, [shape[:2] for shape in shapes[::2]], "\n".join(said))


def sized(job, batch):
    """`batch` is the rows of a micro-batch, over all replicas."""
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // job.args.get("tensor_parallel_size", 1)
    return job.but(per_device_train_batch_size=batch // replicas)


def run(job, batch, stock=False, rows=None, resume=None, kind=hf.Trainer, change=None, stream=False, **keywords):
    """By default the last step is short: it has two full micro-batches, and one with a single row."""
    rows = rows or uneven_rows(batch * (ACCUMULATION * STEPS - 2) + 1)
    job = sized(job.but(**SETTINGS | job.args), batch)
    data = Stream(rows) if stream else rows
    trainer = job.trainer(stock, trainer_class=mixed(kind, stock), train_dataset=data, **keywords)
    if change:
        change(trainer)
    torch.manual_seed(0)
    return watched(trainer, resume)


_oracles = {}


def oracle(job, batch, **keywords):
    if (key := repr((job, batch, keywords))) not in _oracles:
        _oracles[key] = one_process(run, job, batch, **keywords)[:2]
    return _oracles[key]
