"""Seeded properties of the parts, on random batches with empty labels and one-token rows."""

import random

import pytest
import torch
import transformers as hf
from torch import nn

from optimum_gaudi.batching import chunked_loss as chunking
from optimum_gaudi.batching.buckets import Buckets
from optimum_gaudi.batching.packing import UnpackableError, bucketed, find_examples, pack, tightest, with_mask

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
def test_packing_keeps_loss_and_gradients(job, seed):
    model, batch = hf.AutoModelForCausalLM.from_pretrained(job().folder), random_batch(seed)
    examples = find_examples(batch)
    arrangement = (
        tightest(examples, 48, 128) if seed % 2 else bucketed(examples, 48, Buckets([8, 24], 48), 1 + seed % 3)
    )
    assert sorted(example for row in arrangement.rows for example in row) == sorted(examples)
    assert max(sum(example.length for example in row) for row in arrangement.rows) <= arrangement.width <= 48
    packed = with_mask(pack(batch, arrangement), None)
    torch.testing.assert_close(
        loss_and_gradients(model, packed), loss_and_gradients(model, batch), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("seed", range(24))
def test_the_chunked_loss_keeps_loss_and_gradients(job, monkeypatch, seed):
    model, batch = hf.AutoModelForCausalLM.from_pretrained(job().folder), random_batch(seed)
    monkeypatch.setitem(chunking._CHUNK_ELEMENTS, "cpu", 101 * (1 + seed))
    model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, 101)) if seed % 2 else None
    model.lm_head.weight.requires_grad_(seed % 3 > 0)
    rule = [chunking.LogitRule(), chunking.LogitRule(0.25), chunking.LogitRule(2.0, 1.5)][seed // 8]
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: rule(logits)):
        expected = loss_and_gradients(model, batch)
    positions = chunking.labelled_positions(batch["labels"], bucketed=seed % 4 == 1)
    with chunking.chunked_loss(model, model.lm_head, rule, *positions):
        torch.testing.assert_close(loss_and_gradients(model, batch), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("mask", "labels", "reason"),
    [
        ([1, 0, 1], [-100, -100, -100], "holes"),
        ([1, 1, 0], [5, 5, 5], "padding has"),
        ([0, 1, 1], [-100, 5, 5], "predicts"),
    ],
)
def test_batches_in_which_padding_matters_are_not_packed(mask, labels, reason):
    with pytest.raises(UnpackableError, match=reason):
        find_examples({"attention_mask": torch.tensor([mask]), "labels": torch.tensor([labels])})


def test_bucket_lengths():
    assert [Buckets((), 1000).length(n) for n in (1, 33, 200, 384, 385, 600, 900, 1100)] == [
        32,
        64,
        256,
        384,
        512,
        768,
        1000,
        1100,
    ]
    assert [Buckets([10, 100], 1000).length(n) for n in (10, 11, 101)] == [10, 100, 128]
