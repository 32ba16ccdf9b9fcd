"""Compare the held-out loss after LoRA training with and without FP8.

python benchmarks/fp8_accuracy.py train.jsonl eval.jsonl

Both runs go through examples/run_lora_clm.py with the same seed and batches, and neither evaluates in FP8.
The exit code is 1 if the two losses differ by more than the tolerance.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "run_lora_clm.py"


def held_out_loss(options: argparse.Namespace, *, train: bool, fp8: bool = False) -> float:
    with tempfile.TemporaryDirectory() as output_dir:
        flags = {
            "model_name_or_path": options.model,
            "train_file": options.train_file,
            "validation_file": options.eval_file,
            "max_seq_length": options.max_seq_length,
            "max_steps": options.steps,
            "per_device_train_batch_size": options.batch_size,
            "per_device_eval_batch_size": options.batch_size,
            "learning_rate": options.learning_rate,
            "seed": options.seed,
            "lora_dropout": 0,
            "save_strategy": "no",
            "do_train": train,
            "do_eval": True,
            "fp8": fp8,
            "output_dir": output_dir,
        }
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
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--max_seq_length", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--tolerance", type=float, default=0.01, help="largest relative difference that passes")
    options = parser.parse_args()

    with_fp8 = held_out_loss(options, train=True, fp8=True)
    without_fp8 = held_out_loss(options, train=True)
    untrained = held_out_loss(options, train=False)
    difference = with_fp8 / without_fp8 - 1
    print(f"Before training      {untrained:.4f}")
    print(f"Trained without FP8  {without_fp8:.4f}")
    print(f"Trained with FP8     {with_fp8:.4f}  ({difference:+.2%})")
    if not abs(difference) <= options.tolerance:  # Written so that NaN fails too.
        sys.exit(f"The difference is over the tolerance of {options.tolerance:.2%}.")


if __name__ == "__main__":
    main()
