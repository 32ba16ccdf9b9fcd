"""Whatever loss a script has, it gets stock's update from fewer positions, and sees its own batch."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainerMixin
from optimum_gaudi.batching import packed_call
from optimum_gaudi.batching.block_mask import BlockMask, with_blocks

from ..support.marks import sim, slow
from ..support.models import collate, examples
from ..support.observe import FirstArguments, messages
from ..support.ranks import rank
from ..support.runs import assert_same_run, forget_earlier_runs, oracle, result_of, train
from .updates import (
    REAL_TOKENS,
    SGD,
    assert_same_update,
    at_step,
    cross_entropy,
    distance,
    learn,
    left_padded,
    with_loss,
)

UNBUCKETED = {"shape_buckets": False}


def from_logits(model, inputs, labels):
    logits = model(**inputs).logits
    assert logits.shape[:2] == labels.shape
    return cross_entropy(logits, labels)


def from_hidden_states(model, inputs, labels):
    outputs = model(**inputs, labels=labels, output_hidden_states=True)
    return outputs.loss + sum(state[inputs["attention_mask"].bool()].square().mean() for state in outputs.hidden_states)


def from_the_decoder(model, inputs, labels):
    return cross_entropy(model.lm_head(model.model(inputs["input_ids"], inputs["attention_mask"])[0]), labels)


def with_z_loss_on_padding(model, inputs, labels):
    logits = model(**inputs).logits
    return cross_entropy(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("loss", [sim(from_logits), from_hidden_states, from_the_decoder])
def test_an_own_loss_is_packed_after_its_first_batch(job, loss):
    ours, stock = assert_same_update(job(), trainer_class=with_loss(loss), ours=UNBUCKETED)
    assert ours.shapes[0] == stock.shapes[0]
    assert all(a * b < 0.85 * c * d for (a, b), (c, d) in zip(ours.shapes[1:], stock.shapes[1:], strict=True))


@pytest.mark.parametrize(
    ("args", "keywords"),
    [
        ({"neftune_noise_alpha": 5.0}, {}),
        ({"label_smoothing_factor": 0.1}, {}),
        ({}, {"data_collator": left_padded}),
        slow({"label_smoothing_factor": 0.1}, {"data_collator": left_padded}),
    ],
)
@pytest.mark.host
def test_stocks_other_losses_are_packed_from_the_start(job, args, keywords):
    ours, stock = assert_same_update(job(config={"pad_token_id": None}, **args), **keywords)
    assert ours.positions < 1.2 * REAL_TOKENS < 0.85 * stock.positions
    buckets = assert_same_update(job(**args), ours={"shape_buckets": [24]}, **keywords)[0]
    assert {width for _, width in buckets.shapes} == {24}


@pytest.mark.host
@pytest.mark.parametrize(("kind", "checkpointing"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_long_examples_that_share_a_row_attend_one_by_one(job, kind, checkpointing, monkeypatch):
    tokens = [[3 + at * length % 90 for at in range(length)] for length in (150, 40, 45, 50, 70, 60) * 4]
    run, split = job(kind, activation_checkpointing=checkpointing, learning_rate=0.05), []
    monkeypatch.setattr(packed_call, "with_blocks", lambda *given: split.append(with_blocks(*given)) or split[-1])
    assert_same_update(run, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    assert [type(mask) for mask in split] == [BlockMask] * 4


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad_token", [0, 7])
def test_a_classifier_keeps_the_position_that_it_pools(job, side, pad_token):
    """If the config's pad token is not the collator's, stock pools a padded position."""
    run = job("scorer", config={"pad_token_id": pad_token}, learning_rate=0.02)
    ours, stock = assert_same_update(run, data_collator=lambda rows: collate(rows, side), ours=UNBUCKETED)
    assert (ours.positions < 0.85 * stock.positions) == (pad_token == 0 or side == "left")


@pytest.mark.parametrize("like_gaudi", [False, sim(True)])
def test_a_loss_that_reads_padding_is_not_packed(job, like_gaudi):
    ours, _ = assert_same_update(job(), trainer_class=with_loss(with_z_loss_on_padding), like_gaudi=like_gaudi)
    assert ours.said.count("skip_padding is off: the loss reads the outputs of padded positions") == 1
    assert not like_gaudi or set(ours.shapes) == {(6, 32)}


@pytest.mark.parametrize(("trained", "line"), [(True, "is off: the loss reads"), (False, "waits: no gradient")])
def test_a_wrapper_that_pools_over_padding(job, trained, line):
    class MeanPooled(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.decoder, self.head = model.model.requires_grad_(trained), nn.Linear(32, 2)

        def forward(self, input_ids, attention_mask, labels):
            hidden = self.decoder(input_ids, attention_mask, use_cache=False).last_hidden_state
            assert hidden.requires_grad == trained
            return {"loss": nn.functional.cross_entropy(self.head(hidden.mean(1)), labels)}

    ours, _ = assert_same_update(job(), build=MeanPooled, train_dataset=examples("classify"))
    assert f"skip_padding {line}" in ours.said


def test_a_distance_from_the_initial_model_is_seen_to_read_padding(job):
    initial = job().model(stock=True).requires_grad_(False)

    def anchored(model, inputs, labels):
        logits = model(**inputs).logits
        anchor = initial(**{key: value.cpu() for key, value in inputs.items()}).logits.to(logits.device)
        return cross_entropy(logits, labels) + nn.functional.mse_loss(logits, anchor)

    ours, _ = assert_same_update(job(), trainer_class=with_loss(anchored), ours=UNBUCKETED)
    assert "skip_padding is off: the loss reads" in ours.said


def test_within_a_step_the_model_has_its_own_signature_and_can_be_copied(job):
    def looking(model, inputs, labels):
        for module in (model, model.model):
            assert "position_ids" in inspect.signature(module.forward).parameters  # as `generate` asks
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin.model.forward.__self__ is twin.model
        return from_logits(model, inputs, labels)

    assert_same_update(job(), trainer_class=with_loss(looking), like_gaudi=True)


def test_a_hook_that_comes_later_gets_real_logits_even_of_padding(job):
    def add_z_loss(module, inputs, outputs):
        outputs["loss"] = outputs.loss + 0.1 * outputs.logits.logsumexp(-1).square().mean()

    ours, stock = assert_same_update(
        job(), change=at_step(3, lambda trainer: trainer.model.register_forward_hook(add_z_loss)), ours=UNBUCKETED
    )
    assert ours.shapes[:2] != stock.shapes[:2] and ours.shapes[2:] == stock.shapes[2:]


def test_a_loss_that_begins_to_read_padding_is_reported(job):
    losses = iter([from_logits, from_logits, with_z_loss_on_padding, with_z_loss_on_padding])
    ours = learn(job(), False, trainer_class=with_loss(lambda *call: next(losses)(*call)), ours=UNBUCKETED)
    assert "the latest steps differ from stock's" in ours.said
    assert [rows == 6 for rows, _ in ours.shapes] == [True, False, False, True]


def test_a_resumed_run_packs_the_very_batches_that_the_first_did(job, tmp_path):
    class OwnLoss(GaudiTrainerMixin, with_loss(from_logits)):
        pass

    run = job(lora={"dropout": 0.2}, shape_buckets=[32]).saving(tmp_path)
    unbroken = train(run, trainer_class=OwnLoss)
    assert train(run, trainer_class=OwnLoss, resume=str(tmp_path / "checkpoint-2")) == unbroken

    class Other(GaudiTrainerMixin, hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return with_z_loss_on_padding(model, inputs, inputs.pop("labels"))

    with messages() as said:
        train(run, trainer_class=Other, resume=str(tmp_path / "checkpoint-2"))
    assert "[optimum_gaudi] skip_padding is off: the loss reads the outputs of padded positions." in said


@pytest.mark.parametrize("insists", [None, True])
def test_a_hook_on_the_model_sees_what_it_would_under_stock(job, insists):
    seen = {}

    def watch(trainer):
        def note(module, positional, inputs, outputs):
            real = inputs["attention_mask"].bool()
            calls.append((inputs["input_ids"].cpu(), outputs.logits.shape, outputs.logits[real].cpu()))

        calls = seen[type(trainer) is hf.Trainer] = []
        trainer.model.register_forward_hook(note, with_kwargs=True)

    options = {"skip_padding": insists, "chunked_loss": insists, "shape_buckets": [24]}
    ours, _ = assert_same_update(job(), change=watch, ours=options)
    torch.testing.assert_close(seen[False], seen[True], atol=1e-4, rtol=0)
    assert {width for _, width in ours.shapes} == {24}
    assert "chunked_loss is off: the model has a hook" in ours.said


def test_a_patch_of_the_trainers_class_or_instance_is_seen(job, monkeypatch):
    def unlabel(trainer):
        step = trainer.training_step

        def own(model, inputs, count=None):
            inputs["labels"][:, :8] = -100
            return step(model, inputs, count)

        trainer.training_step = own

    assert_same_update(job(), change=unlabel)
    stock = hf.Trainer.compute_loss

    def with_z_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = stock(self, model, inputs, True, num_items_in_batch)
        return loss + 0.1 * outputs.logits.logsumexp(-1).square().mean()

    monkeypatch.setattr(hf.Trainer, "compute_loss", with_z_loss)
    assert_same_update(job())


@pytest.mark.sim
def test_a_mask_that_the_loss_changes_is_obeyed(job):
    def hiding_a_token(model, inputs, labels):
        inputs["attention_mask"][:, 1] = 0
        return from_logits(model, inputs, labels)

    assert_same_update(job(), trainer_class=with_loss(hiding_a_token))


@pytest.mark.parametrize("kind", [sim("bert"), "t5"])
def test_other_models_get_buckets_under_an_own_loss(job, kind):
    def loss(model, inputs, labels):
        outputs = model(**inputs, labels=labels)
        assert outputs.logits.shape[:-1] == labels.shape
        return outputs.loss + 0.1 * outputs.logits.square().mean()

    assert_same_update(job(kind), trainer_class=with_loss(loss), like_gaudi=True)
    with FirstArguments(nn.functional.gelu if kind == "bert" else nn.functional.relu) as shapes:
        learn(job(kind), False, trainer_class=with_loss(loss), like_gaudi=True)
    assert {shape[:2] for shape in shapes} == {(6, 32)}


def _with_own_loss(run):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    trainer = run.trainer(trainer_class=type("Mixed", (GaudiTrainerMixin, OwnLoss), {}))
    if rank() == 0:  # as a logger's is
        trainer.model.register_forward_hook(lambda *_: None)
    with FirstArguments(nn.functional.silu) as shapes:
        trainer.train()
    return result_of(trainer, 1), shapes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", "zero3", "tp"])
def test_an_own_loss_on_every_layout(job, on_layout, name):
    for result, shapes in on_layout(name, _with_own_loss, job("untied", shape_buckets=[32])):
        assert_same_run(result, oracle(job("untied")))
        assert {shape[1] for shape in shapes} == {32} and shapes[-1][0] < shapes[0][0]


@pytest.mark.host
@pytest.mark.parametrize("name", ["SFT", slow("DPO"), slow("Reward")])
def test_trls_trainers_gain(job, tmp_path, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = Tokenizer(
        models.WordLevel({"<pad>": 0, "<unk>": 1, "</s>": 2} | {str(n): n for n in range(3, 101)}, "<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    texts = ["".join(f"{token} " for token in row["input_ids"]) for row in examples("causal")]
    pairs = [{"prompt": "5 6 ", "chosen": text, "rejected": texts[at - 1]} for at, text in enumerate(texts)]
    data = datasets.Dataset.from_list([{"text": text} for text in texts] if name == "SFT" else pairs)
    settings = SGD | {"max_steps": 4, "bf16": False, "use_cpu": True, "activation_checkpointing": False}
    settings |= {"remove_unused_columns": True, "save_strategy": "no", "learning_rate": 0.05}
    run, found = job("scorer" if name == "Reward" else "llama"), []
    for mixins in ((), (GaudiTrainerMixin, GaudiArgumentsMixin)):
        forget_earlier_runs()
        kind = type("Mixed", (*mixins[:1], getattr(trl, f"{name}Trainer")), {})
        args = type("Config", (*mixins[1:], getattr(trl, f"{name}Config")), {})(str(tmp_path), **settings)
        model = run.model(stock=True)
        start = nn.utils.parameters_to_vector(model.parameters()).detach()
        with FirstArguments(nn.functional.silu) as shapes:
            kind(model, args=args, train_dataset=data, processing_class=tokenizer).train()
        update = nn.utils.parameters_to_vector(model.parameters()).detach() - start
        found.append((update, sum(rows * width for rows, width, _ in shapes)))
    (expected, padded), (update, packed) = found
    assert distance(update, expected) < 1e-4
    assert packed < 0.85 * padded
