"""Seeded properties of the parts, on random batches with empty labels and one-token rows."""

import heapq
import random

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi.batching import chunked_loss as chunking
from optimum_gaudi.batching.buckets import Buckets
from optimum_gaudi.batching.packing import Example, Packing, Planner, find_examples
from optimum_gaudi.batching.prefixes import join_prefixes

from ..support.models import collate

pytestmark = pytest.mark.host


def random_batch(seed):
    rng, rows = random.Random(seed), []
    for _ in range(rng.randint(1, 7)):
        tokens = [rng.randint(3, 100) for _ in range(rng.choice([1, 2, rng.randint(3, 40)]))]
        share = rng.choice([0, 0.5, 1]) if seed % 8 else 0
        rows.append({"input_ids": tokens, "labels": [-100] + [t if rng.random() < share else -100 for t in tokens[1:]]})
    return collate(rows, rng.choice(["left", "right"]))


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch, num_items_in_batch=torch.tensor(20)).loss
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("seed", range(24))
def test_packing_keeps_the_output_of_every_position_that_it_keeps(job, seed):
    decoder, batch = hf.AutoModel.from_pretrained(job().folder), random_batch(seed)
    torch.manual_seed(seed)
    real = batch["attention_mask"].bool() & (torch.rand(batch["labels"].shape) > 0.1 * (seed % 3 == 0))  # holes
    needed = real | (torch.rand(real.shape) < 0.03 * (seed % 4 == 0))  # padding that is read
    examples = find_examples(needed)
    planner = Planner(48, 128, None if seed % 2 else Buckets([8, 24], 48), 1 + seed % 3)
    arrangement = planner.arrange(examples, len(real), masked=True)
    assert sorted(example for row in arrangement.rows for example in row) == sorted(examples)
    assert max(sum(example.length for example in row) for row in arrangement.rows) <= arrangement.width <= 48
    assert len(arrangement.rows) % planner.row_multiple == 0
    packing = Packing.of(arrangement, real, torch.arange(real.shape[1]).expand_as(real))
    assert not (packing.skipped & needed).any()
    packed = decoder(packing.pack(batch["input_ids"]), packing.allowed(), packing.position_ids)[0]
    expected = decoder(batch["input_ids"], real)[0]
    torch.testing.assert_close(packing.unpack(packed)[needed], expected[needed], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_shared_prefixes_keep_every_output_and_gradient(job, seed):
    """Rows begin alike, some to their end, and some only after as much left padding."""
    rng, decoder = random.Random(seed), hf.AutoModel.from_pretrained(job().folder)
    prompts = [[rng.randint(3, 100) for _ in range(rng.randint(6, 20))] for _ in range(2)]
    rows = [rng.choice(prompts) + [rng.randint(3, 4) for _ in range(rng.choice([0, 3, 9]))] for _ in range(7)]
    batch = collate([{"input_ids": row, "labels": row} for row in rows], "left" if seed % 4 == 3 else "right")
    tokens, real = batch["input_ids"], batch["attention_mask"].bool()
    planner = Planner(48, 4096, None if seed % 2 else Buckets([], 48))
    arrangement = planner.arrange(join_prefixes(find_examples(real), tokens, planner), len(real), masked=True)
    assert arrangement.shares and arrangement.width <= 48
    packing = Packing.of(arrangement, real, torch.arange(real.shape[1]).expand_as(real))
    packed = packing.unpack(decoder(packing.pack(tokens), packing.allowed(), packing.position_ids)[0])
    weights = torch.randn(int(real.sum()), packed.shape[-1], generator=torch.Generator().manual_seed(seed))
    found = [
        (hidden[real], torch.autograd.grad((hidden[real] * weights).sum(), list(decoder.parameters())))
        for hidden in (packed, decoder(tokens, real)[0])
    ]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_no_arrangement_costs_more_than_the_padded_batch(seed):
    rng = random.Random(seed)
    lengths = [int(rng.lognormvariate(rng.choice([3, 7]), 0.7)) + 1 for _ in range(rng.choice([2, 8, 64]))]
    examples = [Example(row, 0, length) for row, length in enumerate(lengths)]
    found = Planner(10**6, 512, None).arrange(examples, len(lengths), masked=False)
    square = found.width * (1 if found.masked else 0.5)
    assert found.positions * (512 + square) <= len(lengths) * max(lengths) * (512 + max(lengths) / 2)
    assert found.masked == any(len(row) > 1 for row in found.rows)


@pytest.mark.parametrize("buckets", [None, Buckets((), 10**6)])
def test_the_planner_places_each_example_only_a_few_times(monkeypatch, buckets):
    rng, placed = random.Random(0), []
    examples = [Example(row, 0, rng.randint(20, 32)) for row in range(4096)]
    monkeypatch.setattr(heapq, "heapreplace", lambda *call, real=heapq.heapreplace: placed.append(real(*call)))
    found = Planner(10**6, 4096, buckets).arrange(examples, len(examples), masked=False)
    assert len(examples) <= len(placed) <= 6 * len(examples)
    assert found.positions < (1.25 if buckets else 1.1) * sum(example.length for example in examples)


@pytest.mark.parametrize("seed", range(24))
def test_the_chunked_loss_keeps_loss_and_gradients(job, monkeypatch, seed):
    model, batch = hf.AutoModelForCausalLM.from_pretrained(job().folder), random_batch(seed)
    monkeypatch.setitem(chunking._CHUNK_ELEMENTS, "cpu", 101 * (1 + seed))
    model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, 101)) if seed % 2 else None
    model.lm_head.weight.requires_grad_(seed % 3 > 0)
    rule = [chunking.LogitRule(), chunking.LogitRule(0.25), chunking.LogitRule(2.0, 1.5)][seed // 8]
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: rule(logits)):
        expected = loss_and_gradients(model, batch)
    positions = chunking.labelled_positions(
        chunking.predicted(batch["labels"]), batch["labels"].numel() * (seed % 4 == 1)
    )
    with chunking.chunked_loss(model, model.lm_head, rule, chunking.Selection(*positions)):
        torch.testing.assert_close(loss_and_gradients(model, batch), expected, atol=1e-5, rtol=1e-4)


def test_bucket_lengths():
    automatic = {
        1: 32,
        33: 64,
        200: 256,
        384: 384,
        385: 512,
        600: 640,
        1025: 1152,
        4200: 4608,
        5200: 5632,
        5700: 6000,
        7000: 7000,
    }
    assert {needed: Buckets((), 6000).length(needed) for needed in automatic} == automatic
    assert all(Buckets((), 10**6).length(needed) < 1.125 * needed for needed in range(1024, 70000, 7))
    assert [Buckets([10, 100], 1000).length(n) for n in (10, 11, 101)] == [10, 100, 128]
