"""Compare the held-out loss after LoRA training with and without FP8.

python benchmarks/fp8_accuracy.py train.jsonl eval.jsonl

All runs of a seed go through examples/run_lora_clm.py with the same batches, and none evaluates with FP8 products.
The exit code is 1 if a recipe's mean loss is above that without FP8 by more than the tolerance.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "run_lora_clm.py"
FROZEN = {
    "Base in FP8, widened": {"fp8_frozen_weights": True},
    "Base in FP8, multiplied in FP8": {"fp8_frozen_weights": True, "fp8": True},
}


def held_out_loss(options: argparse.Namespace, seed: int, train: bool = True, **fp8_flags: object) -> float:
    with tempfile.TemporaryDirectory() as output_dir:
        flags = {
            "model_name_or_path": options.model,
            "train_file": options.train_file,
            "validation_file": options.eval_file,
            "max_seq_length": options.max_seq_length,
            "max_eval_samples": options.eval_rows,
            "max_steps": options.steps,
            "per_device_train_batch_size": options.batch_size,
            "per_device_eval_batch_size": options.batch_size,
            "learning_rate": options.learning_rate,
            "seed": seed,
            "lora_dropout": 0,
            "save_strategy": "no",
            "do_train": train,
            "do_eval": True,
            "output_dir": output_dir,
        }
        flags |= fp8_flags | ({"bf16": True, "dtype": "bfloat16", "use_cpu": True} if options.frozen else {})
        command = [sys.executable, str(EXAMPLE), *(f"--{name}={value}" for name, value in flags.items())]
        # Progress goes to stderr, which leaves stdout to the result.
        if code := subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"{EXAMPLE.name} failed with exit code {code}; its error is above.")
        return json.loads(Path(output_dir, "eval_results.json").read_text())["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_file", help="instructions or text to train on")
    parser.add_argument("eval_file", help="instructions or text to evaluate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--eval_rows", type=int, default=100)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--max_seq_length", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--recipes", nargs="+", default=["{}"], help="each an fp8_config as JSON; {} is the default")
    parser.add_argument("--frozen", action="store_true", help="in place of recipes, a base in FP8 against one in bf16")
    parser.add_argument(
        "--tolerance", type=float, help="largest relative increase that passes: 0.003, or 0.01 if frozen"
    )
    options = parser.parse_args()
    tolerance = (0.01 if options.frozen else 0.003) if options.tolerance is None else options.tolerance
    runs = FROZEN if options.frozen else {f"FP8 with {r}": {"fp8": True, "fp8_config": r} for r in options.recipes}

    def measure(name: str, fp8_flags: dict[str, object]) -> float:
        losses = [held_out_loss(options, seed, **fp8_flags) for seed in options.seeds]
        print(f"{name}: {mean(losses):.4f} (seeds: {', '.join(f'{loss:.4f}' for loss in losses)})", flush=True)
        return mean(losses)

    print(f"Before training: {held_out_loss(options, 0, train=False):.4f}", flush=True)
    without_fp8, failed = measure("Without FP8", {}), []
    for name, fp8_flags in runs.items():
        difference = measure(name, fp8_flags) / without_fp8 - 1
        print(f"  {difference:+.2%}", flush=True)
        if not difference <= tolerance:  # Written so that NaN fails too.
            failed.append(name)
    if failed:
        sys.exit(f"Over the tolerance of {tolerance:.2%}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
