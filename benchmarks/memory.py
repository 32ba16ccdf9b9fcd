"""Compares gaudi-plan with the peak that the simulated HPU measures, and checks what memory_budget keeps and saves.

    python benchmarks/memory.py

The models are small and random. Exits with 1 if a figure is beyond its bound.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from capacity import Gathers
from peft import LoraConfig, get_peft_model

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, from_pretrained
from optimum_gaudi.cli import plan

ROOT = Path(__file__).parents[1]
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 2048}
EXPERTS = SIZES | {"intermediate_size": 256, "num_local_experts": 4, "num_hidden_layers": 6}
MODELS = {
    "llama": hf.LlamaConfig(**SIZES),
    "qwen3": hf.Qwen3Config(**SIZES | {"vocab_size": 16384}, head_dim=32, tie_word_embeddings=True),
    "gemma2": hf.Gemma2Config(**SIZES, head_dim=32, sliding_window=128),
    "gpt2": hf.GPT2Config(n_embd=256, n_layer=6, n_head=8, vocab_size=2048),
    "mixtral": hf.MixtralConfig(**EXPERTS),
    "gpt_oss": hf.GptOssConfig(**EXPERTS, head_dim=32, num_experts_per_tok=2),
}
ZERO = {"bf16": {"enabled": "auto"}, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
BUCKETS = dict.fromkeys(
    ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
)
SMALL_WINDOW = dict.fromkeys(["stage3_max_reuse_distance", "stage3_max_live_parameters"], 2e6)  # as 1e9 is for 3B
FILES = {
    "zero2": ZERO | {"zero_optimization": {"stage": 2, "allgather_bucket_size": 1e6, "reduce_bucket_size": "auto"}},
    "zero3": ZERO | {"zero_optimization": {"stage": 3} | BUCKETS | SMALL_WINDOW},
    "fsdp1": {"version": 1},
}
WORDS = {
    "lora": "--lora_rank 8 --lora_target_modules q_proj v_proj",
    "lora-all": "--lora_rank 8 --lora_target_modules all-linear",
    "recompute": "--activation_checkpointing True",
    "accumulate": "--gradient_accumulation_steps 2",
    "fsdp1": "--fsdp True --fsdp_config {}/fsdp1.json",
    "fsdp2": "--fsdp True",
    "zero2": "--deepspeed {}/zero2.json",
    "zero3": "--deepspeed {}/zero3.json",
    "fp8": "--fp8 True",
    "fp8-weights": "--fp8_frozen_weights True",
    "context": "--context_parallel_size 2 --per_device_train_batch_size 1 --max_seq_length 1024",
    "tensor": "--tensor_parallel_size 2",
    "logits": "--chunked_loss False",
    "fp32": "--bf16 False",
    "compiled": "--torch_compile True",
    "full": "",
    "ddp": "",
}
COMMON = "--bf16 True --per_device_train_batch_size 2 --max_seq_length 256 --torch_compile False"
SETUPS = [
    "llama full",
    "llama full recompute",
    "llama full fp32",
    "llama lora",
    "llama lora-all recompute",
    "llama lora compiled",
    "llama full compiled",
    "llama full fp8",
    "llama lora fp8 accumulate",
    "llama lora fp8-weights",
    "qwen3 full logits",
    "qwen3 lora recompute",
    "gemma2 lora",
    "gpt2 full",
    "mixtral full",
    "mixtral lora recompute",
    "mixtral full fp8",
    "gpt_oss lora",
    "llama full ddp accumulate",
    "llama lora ddp",
    "llama full fsdp2",
    "llama full fsdp2 recompute",
    "llama lora fsdp2 recompute",
    "llama full fsdp1 recompute",
    "llama lora-all fsdp1",
    "llama lora fsdp1 fp8 recompute",
    "llama lora fsdp2 fp8 fp8-weights",
    "mixtral full fsdp2 recompute",
    "llama lora ddp context",
    "llama full fsdp2 context recompute",
    "llama full fsdp2 tensor",
    "llama full zero2",
    "llama full zero3",
    "llama full zero3 recompute accumulate",
    "llama lora zero3 fp8 recompute",
    "mixtral lora zero3",
]
BUDGETED = ["llama full", "llama lora", "llama lora fp8", "mixtral lora", "llama lora fsdp1", "llama lora fsdp2"]
BUDGETED += ["llama full fsdp2", "llama lora ddp context", "llama lora zero3", "llama lora compiled"]


def launch_of(setup: str) -> tuple[int, str]:
    """The ranks, and a name for the launch. DeepSpeed changes a process for good."""
    several = {"ddp", "fsdp1", "fsdp2", "zero2", "zero3"} & set(setup.split())
    if "memory_budget" in setup and several & {"fsdp1", "zero3"}:
        return 2, setup  # these two never free a model, and the next run's budget would count it
    return 1 + bool(several), next((word for word in several if "zero" in word), "")


def flags(setup: str, folder: Path) -> list[str]:
    model, *words = setup.split()
    text = " ".join([COMMON, *(WORDS.get(word, word).format(folder) for word in words)])
    return [str(folder / model), *text.split()]


def planned(setup: str, folder: Path) -> int:
    with redirect_stdout(StringIO()) as printed:
        plan.main([*flags(setup, folder), f"--world_size={launch_of(setup)[0]}", "--json", "--card=1GiB"])
    return json.loads(printed.getvalue())["memory"]["total"]


def trainer_for(setup: str, folder: Path, steps: int = 3, **keywords: object) -> GaudiTrainer:
    parser = hf.HfArgumentParser(GaudiTrainingArguments)
    parser.add_argument("model")
    parser.add_argument("--max_seq_length", type=int)
    parser.add_argument("--lora_rank", type=int)
    parser.add_argument("--lora_target_modules", nargs="+")
    fixed = f"--output_dir {folder}/out --max_steps {steps} --save_strategy no --disable_tqdm True"
    args, own = parser.parse_args_into_dataclasses([*flags(setup, folder), *fixed.split()])
    dtype = torch.bfloat16 if own.lora_rank and args.bf16 else torch.float32
    model = from_pretrained(hf.AutoModelForCausalLM, own.model, dtype=dtype)
    torch.manual_seed(0)
    if own.lora_rank:
        names = own.lora_target_modules
        targets = names[0] if len(names) == 1 else names
        model = get_peft_model(model, LoraConfig(r=own.lora_rank, target_modules=targets, lora_dropout=0.05))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 2048, (64, own.max_seq_length))]
    return GaudiTrainer(model, args, train_dataset=rows, **keywords)


def start_afresh() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    gc.collect()


def measured(setup: str, folder: Path) -> int:
    """The peak from loading to the end of training. What earlier runs have left is taken off."""
    start_afresh()
    left = torch.hpu.memory_allocated()
    torch.hpu.reset_peak_memory_stats()
    trainer_for(setup, folder).train()
    return torch.hpu.max_memory_allocated() - left


def gathered(setup: str, folder: Path) -> float:
    """Per step, once the first is over."""
    totals = []
    for steps in (1, 4):
        start_afresh()
        trainer = trainer_for(f"{setup} --logging_steps=1", folder, steps=steps)
        with Gathers() as gathers:
            trainer.train()
        totals.append(gathers.bytes)
    return (totals[1] - totals[0]) / 3


def on_cards(measure: str, setups: list[str], folder: Path) -> dict[str, float]:
    """Each figure is the largest of any rank."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests/simulator/site"), os.environ.get("PYTHONPATH")]))
    figures: dict[str, float] = {}
    for launch in dict.fromkeys(map(launch_of, setups)):
        own = [setup for setup in setups if launch_of(setup) == launch]
        command = [sys.executable, ROOT / "examples/gaudi_spawn.py", f"--world_size={launch[0]}", __file__]
        command += [f"--measure={measure}", f"--folder={folder}", "--only", *own]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": paths})
        found = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(launch[0])]
        figures |= {setup: max(theirs[setup] for theirs in found) for setup in own}
    return figures


class StepTimes(hf.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def timed(words: str, folder: Path, steps: int) -> tuple[list[float], float]:
    """The seconds of each step but the first, and the share of the work that was recomputed."""
    start_afresh()
    times, setup = StepTimes(), f"llama lora-all --use_cpu --bf16=False --max_seq_length=512 {words}"
    metrics = trainer_for(setup, folder, steps, callbacks=[times]).train().metrics
    return torch.tensor(times.ends, dtype=torch.float64).diff().tolist(), metrics["train_recompute_share"]


def speed_ups(folder: Path) -> dict[str, float]:
    """On the CPU and in fp32. The routes take turns, and their fastest steps count, since noise only adds time."""
    routes = {"all": "recompute", "ample": "--memory_budget=2GiB"}
    routes["every second"] = 'recompute --activation_checkpointing_kwargs={{"every_n_layers":2}}'
    half, budgets = (
        timed(routes["every second"], folder, 1)[1],
        (f"--memory_budget={n}MiB" for n in range(140, 400, 20)),
    )
    routes["half"] = next(budget for budget in budgets if timed(budget, folder, 1)[1] == half)
    seconds: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(6):
        for name, words in routes.items():
            seconds[name] += timed(words, folder, 4)[0]
    return {name: min(seconds["all"]) / min(own) for name, own in seconds.items()}


def rows_of_plans(setups: list[str], folder: Path) -> Iterator[tuple[str, bool]]:
    yield "| Set-up | Planned, MiB | Measured, MiB | Ratio |\n|---|---|---|---|", True
    for setup, peak in on_cards("peak", setups, folder).items():
        total = planned(setup, folder)
        yield (
            f"| {setup} | {total / 2**20:.1f} | {peak / 2**20:.1f} | {total / peak:.3f} |",
            0.97 <= total / peak <= 1.15,
        )


def rows_of_budgets(folder: Path) -> Iterator[tuple[str, bool]]:
    """Each set-up gets three budgets between what recomputing all blocks needs, and more than recomputing none does."""
    budgets = {}
    for setup in BUDGETED:
        least, most = planned(f"{setup} recompute", folder), planned(setup, folder)
        for share in (0.05, 0.5, 1.1):
            size = round((least + share * (most - least)) / 2**20, 1)
            budgets[f"{setup} --memory_budget={size}MiB"] = size * 2**20
    yield "| Set-up | Measured, MiB | Over the budget |\n|---|---|---|", True
    for setup, peak in on_cards("peak", list(budgets), folder).items():
        yield f"| {setup} | {peak / 2**20:.1f} | {peak / budgets[setup]:.3f} |", peak <= budgets[setup]


def rows_of_gathers(folder: Path) -> Iterator[tuple[str, bool]]:
    plain = ["llama lora fsdp1", "llama lora fsdp2", "llama lora-all fsdp2"]
    sizes = on_cards("gathered", [*plain, *(f"{setup} --memory_budget=1GiB" for setup in plain)], folder)
    yield "| Set-up | Gathered per step, MiB | With an ample budget | Ratio |\n|---|---|---|---|", True
    for setup in plain:
        whole, kept = sizes[setup], sizes[f"{setup} --memory_budget=1GiB"]
        yield f"| {setup} | {whole / 2**20:.2f} | {kept / 2**20:.2f} | {kept / whole:.3f} |", kept / whole <= 0.05


def rows_of_speeds(folder: Path) -> Iterator[tuple[str, bool]]:
    with redirect_stdout(sys.stderr):
        ratios = speed_ups(folder)
    yield "| Blocks recomputed | Speed over recomputing all |\n|---|---|", True
    yield f"| Half, by memory_budget | {ratios['half']:.2f} |", ratios["half"] >= 1.15
    yield f"| Every second, by stock's option | {ratios['every second']:.2f} |", True
    yield f"| None, by an ample memory_budget | {ratios['ample']:.2f} |", ratios["ample"] >= 1.3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", default=["plans", "budgets", "gathers", "speeds"])
    parser.add_argument("--only", nargs="+", default=SETUPS, help="the set-ups to plan")
    parser.add_argument("--measure", choices=["peak", "gathered"], help="measure those, as a rank of a job")
    parser.add_argument("--folder", type=Path, help="the models of that job, and where its figures go")
    options = parser.parse_args()
    if options.measure:
        measure = measured if options.measure == "peak" else gathered
        figures = {setup: measure(setup, options.folder) for setup in options.only}
        (options.folder / f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))
        return 0
    held = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model, config in MODELS.items():
            hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / model)
        for file, content in FILES.items():
            (folder / f"{file}.json").write_text(json.dumps(content))
        tables = {"budgets": rows_of_budgets, "gathers": rows_of_gathers, "speeds": rows_of_speeds}
        for table in options.tables:
            for row, holds in tables[table](folder) if table in tables else rows_of_plans(options.only, folder):
                print(row if holds else f"{row} beyond its bound", flush=True)
                held &= holds
            print()
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
