"""Time, memory and positions computed, beside stock Trainer and TRL. SmolLM2-135M, LoRA, fp32, batch 8, 512 tokens.

    python benchmarks/work.py instructions.jsonl

Each route runs in its own process on one thread, on the same batches. Exits with 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

MODEL, BATCH, LENGTH = "HuggingFaceTB/SmolLM2-135M", 8, 512
Rows = list[dict[str, list[int]]]


def read_rows(path: Path, tokenizer: Any) -> Rows:
    rows = []
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        given = f"### Input:\n{record['input']}\n\n" if record.get("input") else ""
        prompt = tokenizer(f"### Instruction:\n{record['instruction']}\n\n{given}### Response:\n").input_ids
        answer = [*tokenizer(record["output"]).input_ids, tokenizer.eos_token_id]
        rows.append({"input_ids": (prompt + answer)[:LENGTH], "labels": ([-100] * len(prompt) + answer)[:LENGTH]})
    random.Random(0).shuffle(rows)
    return rows


def full_length(rows: Rows) -> Rows:
    stream = [token for row in rows for token in row["input_ids"]] * 8
    blocks = [stream[start : start + LENGTH] for start in range(0, len(stream) - LENGTH, LENGTH)]
    return [{"input_ids": block, "labels": block} for block in blocks]


class Stopwatch(hf.TrainerCallback):
    """CPU seconds per step, which other load on the machine changes less than wall time."""

    def __init__(self, steps: int) -> None:
        self.steps, self.marks = steps, [time.process_time()]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.process_time())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.marks.append(time.process_time())
        control.should_training_stop = state.global_step >= self.steps


def build(route: str, rows: Rows, model: Any, **settings: Any) -> Any:
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    settings |= {"per_device_train_batch_size": BATCH, "learning_rate": 2e-4, "logging_steps": 1, "use_cpu": True}
    settings |= {"output_dir": tempfile.gettempdir(), "save_strategy": "no", "train_sampling_strategy": "sequential"}
    settings |= {"num_train_epochs": 1, "disable_tqdm": True}
    data = Dataset.from_list(rows)
    if route == "trl":
        from trl import SFTConfig, SFTTrainer

        off = {"bf16": False, "gradient_checkpointing": False, "max_length": None}
        config = SFTConfig(**settings, **off, padding_free=True, dataset_kwargs={"skip_prepare_dataset": True})
        trainer = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    else:
        collator = hf.DataCollatorWithFlattening() if route == "flattening" else hf.DataCollatorForSeq2Seq(tokenizer)
        kind, arguments = (
            (GaudiTrainer, GaudiTrainingArguments) if route == "ours" else (hf.Trainer, hf.TrainingArguments)
        )
        trainer = kind(model, arguments(**settings), collator, data)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def timed(route: str, rows: Rows, steps: int, **settings: Any) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    trainer = build(route, rows, model, **settings)
    trainer.add_callback(watch := Stopwatch(steps))
    trainer.train()
    start_up, *seconds = (after - before for before, after in zip(watch.marks, watch.marks[1:], strict=False))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"start_up": start_up, "seconds": seconds, "losses": losses, "peak": peak}


def shapes_of_an_epoch(route: str, rows: Rows, **settings: Any) -> list[tuple[int, ...]]:
    """(rows, width, positions through the head) of each step. The model's size is no matter here, so it is tiny."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(MODEL, **sizes, vocab_size=64)).float()
    small = [{key: [t if t < 0 else t % 64 for t in tokens] for key, tokens in row.items()} for row in rows]
    trainer, shapes = build(route, small, model, **settings), []

    class Shapes(hf.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))

    trainer.add_callback(Shapes)
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.train()
    losses = [event for event in profile.events() if event.name == "aten::cross_entropy_loss"][-len(shapes) :]
    return [(*shape, event.input_shapes[0][0]) for shape, event in zip(shapes, losses, strict=True)]


def alone(function: Any, *positional: Any, **keywords: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *positional, **keywords).result()


def draw(runs: dict[str, dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    columns = {"CPU seconds per step": lambda run: sum(run["seconds"]) / len(run["seconds"])}
    columns["Peak memory, GiB"] = lambda run: run["peak"]
    for axis, (title, value) in zip(axes, columns.items(), strict=True):
        bars = axis.barh(list(runs), [value(run) for run in runs.values()], color=["#9aa5b1"] * 3 + ["#0068b5"])
        axis.bar_label(bars, fmt="%.1f", padding=3)
        axis.set(title=title, xticks=[], xmargin=0.12)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with instruction, input and output")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    rows = read_rows(options.data, hf.AutoTokenizer.from_pretrained(MODEL))
    real = sum(len(row["input_ids"]) for row in rows)
    padded, packed = shapes_of_an_epoch("stock", rows), shapes_of_an_epoch("ours", rows)
    bucketed = shapes_of_an_epoch("ours", rows, shape_buckets=True)
    positions = [sum(shape[0] * shape[1] for shape in shapes) / real for shapes in (padded, packed, bucketed)]
    print(f"Stock computes {positions[0]:.2f} positions per token, in {len(set(padded))} shapes in {len(padded)} steps")

    def run(name: str, route: str, rows: Rows, steps: int, **settings: Any) -> dict[str, Any]:
        result = alone(timed, route, rows, steps, **settings)
        print(name, json.dumps(result), flush=True)
        return result

    names = {"Stock, padded": "stock", "TRL, padding_free": "trl", "Stock, flattened": "flattening"}
    runs = {name: run(name, route, rows, options.steps) for name, route in (names | {"optimum_gaudi": "ours"}).items()}
    stock, trl, flattening, ours = runs.values()
    fp8 = run("Emulated FP8", "ours", rows, 2, fp8=True)  # the first step measures, in full precision
    full = [run(f"Full-length, {route}", route, full_length(rows), 2) for route in ("stock", "ours")]

    def speed(theirs: dict[str, Any], own: dict[str, Any] = ours) -> float:
        return sum(theirs["seconds"]) / sum(own["seconds"])

    gap = max(abs(a - b) for a, b in zip(stock["losses"], ours["losses"], strict=True))
    figures = [
        ("Speed over stock with a padding collator", speed(stock), ">=", 2.3),
        ("Peak memory over stock's", ours["peak"] / stock["peak"], "<=", 0.55),
        ("Largest difference from stock's losses", gap, "<=", 1e-4),
        ("Speed over stock with DataCollatorWithFlattening", speed(flattening), ">=", 1.3),
        ("Speed over TRL with padding_free", speed(trl), ">=", 1.3),
        ("Speed over stock on full-length batches", speed(*full), ">=", 0.97),
        ("Positions computed per real token", positions[1], "<=", 1.15),
        ("The same with buckets", positions[2], "<=", 1.35),
        ("Distinct shapes in an epoch, with buckets", len(set(bucketed)), "<=", 6),
        ("Time of an emulated FP8 step over a plain one", fp8["seconds"][1] / ours["seconds"][1], "<=", 2.5),
    ]
    held = [value >= target if sign == ">=" else value <= target for _, value, sign, target in figures]
    for (name, value, sign, target), holds in zip(figures, held, strict=True):
        print(f"| {name} | {value:.3g} | {sign} {target} | {'holds' if holds else 'MISSED'} |")
    if options.chart:
        draw(runs, options.chart)
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
