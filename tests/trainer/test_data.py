"""Streams, and evaluation: each example counts once, in one process's order."""

import datasets
import pytest
import torch
import transformers as hf

from .compare import assert_same, mixed, one_process, outcome, rows_of

pytestmark = pytest.mark.slow
EACH_READS = {"accelerator_config": {"dispatch_batches": False}}


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedRows(Rows):
    def __len__(self):
        return len(self.rows)


class FirstRankOnly(Rows):
    def __iter__(self):
        assert not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        return super().__iter__()


def files(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=min(3, len(rows))).shuffle(0, buffer_size=4)


def train_on_stream(job, kind, resume=None, stock=False):
    rows = rows_of(job, 20)
    job = job.but(max_steps=6, eval_strategy="steps", eval_steps=3, include_num_input_tokens_seen="all")
    return outcome(job.trainer(stock, train_dataset=kind(rows), eval_dataset=kind(rows[:8])), resume)


@pytest.mark.parametrize(
    ("kind", "layout", "args"),
    [
        (FirstRankOnly, "ddp", {}),
        (SizedRows, "fsdp2", {"gradient_accumulation_steps": 3}),
        (Rows, "ddp", EACH_READS | {"dataloader_drop_last": True}),
        (files, "ddp", {"dataloader_num_workers": 2}),
        (files, "fsdp2", EACH_READS | {"gradient_accumulation_steps": 3}),
        (files, "tp", {}),
        (files, "2x2", {}),
        (Rows, "zero2", {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_stream_of_uneven_rows(job, on_layout, kind, layout, args):
    run = job(**args)
    assert_same(on_layout(layout, train_on_stream, run, kind), one_process(train_on_stream, run, kind))


@pytest.mark.parametrize(("kind", "args"), [(list, {}), (Rows, {}), (Rows, EACH_READS)], ids=str)
def test_resuming_before_the_short_batch(job, on_layout, tmp_path, kind, args):
    ours, theirs = (job(**args).saving(tmp_path / name) for name in ("ours", "theirs"))
    on_layout("fsdp2", train_on_stream, ours, kind)
    one_process(train_on_stream, theirs, kind)
    assert_same(
        on_layout("fsdp2", train_on_stream, ours, kind, f"{tmp_path}/ours/checkpoint-2"),
        one_process(train_on_stream, theirs, kind, f"{tmp_path}/theirs/checkpoint-2"),
    )


def split(job, kind, stock=False):
    return train_on_stream(job.but(per_device_train_batch_size=6, per_device_eval_batch_size=6), kind, stock=stock)


@pytest.mark.parametrize("kind", [list, Rows])
def test_split_batches(job, on_layout, kind):
    run = job(accelerator_config={"split_batches": True})
    assert_same(on_layout("ddp", split, run, kind), one_process(split, run, kind))


def predict(job, kind, count, stock=False):
    seen = []

    def metrics(output, compute_result=True):
        seen.append([torch.as_tensor(output.label_ids).cpu().clamp(min=0), torch.as_tensor(output.losses).cpu()])
        return {"calls": len(seen)}

    trainer = job.but(include_for_metrics=["loss"]).trainer(stock, compute_metrics=metrics)
    trainer.remove_callback(hf.PrinterCallback)
    data = kind(rows_of(job, count))
    numbers = trainer.evaluate(data)
    output = trainer.predict(data)
    predictions = output.predictions if job.is_seq2seq or job.task == "classify" else output.predictions[:, :4]
    return [numbers["eval_loss"], output.metrics["test_loss"], numbers["eval_calls"], predictions, seen]


@pytest.mark.parametrize("count", [1, 10, 11, 12])
@pytest.mark.parametrize(
    ("model", "kind", "layout", "args"),
    [
        ("llama", list, "ddp", {}),
        ("llama", list, "ddp", {"eval_use_gather_object": True}),
        ("llama", list, "tp", {}),
        ("llama", list, "2x2", {"eval_use_gather_object": True}),
        ("llama", Rows, "2x2", {}),
        ("llama", files, "fsdp2", EACH_READS),
        ("bert", list, "ddp", {"batch_eval_metrics": True}),
        ("bert", Rows, "ddp", {"batch_eval_metrics": True}),
        ("t5", list, "ddp", {"predict_with_generate": True, "generation_max_length": 5}),
        ("t5", Rows, "fsdp2", {"predict_with_generate": True, "generation_max_length": 5}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_example_is_evaluated_once(job, on_layout, model, kind, layout, args, count):
    expected = one_process(predict, job(model, **args), kind, count)
    for result in on_layout(layout, predict, job(model, **args), kind, count):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


class Squeezes(torch.nn.Linear):
    def forward(self, features, labels):
        logits = super().forward(features).squeeze()
        targets = torch.stack([row["value"] for row in labels])  # as a detector's, they are a list with a dict per row
        return {"loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, targets), "logits": logits}


def listed_labels(job, count, stock=False):
    args = job.arguments(stock)
    torch.manual_seed(0)
    rows = [{"features": torch.randn(5), "labels": {"value": torch.rand(())}} for _ in range(count)]

    def collate(rows):
        return {"features": torch.stack([row["features"] for row in rows]), "labels": [row["labels"] for row in rows]}

    def metrics(output):
        return {"sum": sum(row["value"].item() for batch in output.label_ids for row in batch)}

    trainer = mixed(hf.Trainer, stock)
    return outcome(trainer(Squeezes(5, 1), args, collate, rows, rows, compute_metrics=metrics))


@pytest.mark.parametrize(("count", "as_objects"), [(9, True), (10, True), (11, True), (10, False), (12, False)])
def test_no_single_row_is_dealt_and_labels_may_be_a_list(job, on_layout, count, as_objects):
    run = job(eval_strategy="epoch", eval_do_concat_batches=False, eval_use_gather_object=as_objects)
    assert_same(on_layout("ddp", listed_labels, run, count), one_process(listed_labels, run, count))


class OwnLoader(hf.Trainer):
    def get_train_dataloader(self):
        loader = torch.utils.data.DataLoader(self.train_dataset, 3, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


def rows_seen(job):
    seen = []
    data = datasets.Dataset.from_list(rows_of(job, 12)).to_iterable_dataset(num_shards=2)
    trainer = job.trainer(trainer_class=mixed(OwnLoader, False), train_dataset=data)
    trainer.model.register_forward_pre_hook(lambda _, __, batch: seen.extend(batch["input_ids"]), with_kwargs=True)
    trainer.train()
    return {tuple(row[:4].tolist()) for row in seen}


def test_a_subclass_whose_ranks_read_their_own_files_loses_no_rows(job, on_layout):
    first, second = on_layout("ddp", rows_seen, job(max_steps=2, **EACH_READS))
    assert first | second >= {tuple(row["input_ids"][:4]) for row in rows_of(job(), 12)}


def test_three_ranks(job, on_layout):
    run = job("t5")
    assert_same(on_layout("fsdp2", train_on_stream, run, list, count=3), one_process(train_on_stream, run, list))
