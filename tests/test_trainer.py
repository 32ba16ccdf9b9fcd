import copy
import subprocess
import sys
import time
from dataclasses import fields

import pytest
import torch
import transformers as hf

import optimum_gaudi
from optimum_gaudi import GaudiArgumentsMixin, GaudiTrainer, GaudiTrainerMixin, GaudiTrainingArguments

from .support.internals import measure_rates_with
from .support.marks import sim
from .support.observe import fp8_state
from .support.runs import assert_same_files, assert_same_run, forget_earlier_runs, oracle, train


@pytest.mark.parametrize("kind", [sim("llama"), "gpt2", "mixtral", "bert", "t5", "vit", "module"])
def test_losses_and_saved_weights_equal_stock(job, tmp_path, kind):
    run = job(kind, gradient_accumulation_steps=2)
    expected = oracle(run, save=tmp_path / "stock")
    assert_same_run(train(run, save=tmp_path / "ours"), expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.parametrize(("kind", "lora"), [("llama", True), ("mixtral", False), ("vit", False), ("module", False)])
def test_resume_repeats_the_unbroken_run(job, tmp_path, kind, lora):
    run = job(kind, lora).saving(tmp_path)
    assert train(run).losses == train(run, resume=str(tmp_path / "checkpoint-2")).losses


class Events(hf.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in filter(lambda name: name.startswith("on_"), dir(hf.TrainerCallback)):
            setattr(
                self, name, lambda args, state, control, name=name, **_: self.seen.append((name, state.global_step))
            )


def test_callbacks_and_predictions_equal_stock(job):
    run = job(eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2, load_best_model_at_end=True)
    outcomes = []
    for stock in (True, False):
        events = Events()
        trainer = run.trainer(stock, callbacks=[events])
        trainer.train()
        outcomes.append((events.seen, trainer.predict(trainer.eval_dataset[:7])))
        forget_earlier_runs()
    (stock_events, stock), (our_events, ours) = outcomes
    assert our_events == stock_events
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], abs=1e-5)
    torch.testing.assert_close(ours.label_ids, stock.label_ids)
    assert ours.predictions.shape == stock.predictions.shape
    labelled = stock.label_ids != -100
    torch.testing.assert_close(ours.predictions[labelled], stock.predictions[labelled], atol=1e-4, rtol=0)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        return outputs.loss + (outputs.logits.square().mean(-1) * inputs["attention_mask"]).mean()


def test_a_users_subclass_works_above_or_below_the_mixin(job):
    class Stock(OwnLoss, hf.Trainer): ...

    class Above(OwnLoss, GaudiTrainer): ...

    class Below(GaudiTrainerMixin, Stock): ...

    expected = oracle(job(), trainer_class=Stock)
    assert_same_run(train(job(), trainer_class=Above), expected)
    assert_same_run(train(job(), trainer_class=Below), expected)


def test_model_init_gets_a_fresh_conversion_for_each_run(job):
    run = job(fp8=True)
    data = run.trainer()
    trainer = GaudiTrainer(
        model_init=lambda: run.model(),
        args=data.args,
        train_dataset=data.train_dataset,
        data_collator=data.data_collator,
    )
    assert trainer.train().training_loss == trainer.train().training_loss == data.train().training_loss


@pytest.mark.sim
def test_summary_and_logs(job, caplog):
    trainer = job(fp8=True).trainer()
    metrics = trainer.train().metrics
    trainer.evaluate()
    (summary,) = [message for message in caplog.messages if "Set-up" in message]
    for part in ("device:", "ranks:     1", "float32 weights", "14 layers converted", "1 head", "sharding:  none"):
        assert part in summary
    assert metrics["train_tokens_per_second"] > 0
    step = trainer.state.log_history[0]
    assert step["tokens_per_second"] > 0
    assert 0 <= step["memory_allocated (GB)"] <= step["max_memory_allocated (GB)"] < step["total_memory_available (GB)"]


class Clock(hf.TrainerCallback):
    """The first step of a run takes 100 s, every other 1 s, and a save 10 s."""

    now, warm = 0.0, False
    time = staticmethod(time.time)

    def perf_counter(self):
        return self.now

    def on_optimizer_step(self, *args, **kwargs):
        self.now, self.warm = self.now + (1 if self.warm else 100), True

    def on_save(self, *args, **kwargs):
        self.now += 10


@pytest.mark.parametrize(
    ("args", "resume", "steps", "seconds"),
    [
        ({"throughput_warmup_steps": 1}, False, 3, 23),
        ({"throughput_warmup_steps": 1, "adjust_throughput": True}, False, 3, 3),
        ({"throughput_warmup_steps": 1, "adjust_throughput": True}, True, 1, 1),
        ({"throughput_warmup_steps": 4}, False, 4, 123),
    ],
)
def test_rates(job, tmp_path, monkeypatch, caplog, args, resume, steps, seconds):
    run = job(
        output_dir=str(tmp_path), save_strategy="steps", save_steps=2, train_sampling_strategy="sequential", **args
    )
    if resume:
        train(run)
    clock = Clock()
    measure_rates_with(clock, monkeypatch)
    trainer = run.trainer(callbacks=[clock])
    metrics = trainer.train(str(tmp_path / "checkpoint-2") if resume else None).metrics
    tokens = sum(len(row["input_ids"]) for row in trainer.train_dataset[24 - 6 * steps : 24])
    assert metrics["train_steps_per_second"] == round(steps / seconds, 3)
    assert metrics["train_samples_per_second"] == round(6 * steps / seconds, 3)
    assert metrics["train_tokens_per_second"] == round(tokens / seconds, 3)
    assert ("include warm-up" in caplog.text) == (steps == 4)


def test_stock_defaults_are_kept():
    ours = {field.name: field.default for field in fields(GaudiTrainingArguments)}
    changed = [field.name for field in fields(hf.TrainingArguments) if ours[field.name] != field.default]
    assert changed == ["torch_compile"] and ours["torch_compile"] is None  # so that False can be told from unset


def test_command_line(tmp_path):
    parser = hf.HfArgumentParser(GaudiTrainingArguments)
    flags = f"--output_dir {tmp_path} --fsdp True --fp8 --use_habana --use_cpu --fp8_config".split()
    (args,) = parser.parse_args_into_dataclasses([*flags, '{"margin": 1}'])
    assert (args.fsdp, args.fp8, args.use_habana, args.device.type) == (True, True, True, "cpu")
    assert parser.parse_args_into_dataclasses(["--fsdp", "False"])[0].fsdp is False
    assert "--fp8" in parser.format_help()


def test_the_arguments_mixin_needs_no_decorator(tmp_path):
    class Combined(GaudiArgumentsMixin, hf.Seq2SeqTrainingArguments): ...

    args = Combined(str(tmp_path), fp8=True, predict_with_generate=True)
    assert (args.output_dir, args.fp8, args.predict_with_generate) == (str(tmp_path), True, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"throughput_warmup_steps": -1}, "throughput_warmup_steps=-1"),
        ({"fsdp": "ful_shard"}, "fsdp='ful_shard'"),
        ({"fsdp": True, "fsdp_config": {"cpu_ofload": True}}, "Did you mean 'cpu_offload'"),
        ({"fsdp": True, "fsdp_config": "missing.json"}, "cannot read 'missing.json'"),
        ({"fp8": True, "fp8_config": {"fp8_format": "E4M3"}}, "HYBRID, E5M2"),
        ({"fp8": True, "fp8_config": {"amax_compute_algo": "most_recent", "amax_history_len": 4}}, "stale"),
    ],
)
def test_bad_arguments_are_named(job, args, message):
    with pytest.raises(ValueError, match=message):
        job(**args).arguments()


@pytest.mark.host
def test_asking_for_a_missing_hpu_names_the_cure(job):
    with pytest.raises(RuntimeError, match=r"no HPU.*use_cpu=True"):
        job(use_habana=True).arguments()


@pytest.mark.host
def test_every_public_name_loads_and_the_package_alone_needs_no_torch():
    assert all(getattr(optimum_gaudi, name).__name__ == name for name in optimum_gaudi.__all__)
    check = "import sys, optimum_gaudi.cli.spawn; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60).returncode == 0


@pytest.mark.parametrize("args", [sim({"fp8": True}), {"torch_compile_backend": "eager"}])
def test_copies_of_a_trained_model_stand_alone(job, tmp_path, args):
    trainer = job(max_steps=2, **args).trainer()
    trainer.train()
    model, tokens = trainer.model, torch.tensor([[5, 6, 7]], device=trainer.args.device)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected, twin = model(tokens).logits, copy.deepcopy(model)
        torch.save(model.cpu(), tmp_path / "model.pt")
        for weight in model.parameters():
            weight.zero_()
        torch.testing.assert_close(twin(tokens).logits, expected)
        torch.testing.assert_close(
            torch.load(tmp_path / "model.pt", weights_only=False)(tokens.cpu()).logits, expected.cpu()
        )


def test_a_trainer_keeps_its_fp8_after_another_has_used_the_model(job, tmp_path):
    first = job(fp8=True, fp8_config={"interval": 1}, max_steps=2).saving(tmp_path).trainer()
    first.train()
    before = fp8_state(tmp_path / "checkpoint-2")
    job(fp8=True, max_steps=1).trainer(model=first.model).train()
    first.train()
    after = fp8_state(tmp_path / "checkpoint-2")
    assert len(after) == 14
    assert [name for name in after if after[name] == before[name]] == []
