import dataclasses
import json
import os

import pytest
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
