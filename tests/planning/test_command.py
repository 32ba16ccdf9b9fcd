"""gaudi-plan, on configs alone."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from optimum_gaudi.cli.plan import main

from .runs import LLAMA_2_70B, WIDE

pytestmark = pytest.mark.host
ROOT = Path(__file__).parents[2]
LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}
SMALLER = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
CONFIGS = {
    "meta-llama/Llama-2-70b-hf": LLAMA_2_70B | {"dtype": "float16"},
    "meta-llama/Llama-3.1-70B": LLAMA_2_70B | LLAMA_3,
    "meta-llama/Llama-3.1-8B": LLAMA_2_70B | LLAMA_3 | SMALLER,
    "small": WIDE | {"max_position_embeddings": 4096},
}
ZERO_3 = ROOT / "examples/configs/llama2_70b_zero3.json"
MLPERF = f"--lora_rank 16 --max_seq_length 8192 --per_device_train_batch_size 1 --deepspeed {ZERO_3} --fp8"


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, settings in CONFIGS.items():
        hf.LlamaConfig(**settings).save_pretrained(folder / name)
    return folder


@pytest.fixture
def plan(configs, capsys):
    """The exit code, and the plan or the message."""

    def run(model, flags="", text=False):
        code = main([str(configs / model), *shlex.split(flags), *["--json"] * (not text)])
        printed = capsys.readouterr()
        return code, printed.err if code == 2 else printed.out if text else json.loads(printed.out)

    return run


@pytest.mark.slow
def test_llama_2_70b_on_8_gaudi2(plan):
    model, node = "meta-llama/Llama-2-70b-hf", "--world_size 8 --bf16 --activation_checkpointing"
    code, full = plan(model, f"{node} --fsdp True --per_device_train_batch_size 1")
    at_rest = sum(full["memory"][part] for part in ("weights", "gradients", "optimizer"))
    assert code == 1 and at_rest > 8 * 68.9e9 * 2 / 8 * 0.99 and full["advice"] == "--lora_rank 16"
    code, lora = plan(model, f"{node} {MLPERF}")
    assert code == 0 and lora["recomputed_blocks"] == 80
    assert lora["memory"]["weights"] == pytest.approx(68.98e9 * 2 / 8, rel=0.01)
    assert plan(model, f"--world_size 8 --bf16 {MLPERF}")[0] == 1


@pytest.mark.slow
def test_a_70b_model_takes_little_memory_and_no_vendor_package(configs):
    script = "import sys; sys.modules.update(deepspeed=None); from optimum_gaudi.cli.plan import main; sys.exit(main())"
    flags = f"--world_size 8 --bf16 --activation_checkpointing {MLPERF}".split()
    report = "import atexit, resource; atexit.register(lambda: print(resource.getrusage(0).ru_maxrss)); "
    command = [sys.executable, "-c", report + script, configs / "meta-llama/Llama-2-70b-hf", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) * 1024 < 2 * 2**30


@pytest.mark.slow
def test_the_recipes_quote_their_plans(plan):
    text = (ROOT / "examples/configs/README.md").read_text().replace("\\\n", " ")
    quoted = re.findall(r"gaudi-plan (\S+) ([^\n]*)\n```\n+```text\n(.*?)```", text, re.DOTALL)
    assert len(quoted) == text.count("gaudi-spawn --world_size") == 4
    for model, flags, lines in quoted:
        code, printed = plan(model, flags.replace("examples/", f"{ROOT}/examples/"), text=True)
        assert code == 0 and lines in printed


@pytest.mark.parametrize(
    ("flags", "cheapest"),
    [
        ("--card 32MiB", "--per_device_train_batch_size 2 --gradient_accumulation_steps 4"),
        ("--card 10MiB --per_device_train_batch_size 1", "--memory_budget 9MiB"),
        pytest.param(
            "--card 4MiB --world_size 4 --max_seq_length 8 --per_device_train_batch_size 1",
            "--fsdp True",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_advice_can_be_pasted(plan, flags, cheapest):
    code, tight = plan("small", flags)
    assert code == 1 and tight["memory"]["total"] > tight["card_bytes"] and cheapest in tight["advice"]
    assert plan("small", f"{flags} {tight['advice']}")[0] == 0


def test_the_largest_batch_and_length_fit_and_little_more_does(plan):
    flags = "--card 100MiB --per_device_train_batch_size 2"
    code, roomy = plan("small", flags)
    batch, length = roomy["largest"].values()
    sizes = [f"--per_device_train_batch_size {batch + more}" for more in (0, 1)]
    sizes += [f"--max_seq_length {length + more}" for more in (0, 128)]
    assert [code, *(plan("small", f"{flags} {size}")[0] for size in sizes)] == [0, 0, 1, 0, 1]


def test_the_text_has_every_part(plan):
    _, text = plan("small", "--card 1MiB --world_size 2 --fsdp True --max_seq_length 64", text=True)
    parts = ("weights", "gradients", "optimizer", "activations", "logits", "gathered blocks", "margin")
    assert all(f"  {part}  " in text for part in parts)
    assert all(words in text for words in ("does not fit", "Host memory", "Disk", "per step", "workspace"))


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("absent", "", "config of .*absent.* cannot be read"),
        ("small", "--card gaudi4", "--card gaudi4 is no card.*gaudi2 or gaudi3"),
        ("small", "--card 80", "a size with its unit"),
        ("small", "--fp9", "--fp9 is no flag.*Did you mean '--fp8'"),
        ("small", "--world_size 0", "--world_size=0 is out of range"),
        ("small", "--world_size many", "invalid int value: 'many'"),
        ("small", "--per_device_train_batch_size 0", "out of range"),
        ("small", "--world_size 3 --context_parallel_size 2", "does not divide"),
        ("small", "--world_size 2 --tensor_parallel_size 2", "works on top of FSDP"),
        ("small", f"--fsdp True --deepspeed {ZERO_3}", "both set"),
        ("small", "--deepspeed absent.json", "cannot read 'absent.json'"),
        ("small", "--fp8_frozen_weights", "found no frozen matrix"),
        ("small", "--lora_rank 4 --lora_target_modules absent", "LoRA cannot be added"),
        ("small", "--lora_dropout 0.1", "no effect without --lora_rank"),
        ("small", "--max_seq_length 99999999999", "more than the 16,777,216 that can be planned"),
        ("small", "--memory_budget 200GiB", "more than the device's 96.0 GiB"),
    ],
)
def test_a_bad_option_is_one_message(plan, model, flags, message):
    code, printed = plan(model, flags)
    assert code == 2 and re.search(message, printed) and len(printed.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bert", "vit", "llava", "whisper", "gpt_oss"])
def test_other_kinds_of_model(job, plan, kind):
    flags = "--max_seq_length 16 --bf16 --card 1MiB"
    kept, recomputed = (plan(job(kind).folder, f"{flags} {more}")[1] for more in ("", "--gradient_checkpointing"))
    assert kept["memory"]["total"] >= recomputed["memory"]["total"] > 0 and recomputed["recomputed_blocks"] > 0


def test_a_length_beyond_the_learned_positions_is_refused(job, plan):
    code, printed = plan(job("gpt2").folder, "--max_seq_length 4096")
    assert code == 2 and "an embedding has 1,024 rows" in printed


@pytest.mark.slow
def test_lora_is_advised_where_peft_has_no_layers_of_its_own_choice(configs, plan):
    hf.MixtralConfig().save_pretrained(configs / "mixtral")
    flags = "--world_size 8 --fsdp True --bf16 --card 64GiB"
    code, full = plan("mixtral", flags)
    assert code == 1 and "--lora_rank" in full["advice"] and plan("mixtral", f"{flags} {full['advice']}")[0] == 0
