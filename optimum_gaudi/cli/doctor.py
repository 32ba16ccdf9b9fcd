"""gaudi-doctor: what this machine has, what to fix, and whether each vendor call agrees with plain torch."""

import argparse
import sys
from collections.abc import Sequence

from ..doctor import report
from ..doctor.runner import run_trials


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    parser = argparse.ArgumentParser(prog="gaudi-doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON for a bug report, without secrets or names")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that one trial may take (default: 300)")
    args = parser.parse_args(argv)
    if not 0 < args.timeout <= 86400:
        parser.error(f"--timeout {args.timeout:g} is out of range: pass more than 0 and at most 86400 seconds")
    if sys.stderr.isatty():
        print("Checking. On a card this can take a few minutes.", file=sys.stderr)
    try:
        findings = run_trials(args.timeout)
    except KeyboardInterrupt:
        return 130
    print(report.as_json(findings) if args.json else report.as_text(findings))
    return 1 if any(report.problems(findings)) else 0


if __name__ == "__main__":
    raise SystemExit(main())
