"""gaudi-doctor: what this machine has, what to fix, and whether each vendor call agrees with plain torch."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..doctor import report, report_file
from ..doctor.runner import examine


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gaudi-doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON for a bug report, without secrets or names")
    parser.add_argument("--bench", action="store_true", help="also time a small model: eager, compiled and in FP8")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="PATH",
        help=f"write the JSON to this file (default with --bench: {report_file.DEFAULT_NAME})",
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds that one trial or training step may take (default: 300)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    parser = _parser()
    args = parser.parse_args(argv)
    if not 0 < args.timeout <= 86400:
        parser.error(f"--timeout {args.timeout:g} is out of range: pass more than 0 and at most 86400 seconds")
    path = args.report or (Path(report_file.DEFAULT_NAME) if args.bench else None)

    @contextmanager
    def explaining() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            parser.error(f"The report cannot be written to {path}: {error.strerror}. Name another file with --report.")

    if path:
        with explaining():
            report_file.check_writable(path)
    if sys.stderr.isatty():
        print("Checking. On a card this can take several minutes.", file=sys.stderr)
    try:
        findings = examine(args.timeout, args.bench)
    except KeyboardInterrupt:
        return 130
    print(report.as_json(findings) if args.json else report.as_text(findings))
    if path:
        with explaining():
            report_file.write(path, report.as_json(findings))
        print(f"The report is in {path}. Attach it to a bug report.", file=sys.stderr)
    return 1 if any(report.problems(findings)) else 0


if __name__ == "__main__":
    raise SystemExit(main())
