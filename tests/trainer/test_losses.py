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


def by_rows(outputs, labels, num_items_in_batch=None):
    each = token_loss(outputs, labels, "none").view(len(labels), -1)
    return (each.sum(dim=1) / labels[:, 1:].ne(-100).sum(dim=1)).mean()


class OwnPrediction(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return by_rows(model(**inputs), inputs["labels"])

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        with torch.no_grad():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None


class OwnBackward(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        loss.backward()
        return loss.detach()


def script(job, kind=None, above=False, rows=None, stock=False, **keywords):
    rows = rows or rows_of(job, 14)  # six to a batch leave the second rank none of the last two
    if kind is not None:
        kind = type("Above", (kind, GaudiTrainer), {}) if above and not stock else mixed(kind, stock)
    data = {"train_dataset": rows, "eval_dataset": rows[:11]}
    return outcome(job.but(**EPOCH).trainer(stock, trainer_class=kind, **data, **keywords))


def check(on_layout, job, *args, layout="ddp", **keywords):
    assert_same(on_layout(layout, script, job, *args, **keywords), one_process(script, job, *args, **keywords))


@pytest.mark.slow
@pytest.mark.parametrize("above", [False, True], ids=["below the mixin", "above it"])
@pytest.mark.parametrize("kind", [TimesRanks, Penalty, OtherSignature, LogsRows])
def test_a_subclass(job, on_layout, kind, above):
    check(on_layout, job(), kind, above)


@pytest.mark.slow
@pytest.mark.parametrize("count", [14, 17])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("kind", [OwnPrediction, OwnBackward, LogsRows])
def test_a_subclass_with_its_own_steps(job, on_layout, kind, layout, count):
    check(on_layout, job(), kind, layout=layout, rows=rows_of(job(), count))


class RowMean(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner = hf.LlamaForCausalLM(config)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": by_rows(self.inner(input_ids, attention_mask, labels=labels), labels)}


class PassesOn(RowMean):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.inner(input_ids, attention_mask, labels=labels).loss}


class KeepsCount(RowMean):
    def forward(self, input_ids, attention_mask, labels, **ignored):
        return (self.inner(input_ids, attention_mask, labels=labels).loss,)


class PassesCount(RowMean):
    def forward(self, input_ids, attention_mask, labels, **more):
        return {"loss": self.inner(input_ids, attention_mask, labels=labels, **more).loss}


class Derived(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask, labels=labels)


class DerivedRowMean(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": by_rows(super().forward(input_ids, attention_mask), labels)}


def own_model(job, kind, stock=False):
    args = job.but(**EPOCH).arguments(stock)
    torch.manual_seed(0)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind(hf.LlamaConfig(vocab_size=101, use_cache=False, **small))
    rows = [row | {"labels": row["input_ids"]} for row in rows_of(job, 17)]
    trainer = hf.Trainer if stock else GaudiTrainer
    return outcome(trainer(model, args, collate, train_dataset=rows, eval_dataset=rows[:8]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, "ddp") for kind in (RowMean, PassesOn, KeepsCount, PassesCount, Derived, DerivedRowMean)),
        (PassesOn, "fsdp2"),
        (PassesOn, "zero3"),
    ],
)
def test_a_users_model(job, on_layout, kind, layout):
    run = job(adam_epsilon=1e-3)
    assert_same(on_layout(layout, own_model, run, kind), one_process(own_model, run, kind))


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("function", [by_count, by_rows])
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
    return outcome(kind(model, args, collate, train_dataset=rows, eval_dataset=rows[:11]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "mean", "sum"], ids=["masked LM", "CTC, mean", "CTC, sum"])
def test_other_ways_to_reduce_a_loss(job, on_layout, name):
    run = job(adam_epsilon=1e-3)
    assert_same(on_layout("ddp", other_model, run, name), one_process(other_model, run, name))


def one_by_one(model, inputs):
    rows = [{key: value[[at]] for key, value in inputs.items()} for at in range(len(inputs["labels"]))]
    return torch.stack([model(**row).loss for row in rows]).mean()


class HiddenLoop(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = one_by_one(model, inputs)
        return (loss, {}) if return_outputs else loss


# In torch 2.9, DDP rewrites the buffers at each call, which spoils the backward pass of the call before.
SEVERAL_CALLS = {"ddp_broadcast_buffers": False}


class Loop(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        rows = len(inputs["labels"])
        loss = sum(model(**{key: value[[at]] for key, value in inputs.items()}).loss for at in range(rows)) / rows
        return (loss, {}) if return_outputs else loss


class Offset(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        own = inputs["input_ids"][:, :4].contiguous()  # a word such as all_gather in a comment changes nothing
        start = self.accelerator.process_index * len(own)
        assert self.accelerator.gather(own)[start : start + len(own)].equal(own)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def said_by(job, kind):
    with messages() as said:
        script(job, kind, rows=rows_of(job, 17))
    return "\n".join(said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "reason"),
    [
        (Gathers, "ddp", "tests.trainer.own_gather gathers tensors itself"),
        (Loop, "ddp", "this trainer's step calls the model in a loop"),
        (Loop, "fsdp2", "this trainer's step calls the model in a loop"),
        (Offset, "ddp", "this trainer's step may look for its own rows"),
    ],
)
def test_code_that_needs_equal_rows_gets_them_and_a_warning(job, on_layout, kind, layout, reason):
    said = on_layout(layout, said_by, job("bert", **SEVERAL_CALLS), kind)[0]
    assert f"the weights, because {reason}" in said
    assert f"eval_loss, because {reason}" in said


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Loop, HiddenLoop])
def test_a_loop_over_the_rows_of_whole_batches(job, on_layout, kind):
    check(on_layout, job("bert", dataloader_drop_last=True, **SEVERAL_CALLS), kind)


def stopped_loop(job):
    with pytest.raises(RuntimeError, match=r"\[3, 2\] rows .* more often .* dataloader_drop_last=True"):
        said_by(job, HiddenLoop)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_loop_that_was_not_found_stops_every_rank(job, on_layout, layout):
    on_layout(layout, stopped_loop, job("bert", **SEVERAL_CALLS))


@pytest.mark.slow
def test_a_step_that_goes_round_the_accelerator_is_warned(job, on_layout):
    assert "did not call accelerator.backward" in on_layout("ddp", said_by, job("bert"), OwnBackward)[0]


@pytest.mark.host
def test_the_correction_leaves_the_order_of_other_classes_alone():
    class Last: ...

    class Diamond(GaudiTrainer, Penalty, Last): ...

    order = [kind for kind in Diamond.__mro__ if kind.__name__ != "StockLoss"]
    assert order == [Diamond, GaudiTrainer, GaudiTrainerMixin, Penalty, hf.Trainer, Last, object]
    assert Diamond.__mro__[-4].__name__ == "StockLoss"
