"""Each way of writing a loss gives one process's result, with uneven labels and a short last batch."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from optimum_gaudi import GaudiTrainer, GaudiTrainerMixin

from ..support.models import collate
from ..support.observe import messages
from .compare import assert_same, mixed, one_process, outcome, rows_of
from .own_gather import Gathers

EPOCH = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "train_sampling_strategy": "sequential"}


def token_loss(outputs, labels, reduction="sum"):
    return cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction)


class TimesRanks(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = outputs.loss * (self.accelerator.num_processes if self.args.average_tokens_across_devices else 1)
        return (loss, outputs) if return_outputs else loss


class Penalty(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        _, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = outputs.loss + outputs.logits[:, 0].square().mean()
        return (loss, outputs) if return_outputs else loss


class OtherSignature(hf.Trainer):
    def compute_loss(self, model, batch, return_outputs=False, *, scale=2, **more):
        loss, outputs = super().compute_loss(model, batch, True, **more)
        return (loss * scale, outputs) if return_outputs else loss * scale

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, batch=inputs, scale=3, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class LogsRows(hf.Trainer):
    """As TRL's trainers do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        lengths = self.accelerator.gather(inputs["attention_mask"].sum(dim=1))
        self.log({"rows": len(lengths), "tokens": lengths.sum().item()})
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def by_count(outputs, labels, num_items_in_batch):
    return token_loss(outputs, labels) / num_items_in_batch


def by_mean(outputs, labels, num_items_in_batch):
    return token_loss(outputs, labels, "mean")


def script(job, kind=None, above=False, rows=None, stock=False, **keywords):
    rows = rows or rows_of(job, 14)  # six to a batch leave the second rank none of the last two
    if kind is not None:
        kind = type("Above", (kind, GaudiTrainer), {}) if above and not stock else mixed(kind, stock)
    data = {"train_dataset": rows, "eval_dataset": rows[:10]}
    return outcome(job.but(**EPOCH).trainer(stock, trainer_class=kind, **data, **keywords))


def check(on_layout, job, *args, layout="ddp", **keywords):
    assert_same(on_layout(layout, script, job, *args, **keywords), one_process(script, job, *args, **keywords))


@pytest.mark.slow
@pytest.mark.parametrize("above", [False, True], ids=["below the mixin", "above it"])
@pytest.mark.parametrize("kind", [TimesRanks, Penalty, OtherSignature, LogsRows])
def test_a_subclass(job, on_layout, kind, above):
    check(on_layout, job(), kind, above)


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("function", [by_count, by_mean])
def test_a_loss_function(job, on_layout, function, accumulation):
    check(on_layout, job(gradient_accumulation_steps=accumulation), compute_loss_func=function)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "args"),
    [
        ("llama", "ddp", {"gradient_accumulation_steps": 3, "include_num_input_tokens_seen": "all"}),
        ("llama", "ddp", {"label_smoothing_factor": 0.1, "logging_steps": 4}),
        ("llama", "ddp", {"accelerator_config": {"even_batches": False}}),
        ("llama", "ddp", {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
        ("llama", "ddp", {"dataloader_drop_last": True}),
        ("llama", "fsdp1", {"gradient_accumulation_steps": 2}),
        ("llama", "zero3", {"gradient_accumulation_steps": 2, "max_grad_norm": 0}),
        ("llama", "2x2", {"include_num_input_tokens_seen": "all", "logging_steps": 4}),
        ("t5", "ddp", {"gradient_accumulation_steps": 2}),
        ("t5", "fsdp2", {}),
        ("whisper", "fsdp2", {"include_num_input_tokens_seen": "all"}),
        ("bert", "ddp", {"gradient_accumulation_steps": 2}),
        ("scorer", "fsdp2", {}),
        ("module", "ddp", {}),
    ],
    ids=str,
)
def test_a_models_own_loss(job, on_layout, kind, layout, args):
    check(on_layout, job(kind, **args), layout=layout)


@pytest.mark.slow
def test_buckets(job, on_layout):
    assert_same(on_layout("ddp", script, job(shape_buckets=[32])), one_process(script, job()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_rank_whose_rows_have_no_labels(job, on_layout, kind):
    rows = rows_of(job(kind), 14)
    rows[3:6] = [row | {"labels": [-100] * len(row["labels"])} for row in rows[3:6]]
    check(on_layout, job(kind), rows=rows)


def other_model(job, name, stock=False):
    args = job.but(**EPOCH).arguments(stock)
    torch.manual_seed(0)
    rows, small = rows_of(job, 14), {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"intermediate_size": 16, "vocab_size": 101}
    if name == "masked":
        model = hf.BertForMaskedLM(hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **small))
    else:
        small |= {f"{place}_dropout": 0.0 for place in ("hidden", "activation", "attention", "final")}
        small |= {"conv_dim": [8], "conv_kernel": [2], "conv_stride": [2], "layerdrop": 0.0, "mask_time_prob": 0.0}
        model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(ctc_loss_reduction=name, **small))
        rows = [{"input_values": torch.randn(80), "labels": row["input_ids"]} for row in rows]
    kind = hf.Trainer if stock else GaudiTrainer
    return outcome(kind(model, args, collate, train_dataset=rows, eval_dataset=rows[:10]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "mean", "sum"], ids=["masked LM", "CTC, mean", "CTC, sum"])
def test_other_ways_to_reduce_a_loss(job, on_layout, name):
    run = job(adam_epsilon=1e-3)
    assert_same(on_layout("ddp", other_model, run, name), one_process(other_model, run, name))


def with_own_gather(job):
    with messages() as said:
        script(job, Gathers)
    return said


@pytest.mark.slow
def test_code_that_gathers_for_itself_gets_even_batches_and_a_warning(job, on_layout):
    assert "tests.trainer.own_gather gathers tensors itself" in str(on_layout("ddp", with_own_gather, job("bert"))[0])


@pytest.mark.host
def test_the_correction_leaves_the_order_of_other_classes_alone():
    class Last: ...

    class Diamond(GaudiTrainer, Penalty, Last): ...

    order = [kind for kind in Diamond.__mro__ if kind.__name__ != "StockLoss"]
    assert order == [Diamond, GaudiTrainer, GaudiTrainerMixin, Penalty, hf.Trainer, Last, object]
    assert Diamond.__mro__[-4].__name__ == "StockLoss"
