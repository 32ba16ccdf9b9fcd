"""gaudi-plan: will a training job fit on its cards? It reads config.json alone, and needs no card.

It also takes the flags of GaudiTrainingArguments, such as --bf16, --fsdp True or --per_device_train_batch_size 2.
It exits with 0 if the job fits, with 1 if it does not, and with 2 for a bad option.
"""

import argparse
import json
import sys
from collections.abc import Sequence


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gaudi-plan", description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL", help="a folder with a config.json, or a name on the Hub")
    parser.add_argument("--card", default="gaudi2", help="gaudi2 (the default), gaudi3, or a size such as 80GiB")
    parser.add_argument("--world_size", type=int, default=1, help="the number of cards (default: 1)")
    parser.add_argument("--max_seq_length", type=int, default=512, help="the tokens in a row (default: 512)")
    parser.add_argument("--lora_rank", type=int, help="train LoRA adapters of this rank, and not all weights")
    parser.add_argument("--lora_target_modules", nargs="+", help="layer names, or all-linear (default: PEFT's choice)")
    parser.add_argument("--lora_dropout", type=float, help="on an adapter's input (default: 0.05)")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="in which the model is loaded (default: bfloat16 with LoRA, and float32 without)",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="run a model's own code from its repository")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or {"-h", "--help"} & set(words):  # without the seconds that importing torch takes
        _parser().parse_args(words)

    from ..planning.request import Request
    from ..planning.summary import summarize
    from ..settings.offline import parse

    try:
        options, args = parse(_parser(), words)
        summary = summarize(Request(options, args))
    except ValueError as error:
        print(f"gaudi-plan: {error}", file=sys.stderr)
        return 2
    print(json.dumps(summary.figures, indent=2) if options.json else summary.text)
    return 0 if summary.fits else 1


if __name__ == "__main__":
    raise SystemExit(main())
