"""What fp8_frozen_weights and context_parallel_size save, on CPU ranks with small random Llamas and LoRA.

    python benchmarks/capacity.py

Linux only. Exits with 1 if a figure is beyond its bound.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from routes import COMMON, Shapes
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

LENGTHS = (2048, 5120, 10240, 20480)
WIDE = {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 64, "dtype": "bfloat16"}
NARROW = {"hidden_size": 256, "intermediate_size": 896, "vocab_size": 32000}
Figures = dict[str, float]


def pad(rows: list[list[int]]) -> dict[str, torch.Tensor]:
    labels = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def build(sizes: dict[str, int | str], lengths: list[int], **settings: object) -> GaudiTrainer:
    args = GaudiTrainingArguments(**COMMON | {"use_cpu": True, "remove_unused_columns": False} | settings)
    torch.manual_seed(0)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **heads, num_hidden_layers=4, max_position_embeddings=max(LENGTHS))
    adapter = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(hf.AutoModelForCausalLM.from_config(config), adapter)
    return GaudiTrainer(model, args, pad, [torch.randint(config.vocab_size, (n,)).tolist() for n in lengths])


class Gathers(TorchDispatchMode):
    """Counts the bytes that come out of FSDP's all-gathers."""

    bytes = 0

    def __torch_dispatch__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[torch.Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is torch.ops.c10d._allgather_base_.default:
            self.bytes += args[0].nbytes
        return function(*args, **kwargs or {})


def weight_bytes() -> Figures:
    """Under FSDP2. What is stored includes the blocks' norms, and what is gathered includes all weights."""
    figures = {}
    for name, frozen in (("bf16", False), ("fp8", True)):
        trainer = build(WIDE, [16] * 16, fsdp=True, bf16=True, fp8_frozen_weights=frozen)
        trainer.train()
        with Gathers() as gathers:
            trainer.train()
        blocks = trainer.model.get_base_model().model.layers
        held = [tensor for tensor in (*blocks.parameters(), *blocks.buffers()) if not tensor.requires_grad]
        figures[f"stored {name}"] = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in held)
        figures[f"gathered {name}"] = gathers.bytes
    return figures


def status(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Peaks(hf.TrainerCallback):
    """How far the resident memory rises in each step's forward and backward pass, in MiB."""

    def __init__(self) -> None:
        self.before, self.rises = 0.0, list[float]()

    def on_step_begin(self, *_: object, **__: object) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.before = status("VmRSS")

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.rises.append(status("VmHWM") - self.before)


def long_rows() -> Figures:
    build_cut = partial(build, NARROW, context_parallel_size=int(os.environ.get("WORLD_SIZE", 1)))
    generator, figures = random.Random(0), {}
    uneven = build_cut([generator.randint(20, 300) for _ in range(32)])
    with Shapes(uneven.model.get_base_model().model.layers[0].mlp.up_proj.weight) as shapes:
        uneven.train()
    figures["positions"] = sum(shape.numel() for shape in shapes.seen)
    trainer = build_cut([512, *LENGTHS], per_device_train_batch_size=1)  # the first step warms up
    trainer.add_callback(peaks := Peaks())
    trainer.train()
    return figures | dict(zip(map(str, LENGTHS), peaks.rises[1:], strict=True))


ROUTES = {"weight_bytes": weight_bytes, "long_rows": long_rows}


def on_ranks(count: int, route: str) -> Figures:
    """Each figure is the largest of any rank."""
    launcher = [sys.executable, Path(__file__).parents[1] / "examples" / "gaudi_spawn.py", f"--world_size={count}"]
    returns_freed_memory = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, __file__, f"--route={route}", f"--folder={folder}"]
        subprocess.run(command, check=True, stdout=sys.stderr, env=returns_freed_memory)
        found = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return {name: max(figures[name] for figures in found) for name in found[0]}


def report() -> bool:
    held = []

    def line(measure: str, part: float, whole: float, bound: float) -> None:
        held.append(part / whole <= bound)
        print(f"| {measure} | {part:,.0f} | {whole:,.0f} | {part / whole:.3f} | {bound:.3f} |", flush=True)

    print("| Measure | With | Without | Ratio | Bound |\n|---|---|---|---|---|")
    sizes = on_ranks(2, "weight_bytes")
    for verb in ("stored", "gathered"):
        line(f"Bytes {verb}", sizes[f"{verb} fp8"], sizes[f"{verb} bf16"], 0.52)
    runs = {count: on_ranks(count, "long_rows") for count in (1, 2, 4)}
    for count in (2, 4):
        line(f"Positions, {count} ranks a row", runs[count]["positions"], runs[1]["positions"], 1.1 / count)
    longest, half = str(LENGTHS[-1]), str(LENGTHS[-1] // 2)
    line(f"Peak MiB at {longest} tokens, 4 ranks a row", runs[4][longest], runs[1][longest], 0.35)
    line(f"Peak MiB at {longest} tokens over {half}, 4 ranks a row", runs[4][longest], runs[4][half], 2.1)
    for count, figures in runs.items():
        print(f"Peak MiB on {count} rank(s):", ", ".join(f"{figures[str(n)]:,.0f} at {n:,}" for n in LENGTHS))
    return all(held)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--route", choices=ROUTES, help="take one measurement, as a rank of a job")
    parser.add_argument("--folder", type=Path, default=Path(), help="where each rank of that job writes its figures")
    options = parser.parse_args()
    if options.route is None:
        return 0 if report() else 1
    (options.folder / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(ROUTES[options.route]()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
