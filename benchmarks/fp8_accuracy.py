"""Compare the held-out loss after LoRA training with and without FP8.

python benchmarks/fp8_accuracy.py train.jsonl eval.jsonl

All runs of a seed go through examples/run_lora_clm.py with the same batches, and none evaluates in FP8.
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


def held_out_loss(options: argparse.Namespace, seed: int, recipe: str | None = None, train: bool = True) -> float:
    """`recipe` is an `fp8_config` as JSON, or None for no FP8."""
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
            "fp8": recipe is not None,
            "output_dir": output_dir,
        }
        flags |= {} if recipe is None else {"fp8_config": recipe}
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
    parser.add_argument("--tolerance", type=float, default=0.003, help="largest relative increase that passes")
    options = parser.parse_args()

    def measure(name: str, recipe: str | None) -> float:
        losses = [held_out_loss(options, seed, recipe) for seed in options.seeds]
        print(f"{name}: {mean(losses):.4f} (seeds: {', '.join(f'{loss:.4f}' for loss in losses)})", flush=True)
        return mean(losses)

    print(f"Before training: {held_out_loss(options, 0, train=False):.4f}", flush=True)
    without_fp8, failed = measure("Without FP8", None), []
    for recipe in options.recipes:
        difference = measure(f"FP8 with {recipe}", recipe) / without_fp8 - 1
        print(f"  {difference:+.2%}", flush=True)
        if not difference <= options.tolerance:  # Written so that NaN fails too.
            failed.append(recipe)
    if failed:
        sys.exit(f"Over the tolerance of {options.tolerance:.2%}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
