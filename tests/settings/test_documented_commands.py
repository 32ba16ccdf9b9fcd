"""optimum-habana's commands train on the simulated HPU, with tiny stand-ins for what they name.

DOCUMENTED_COMMANDS names a JSON list of commands. Each has `script`, `launcher`, `training_args`, `script_args` and
`env`. Without it, only the samples run.
"""

import json
import math
import multiprocessing
import os
import runpy
import shlex
import shutil
import sys
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch

from optimum_gaudi.cli import cards, spawn

from ..support.ranks import on_ranks
from . import stand_ins

pytestmark = pytest.mark.simulator
EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 2
BRIEF = f"--max_steps {STEPS} --per_device_train_batch_size 2 --logging_nan_inf_filter False"
SHORT_SEQUENCES = "--max_source_length 64 --max_target_length 6"
SMALLER = {
    "run_lora_clm.py": "--max_seq_length 96",
    "run_qa.py": "--max_seq_length 48 --doc_stride 8",
    "run_summarization.py": SHORT_SEQUENCES,
    "run_translation.py": SHORT_SEQUENCES,
}


def sample(script, flags, launcher="", lazy=True):
    shared = "--use_habana --do_train --do_eval --output_dir out --throughput_warmup_steps 1"
    command = {"script": script, "launcher": launcher.split(), "env": {"PT_HPU_LAZY_MODE": str(int(lazy))}}
    return pytest.param(command | {"training_args": shared.split(), "script_args": shlex.split(flags)}, id=script)


SAMPLES = [
    sample(
        "run_clm.py",
        "--model_name_or_path gpt2 --dataset_name books --dataset_config plain --gaudi_config_name Habana/gpt2 "
        "--use_lazy_mode --use_hpu_graphs_for_inference --gradient_checkpointing --use_cache False",
    ),
    sample(
        "run_glue.py",
        "--model_name_or_path bert-base-cased --task_name rte --deepspeed ds_zero2.json --use_lazy_mode --sdp_on_bf16",
        launcher="--use_deepspeed --world_size 4",
    ),
    sample(
        "run_lora_clm.py",
        "--model_name_or_path meta-llama/Llama-2-7b-hf --dataset_name tatsu-lab/alpaca --dataset_concatenation "
        "--validation_split_percentage 10 --fsdp auto_wrap --fsdp_config fsdp.json --bf16 True --fp8 True "
        "--warmup_ratio 0.1 --use_lazy_mode False --attn_implementation gaudi_fused_sdpa --low_cpu_mem_usage",
        launcher="--world_size 4 --use_mpi",
        lazy=False,
    ),
    sample(
        "run_summarization.py",
        "--model_name_or_path t5-base --train_file news --validation_file more_news --source_prefix 'summarize: ' "
        "--predict_with_generate --overwrite_output_dir --evaluation_strategy epoch --use_lazy_mode --bf16",
    ),
]


def documented():
    if not (path := os.environ.get("DOCUMENTED_COMMANDS")):
        reason = "DOCUMENTED_COMMANDS does not name a file of commands"
        return [pytest.param(None, marks=[pytest.mark.slow, pytest.mark.skip(reason=reason)], id="documented")]
    commands = enumerate(json.loads(Path(path).read_text()), 1)
    return [pytest.param(each, marks=pytest.mark.slow, id=f"{number}-{each['script']}") for number, each in commands]


COMMANDS = pytest.mark.parametrize("command", [*SAMPLES, *documented()])


def value(flags, *names):
    return next((flags[flags.index(name) + 1] for name in names if name in flags), None)


def lay_out(command, root):
    """Create what the command names, and return its flags with the sizes cut down."""
    script, flags = command["script"], [*command["script_args"], *command["training_args"]]

    def path(*names):
        name = value(flags, *names)
        assert name is None or Path(name).resolve().is_relative_to(root.resolve()), f"{name} is outside the test"
        return name

    path("--output_dir")
    model = path("--model_name_or_path", "--tokenizer_name")
    stand_ins.save_model(model, model)
    if task := value(flags, "--task_name"):
        stand_ins.save_data_set(script, "nyu-mll/glue", task)
    if name := path("--dataset_name"):
        config_name = value(flags, "--dataset_config_name", "--dataset_config")
        if config_name and '"' in config_name:  # the launcher's warning asks for this
            config_name = config_name.strip('"')
            flags += ["--dataset_config_name", config_name]
        stand_ins.save_data_set(script, name, config_name)
    for split, count in (("train", stand_ins.ROWS), ("validation", 4)):
        if f"--{split}_file" in flags:  # the placeholders have no extension
            stand_ins.save_data_file(script, f"{split}.jsonl", count)
            flags += [f"--{split}_file", f"{split}.jsonl"]
    if name := path("--train_dir"):
        stand_ins.save_images(name)
    if name := path("--deepspeed"):
        stand_ins.save_json(name, stand_ins.deepspeed_config(name))
    if name := path("--fsdp_config"):
        stand_ins.save_json(name, stand_ins.FSDP_CONFIG)
    if name := path("--gaudi_config_name", "--gaudi_config"):
        stand_ins.save_json(Path(name, "gaudi_config.json"), stand_ins.GAUDI_CONFIG)
    if any(flag.startswith("--config_overrides") for flag in flags):
        flags += ["--config_overrides", ",".join(f"{key}={size}" for key, size in stand_ins.GPT.items())]
    return [*flags, *BRIEF.split(), *SMALLER.get(script, "").split()]


def run_script(command, flags, folder):
    """Runs on each rank. Returns how many tensors went to the device."""
    import hpusim

    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # or data loader workers would import everything anew
    if not command["launcher"]:
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
    os.environ |= command["env"] | {"METRICS_DIR": str(folder)}
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    datasets.disable_progress_bars()
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [command["script"], *flags]
    with hpusim.lazy_mode(command["env"].get("PT_HPU_LAZY_MODE") == "1"), hpusim.record() as events:
        runpy.run_path(str(EXAMPLES / command["script"]), run_name="__main__")
    return sum(event.kind == "h2d" for event in events)


@COMMANDS
def test_the_command_trains(command, tmp_path):
    workplace = tmp_path / "examples" / "task"  # some commands name files two levels up
    workplace.mkdir(parents=True)
    with chdir(workplace):  # not for longer: the ranks' server finds its imports from the current folder
        flags = lay_out(command, tmp_path)
    if "--deepspeed" in flags and not find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    ranks = int(value(flags, "--context_parallel_size") or (2 if command["launcher"] else 1))

    assert all(on_ranks(ranks, run_script, command, flags, workplace))
    out = workplace / value(flags, "--output_dir")
    results = json.loads((out / "all_results.json").read_text())
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == STEPS
    assert 0 < results["train_loss"] < math.inf
    assert "--do_eval" not in flags or 0 < results["eval_loss"] < math.inf
    assert list(out.glob("*.safetensors"))


@COMMANDS
def test_the_launcher_takes_the_flags(command, tmp_path, capsys, monkeypatch):
    launcher, flags = command["launcher"], [*command["script_args"], *command["training_args"]]
    starter = "mpirun" if "--use_mpi" in launcher else "deepspeed" if "--use_deepspeed" in launcher else "torch"
    if not (shutil.which(starter) if starter == "mpirun" else find_spec(starter)):
        pytest.skip(f"{starter} is not installed")
    if hostfile := value(launcher, "--hostfile"):
        (tmp_path / "hosts").write_text("localhost slots=8\n")
        launcher = [str(tmp_path / "hosts") if flag == hostfile else flag for flag in launcher]
    monkeypatch.delenv("HABANA_VISIBLE_MODULES")  # a dry run takes no card, so it may count pytest's too
    monkeypatch.setattr(cards, "_count_cards", torch.hpu.device_count)  # spares a new process that imports torch

    assert spawn.main(["--dry_run", *launcher, str(EXAMPLES / command["script"]), *flags]) == 0
    printed = capsys.readouterr()
    assert f"# Ranks: {8 if hostfile else value(launcher, '--world_size') or 1} on " in printed.out
    assert starter in printed.out
    assert ("quote it once" in printed.err) == any(flag.startswith('"') for flag in flags)
