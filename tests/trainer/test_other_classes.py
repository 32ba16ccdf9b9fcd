"""The mixin takes nothing that belongs to another class, and needs no other rank where stock needs none."""

import copy
import os

import datasets
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from optimum_gaudi import GaudiConfig, GaudiTrainer

from ..support.models import VOCABULARY, collate, examples
from ..support.ranks import rank
from ..support.runs import DEFAULTS, GLOBAL_BATCH
from .compare import assert_same, mixed, one_process, outcome


class WithReference(hf.Trainer):
    def __init__(self, model, second=None, args=None, **keywords):
        super().__init__(model, args, **keywords)
        self.second = second


class PassesOn(WithReference):
    def __init__(self, *positional, **keywords):
        super().__init__(*positional, **keywords)


@pytest.mark.host
def test_a_reference_model_arrives_and_is_not_saved_over_the_model(job, tmp_path):
    run = job(max_steps=1)
    model, reference = run.model(), run.model()
    data = {"train_dataset": examples("causal"), "data_collator": collate}
    trainer = mixed(WithReference, False)(model, reference, args=run.arguments(), **data)
    assert trainer.second is reference and trainer.gaudi_config is None
    trainer.train()
    trainer.save_model(str(tmp_path))
    saved = load_file(tmp_path / "model.safetensors")["model.norm.weight"]
    assert saved.equal(model.model.norm.weight) and not saved.equal(reference.model.norm.weight)


@pytest.mark.host
@pytest.mark.parametrize("kind", [WithReference, PassesOn])
@pytest.mark.parametrize("second", [None, "a/reward-model", {"weight": 1}, len], ids=repr)
def test_so_does_any_other_second_argument(job, kind, second):
    run = job("module")
    args = run.arguments()
    for trainer in (mixed(kind, False)(run.model(), second, args), mixed(kind, False)(run.model(), second, args=args)):
        assert trainer.second is second and trainer.args is args and trainer.gaudi_config is None


@pytest.mark.host
def test_a_gaudi_config_may_still_come_second(job):
    run, config = job("module"), GaudiConfig()
    trainer = mixed(WithReference, False)(run.model(), config, "reference", run.arguments())
    assert (trainer.gaudi_config, trainer.second) == (config, "reference")


@pytest.mark.host
def test_a_model_is_no_gaudi_config(job):
    run = job("module")
    with pytest.raises(TypeError, match="gaudi_config is a Regressor"):
        GaudiTrainer(run.model(), run.arguments(), gaudi_config=run.model())


@pytest.mark.host
def test_a_class_keeps_its_own_tokenizer(job):
    class Own(hf.Trainer):
        def __init__(self, tokenizer=None, **keywords):
            super().__init__(**keywords)
            self.tokenizer = tokenizer

    trainer = job("module").trainer(trainer_class=mixed(Own, False), tokenizer="own", processing_class="stock's")
    assert (trainer.tokenizer, trainer.processing_class) == ("own", "stock's")


class LogsOnRankZero(GaudiTrainer):
    def log(self, logs, start_time=None):
        if self.is_world_process_zero():
            super().log(logs, start_time)


def alone_on_rank_zero(job, folder):
    """Then all ranks train again, which would fail or hang if rank 0 had left a collective open."""
    trainer = job.trainer(trainer_class=LogsOnRankZero)
    metrics = trainer.train().metrics
    if rank() == 0:
        batch = trainer._prepare_inputs(collate(examples(job.task, 2)))
        trainer.log({"own": 1.0}, 0.0)
        trainer.save_metrics("train", metrics)
        trainer.save_state()
        trainer.save_model(str(folder))
        trainer.get_train_dataloader()
        trainer.floating_point_ops(batch)
        with torch.no_grad():
            trainer.compute_loss(trainer.model, batch)
    log = copy.deepcopy(trainer.state.log_history)
    trainer.evaluate()
    trainer.train()
    return log


@pytest.mark.slow
def test_what_stock_does_on_one_rank_needs_no_other(job, on_layout, tmp_path):
    first, second = on_layout("ddp", alone_on_rank_zero, job(max_steps=2), tmp_path, deadline=60)
    assert [entry["step"] for entry in first if "tokens_per_second" in entry] == [1, 2]
    assert second == [] and (tmp_path / "model.safetensors").exists()


def with_trl(job, name, stream, stock=False):
    import trl

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    texts = [" ".join(map(str, row["input_ids"])) + " " for row in examples("causal", 16)]
    pairs = [{"prompt": texts[at], "chosen": texts[at + 1], "rejected": texts[at + 2]} for at in range(14)]
    data = datasets.Dataset.from_list(pairs if name == "DPO" else [{"text": text} for text in texts[:14]])
    data = data.to_iterable_dataset(num_shards=2) if stream else data
    config, size = getattr(trl, f"{name}Config"), GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", 1))
    settings = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "eval_strategy": "epoch"}
    args = config(**DEFAULTS | job.args | settings, use_cpu=True, bf16=False, report_to="none")
    kind = mixed(getattr(trl, f"{name}Trainer"), stock)
    return outcome(kind(job.model(stock), args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer))


@pytest.mark.slow
@pytest.mark.host
@pytest.mark.parametrize(("name", "stream"), [("SFT", False), ("SFT", True), ("DPO", False)])
def test_trl_logs_and_learns_as_in_one_process(job, on_layout, tmp_path, name, stream):
    pytest.importorskip("trl")
    run = job(output_dir=str(tmp_path))
    results, (log, weights) = on_layout("ddp", with_trl, run, name, stream), one_process(with_trl, run, name, stream)
    # Rounding is too large a part of what is all but zero.
    assert_same(results, ([{key: n for key, n in entry.items() if abs(n) > 1e-3} for entry in log], weights))


class PatchesAccelerator(hf.Trainer):
    """As libraries do that bring their own loaders. It reads the rows backwards, and notes each model."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        prepare_loader, prepare_model = self.accelerator.prepare_data_loader, self.accelerator.prepare_model
        self.prepared_types = []

        def backwards(loader, **keywords):
            rows = torch.utils.data.DataLoader(loader.dataset[::-1], loader.batch_size, collate_fn=collate)
            return prepare_loader(rows, **keywords)

        def noting(model, *positional, **keywords):
            self.prepared_types.append(type(model))
            return prepare_model(model, *positional, **keywords)

        self.accelerator.prepare_data_loader, self.accelerator.prepare_model = backwards, noting


def with_patched_accelerator(job, stock=False):
    trainer = job.trainer(stock, trainer_class=mixed(PatchesAccelerator, stock))
    trainer.accelerator.prepare_model(torch.nn.Identity(), evaluation_mode=True)
    assert torch.nn.Identity in trainer.prepared_types
    return outcome(trainer)


@pytest.mark.host
@pytest.mark.parametrize("name", ["one", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_base_class_keeps_its_patches_on_the_accelerator(job, on_layout, name):
    run = job(max_steps=2)
    assert_same(on_layout(name, with_patched_accelerator, run), one_process(with_patched_accelerator, run))
