import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainingArguments
from optimum_gaudi.settings.old_flags import FLAGS

from ..support.layouts import layout
from ..support.ranks import on_ranks
from ..support.runs import assert_same_run, oracle, train

TRANSLATED = [
    ({"warmup_ratio": 0.03}, "warmup_steps", 0.03),
    ({"evaluation_strategy": "epoch"}, "eval_strategy", "epoch"),
    ({"group_by_length": True}, "train_sampling_strategy", "group_by_length"),
    ({"per_gpu_train_batch_size": 3}, "per_device_train_batch_size", 3),
    ({"per_gpu_eval_batch_size": 3}, "per_device_eval_batch_size", 3),
    ({"no_cuda": True}, "use_cpu", True),
    ({"adafactor": True}, "optim", "adafactor"),
    ({"torchdynamo": "eager"}, "torch_compile_backend", "eager"),
    ({"use_hpu_graphs": True, "use_cpu": True}, "use_hpu_graphs_for_inference", True),
    ({"include_inputs_for_metrics": True}, "include_for_metrics", ["inputs"]),
    ({"push_to_hub_model_id": "name", "push_to_hub_organization": "team"}, "hub_model_id", "team/name"),
    ({"push_to_hub_token": "token"}, "hub_token", "token"),
]


def parse(settings):
    words = [f"--{name}={value}" for name, value in settings.items()]
    return hf.HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(words)[0]


@pytest.mark.host
@pytest.mark.parametrize(("old", "new", "value"), TRANSLATED)
def test_as_flags_and_as_keywords(old, new, value):
    args = GaudiTrainingArguments(**old)
    assert getattr(parse(old), new) == getattr(args, new) == getattr(dataclasses.replace(args), new) == value


def test_the_other_effects():
    assert GaudiTrainingArguments(warmup_ratio=0.03).get_warmup_steps(100) == 3
    assert GaudiTrainingArguments(warmup_ratio=1.0).get_warmup_steps(100) == 100
    assert GaudiTrainingArguments(warmup_ratio=0.5, warmup_steps=7).get_warmup_steps(100) == 7
    args = GaudiTrainingArguments(logging_dir="logs", ray_scope="all", fsdp=True, fsdp_min_num_params=9)
    assert (os.environ["TENSORBOARD_LOGGING_DIR"], os.environ["RAY_SCOPE"]) == ("logs", "all")
    assert args.fsdp_config["min_num_params"] == 9


@pytest.mark.host
def test_each_unneeded_flag_gets_one_line(caplog):
    values = {"past_index": -1, "mp_parameters": "", "distribution_strategy": "fast_ddp"}
    unneeded = {flag.name: values.get(flag.name, flag.kind(1)) for flag in FLAGS if flag.apply is None}
    GaudiTrainingArguments(**unneeded)
    assert [message.split()[1] for message in caplog.messages if "has no effect" in message] == list(unneeded)


@pytest.mark.parametrize(
    ("old", "message"),
    [
        ({"save_safetensors": False}, "always saved as safetensors"),
        ({"warmup_ratio": 30}, "not a share"),
        ({"evaluation_strategy": "epoch", "eval_strategy": "steps"}, "old form of eval_strategy"),
        ({"distribution_strategy": "zero"}, "distribution_strategy='zero'"),
    ],
)
def test_refusals(old, message):
    with pytest.raises(ValueError, match=message):
        GaudiTrainingArguments(**old)


FIXED = {"no_cuda", "torchdynamo", "use_hpu_graphs"}


@pytest.mark.host
@pytest.mark.parametrize(("old", "new", "value"), [case for case in TRANSLATED if not case[0].keys() & FIXED])
def test_set_after_construction(old, new, value):
    args = GaudiTrainingArguments()
    for name, given in old.items():
        setattr(args, name, given)
    assert getattr(args, new) == getattr(dataclasses.replace(args), new) == value


@pytest.mark.host
def test_the_latest_assignment_wins():
    args = GaudiTrainingArguments(warmup_ratio=0.1, group_by_length=True, per_device_train_batch_size=2)
    args.warmup_ratio, args.group_by_length, args.per_gpu_train_batch_size = 0.5, False, 3
    assert (args.get_warmup_steps(100), args.train_sampling_strategy, args.train_batch_size) == (50, "random", 3)
    args.warmup_ratio = 0.0
    assert args.get_warmup_steps(100) == 0


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("no_cuda", True, "too late"),
        ("torchdynamo", "eager", "too late"),
        ("use_hpu_graphs", True, "too late"),
        ("tpu_metrics_debug", True, "too late"),
        ("fsdp_min_num_params", 9, "too late"),
        ("include_inputs_for_metrics", False, "too late"),
        ("save_safetensors", False, "cannot be used"),
        ("warmup_ratio", 30, "is not a share"),
    ],
)
def test_a_refused_assignment_changes_nothing(name, value, message):
    args = GaudiTrainingArguments(include_inputs_for_metrics=True)
    before = args.to_dict()
    with pytest.raises(ValueError, match=f"{name}={value!r} .*{message}"):
        setattr(args, name, value)
    assert args.to_dict() == before


@pytest.mark.host
def test_stored_arguments_open_and_follow_assignments(caplog):
    stored = Path(__file__).parents[1] / "checkpoints/released/ddp/checkpoint-3/training_args.bin"
    args = torch.load(stored, weights_only=False)
    args.warmup_steps = 0
    args.warmup_ratio, args.overwrite_output_dir, args.no_cuda = 0.5, True, False
    assert args.get_warmup_steps(100) == 50
    assert "overwrite_output_dir has no effect" in caplog.text


@pytest.mark.host
@pytest.mark.parametrize("plain", [False, True], ids=["our arguments", "stock's arguments"])
def test_a_search_over_an_old_flag(job, plain):
    pytest.importorskip("optuna")
    run, ratios, rates = job("module", max_steps=4, learning_rate=1.0), iter([0.25, 0.5]), []

    class Rates(hf.TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **kwargs):
            if state.global_step == 1:
                rates.append(lr_scheduler.get_last_lr()[0])

    trainer = run.trainer(args=run.arguments(stock=plain), callbacks=[Rates()])
    trainer.model_init = lambda: run.model()
    trainer.hyperparameter_search(lambda trial: {"warmup_ratio": next(ratios)}, n_trials=2, backend="optuna")
    assert rates == [1.0, 0.5]


def test_an_fsdp_file_of_optimum_habana(job, tmp_path):
    prefixed = {
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "backward_prefetch": "BACKWARD_PRE",
        "forward_prefetch": False,
        "offload_params": False,
        "sharding_strategy": 1,
        "state_dict_type": "FULL_STATE_DICT",
        "sync_module_states": True,
        "use_orig_params": True,
        "activation_checkpointing": False,
        "cpu_ram_efficient_loading": True,
    }
    settings = {f"fsdp_{key}": value for key, value in prefixed.items()}
    (tmp_path / "fsdp.json").write_text(
        json.dumps(settings | {"transformer_layer_cls_to_wrap": "GaudiLlamaDecoderLayer"})
    )
    for result in on_ranks(2, train, job(lora=True, fsdp="auto_wrap", fsdp_config=str(tmp_path / "fsdp.json"))):
        assert_same_run(result, oracle(job(lora=True)))
        assert result.local_share < 0.65


def test_a_deepspeed_file_of_optimum_habana(job, tmp_path):
    settings = layout("zero2")[1]["deepspeed"] | {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "steps_per_print": "auto",
        "timers": {"throughput": {"enabled": True, "synchronized": False}},
        "optimizer": {"type": "adam", "params": {"torch_adam": "torch_impl", "adam_w_mode": True, "lr": "auto"}},
    }
    (tmp_path / "zero.json").write_text(json.dumps(settings))
    losses = on_ranks(2, train, job(deepspeed=str(tmp_path / "zero.json")))[0].losses
    assert losses == pytest.approx(oracle(job()).losses, abs=0.05)
