"""What a script finds when it looks at, or calls, a model that a layout has cut up."""

import copy
import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainer

from ..support.layouts import layout
from ..support.models import examples
from ..support.observe import messages
from ..support.ranks import on_ranks
from ..support.runs import assert_same_files, assert_same_run, oracle, train

pytestmark = pytest.mark.slow
FSDP = ["fsdp1", "fsdp2"]


def _subclass(mixin, stock):
    return type("Subclass", (mixin, hf.Trainer if stock else GaudiTrainer), {})


def _train_with(job, mixin, save, stock=False):
    return train(job, stock, save=save, trainer_class=_subclass(mixin, stock))


def _compare(on_layout, name, function, run, tmp_path, *args):
    expected = function(run, *args, tmp_path / "stock", stock=True)
    for result in on_layout(name, function, run, *args, tmp_path / "ours", deadline=90):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)


class DecaysMatrices:
    def get_decay_parameter_names(self, model):
        return [name for name, weight in model.named_parameters() if weight.ndim >= 2]


class GroupsBySizeAndName:
    def create_optimizer(self, model=None):
        def rate(name, weight):
            return 1e-2 if name.startswith("model.layers.0.mlp") else 1e-3 if weight.numel() > 1000 else 4e-3

        groups = {}
        for name, weight in self.model.named_parameters():
            groups.setdefault((rate(name, weight), 0.5 * (len(weight.shape) - 1)), []).append(weight)
        groups = [{"params": weights, "lr": lr, "weight_decay": decay} for (lr, decay), weights in groups.items()]
        self.optimizer = torch.optim.AdamW(groups, eps=1e-6)
        return self.optimizer


@pytest.mark.parametrize("name", [*FSDP, "zero3"])
@pytest.mark.parametrize("mixin", [DecaysMatrices, GroupsBySizeAndName])
def test_rules_for_the_optimizer_see_true_shapes_and_names(job, on_layout, tmp_path, name, mixin):
    _compare(on_layout, name, _train_with, job(weight_decay=2.0), tmp_path, mixin)


class LooksAfterBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        with torch.no_grad():
            self.model(**self._prepare_inputs(inputs))
        return loss


@pytest.mark.parametrize("name", FSDP)
@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op"])
def test_a_pass_between_backward_and_update_leaves_no_stale_weights(job, on_layout, tmp_path, name, strategy):
    run = job()
    expected = _train_with(run, LooksAfterBackward, tmp_path / "stock", stock=True)
    for result in on_layout(name, _train_with, run.but(fsdp=strategy), LooksAfterBackward, tmp_path / "ours"):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


class CallsTheParts:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        embedded = self.model.get_input_embeddings()(inputs["input_ids"])
        hidden = self.model.model(inputs_embeds=embedded, attention_mask=inputs["attention_mask"])[0]
        self.model_accepts_loss_kwargs = False
        return self.model.lm_head(hidden[:, 1]).square().mean()


class PassesEmbeddings:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.model_accepts_loss_kwargs = False
        return model(inputs_embeds=self.model.get_input_embeddings()(inputs["input_ids"])).logits[:, 1].square().mean()


@pytest.mark.parametrize("mixin", [CallsTheParts, PassesEmbeddings])
@pytest.mark.parametrize(
    ("name", "args"),
    [("ddp", {}), ("fsdp2", {}), ("fsdp2", {"fsdp_config": {"auto_wrap_policy": "NO_WRAP"}}), ("tp", {})],
)
def test_a_loss_may_call_the_parts_of_the_model(job, on_layout, tmp_path, name, args, mixin):
    expected = _train_with(job("untied"), mixin, tmp_path / "stock", stock=True)
    for result in on_layout(name, _train_with, job("untied", **args), mixin, tmp_path / "ours", deadline=90):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock")


class ComparesWithAnotherAdapter:
    """As DPO does, between the forward and the backward pass."""

    def __init__(self, model, **keywords):
        model.add_adapter("reference", model.peft_config["default"])
        super().__init__(model=model, **keywords)

    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        self.model.set_adapter("reference")
        with torch.no_grad():
            self.model(**inputs)
        self.model.set_adapter("default")
        return loss


@pytest.mark.parametrize("name", FSDP)
def test_a_loss_may_switch_adapters(job, on_layout, tmp_path, name):
    run = job(lora=True, activation_checkpointing=True)
    _compare(on_layout, name, _train_with, run, tmp_path, ComparesWithAnotherAdapter)


def _train_again(job, first):
    trainer = job.trainer()
    getattr(trainer, first)()
    with pytest.raises(ValueError) as error:
        trainer.train()
    return str(error.value)


@pytest.mark.parametrize(("name", "first"), [("zero2", "train"), ("zero3", "evaluate")])
def test_a_second_run_of_one_deepspeed_engine_is_refused(job, name, first):
    count, settings = layout(name)
    assert all("eval_on_start" in message for message in on_ranks(count, _train_again, job(**settings), first))


class Penalizes:
    def compute_loss(self, model, inputs, **keywords):
        return super().compute_loss(model, inputs, **keywords) + sum(w.square().sum() for w in model.parameters())


def _refusal(job, mixin):
    with pytest.raises(ValueError, match="FSDP1 holds only a flat piece") as error:
        _train_with(job, mixin, None)
    return str(error.value)


@pytest.mark.parametrize(("mixin", "cure"), [(CallsTheParts, "FSDP2"), (Penalizes, "DDP")])
def test_fsdp1_refuses_to_compute_from_flat_pieces(job, on_layout, mixin, cure):
    assert all(cure in message for message in on_layout("fsdp1", _refusal, job(), mixin, deadline=60))


def _best_and_last_loss(job):
    trainer = job.trainer()
    trainer.train()
    last = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    return trainer.state.best_metric, last, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("name", "args"), [("fsdp1", {}), ("fsdp1", {"fsdp": "shard_grad_op"}), ("fsdp2", {}), ("zero3", {})]
)
def test_the_best_model_is_the_one_in_use_afterwards(job, on_layout, tmp_path, name, args):
    """The highest loss counts as best here, so the best checkpoint is the first."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    run = job(eval_strategy="steps", eval_steps=2, learning_rate=2e-2, **best, **args).saving(tmp_path)
    for recorded, last, now in on_layout(name, _best_and_last_loss, run):
        assert abs(recorded - last) > 1e-2 and now == pytest.approx(recorded, abs=1e-5)


def _copy_refusals(job):
    trainer, found = job.but(max_steps=1).trainer(), []
    trainer.train()
    for module in (trainer.model, trainer.model.model.layers[0], trainer.model_wrapped):
        with pytest.raises(ValueError, match="deepcopy") as error:
            copy.deepcopy(module)
        found.append(str(error.value))
    return found


@pytest.mark.parametrize(("name", "word"), [("fsdp1", "FSDP"), ("fsdp2", "FSDP"), ("zero3", "ZeRO-3")])
def test_a_deep_copy_of_pieces_is_refused(job, on_layout, name, word):
    for found in on_layout(name, _copy_refusals, job()):
        assert all(word in message and "DDP" in message for message in found)


@pytest.mark.parametrize("name", FSDP)
def test_label_smoothing_still_knows_a_causal_model(job, on_layout, name):
    run = job(label_smoothing_factor=0.1)
    for result in on_layout(name, train, run):
        assert_same_run(result, oracle(run))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("name", [*FSDP, "zero3"])
def test_a_model_with_its_own_code_is_saved_with_it(job, on_layout, tmp_path, name):
    base = shutil.copytree(job().folder, tmp_path / "base")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (base / "config.json").write_text(json.dumps(config))
    (base / "own.py").write_text(OWN_CODE)
    run = replace(job(), folder=str(base), loading={"trust_remote_code": True})
    for result in on_layout(name, train, run, save=tmp_path / "ours"):
        assert_same_run(result, oracle(job()))
    saved = json.loads((tmp_path / "ours/config.json").read_text())
    assert (saved["auto_map"], saved["architectures"]) == (classes, ["Own"])
    assert [path.name for path in (tmp_path / "ours").glob("*.py")] == ["own.py"]


def _train_setting_the_plugin(job):
    from peft.utils.other import fsdp_auto_wrap_policy

    before, trainer = {key for key in os.environ if "FSDP" in key}, job.trainer()
    plugin = trainer.accelerator.state.fsdp_plugin
    plugin.auto_wrap_policy = fsdp_auto_wrap_policy(trainer.model)
    with messages() as said:
        loss = trainer.train().training_loss
    assert {key for key in os.environ if "FSDP" in key} == before
    return plugin.fsdp_version, loss, [text for text in said if "fsdp_plugin" in text]


@pytest.mark.parametrize(("name", "version"), [("fsdp1", 1), ("fsdp2", 2), ("one", 2)])
def test_a_script_may_set_accelerates_plugin(job, on_layout, name, version):
    run = job(lora=True)
    found, loss, (warning,) = on_layout(name, _train_setting_the_plugin, run.but(fsdp=True))[0]
    assert found == version and "auto_wrap_policy" in warning and "no effect" in warning
    assert loss == pytest.approx(sum(oracle(run).losses) / 4, abs=1e-5)


def _generate(job, stock=False):
    trainer = job.trainer(stock)
    return torch.as_tensor(trainer.predict(examples(job.task)[:6]).predictions)


@pytest.mark.parametrize("name", FSDP)
@pytest.mark.parametrize(("kind", "lora"), [("whisper", False), ("whisper", True), ("t5", False)])
def test_generation_with_bf16(job, on_layout, name, kind, lora):
    run = job(kind, lora, bf16=True, predict_with_generate=True, generation_max_length=3)
    for tokens in on_layout(name, _generate, run):
        torch.testing.assert_close(tokens, _generate(run, stock=True))


@pytest.mark.parametrize("args", [{"fsdp": "shard_grad_op"}, {"activation_checkpointing": True}])
def test_lora_on_fused_experts_under_fsdp1(job, on_layout, tmp_path, args):
    run = job("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]})
    expected = oracle(run, save=tmp_path / "stock")
    for result in on_layout("fsdp1", train, run.but(**args), save=tmp_path / "ours"):
        assert_same_run(result, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "stock", run.weights_file)
