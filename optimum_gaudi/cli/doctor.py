"""gaudi-doctor: what this machine has, what to fix, and whether each vendor call agrees with plain torch."""

import argparse
import getpass
import json
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from .. import __version__
from .examine import Findings, examine

PACKAGES = ("torch", "habana-torch-plugin", "intel-transformer-engine", "transformers", "accelerate", "peft")
# Only these variables are reported. Those that hold paths show as "set".
VARIABLES = (
    "HABANA_VISIBLE_MODULES",
    "HLS_MODULE_ID",
    "PT_ENABLE_INT64_SUPPORT",
    "PT_HPU_AUTOLOAD",
    "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES",
    "PT_HPU_LAZY_MODE",
    "PT_HPU_MAX_COMPOUND_OP_SIZE",
    "PT_HPU_PLACE_ON_CPU",
    "PT_HPU_WEIGHT_SHARING",
    "PT_TE_CUSTOM_OP",
)
PATH_VARIABLES = (
    "PT_HPU_AUTOCAST_FP32_OPS_LIST",
    "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST",
    "PT_HPU_METRICS_FILE",
    "PT_HPU_RECIPE_CACHE_CONFIG",
)
OBSTACLES = {
    "python": "The trials' process did not start ({}). Reinstall optimum-gaudi.",
    "torch": "torch cannot be imported ({}). On a Gaudi machine, restore the torch of Intel's installer or image.",
    "package": "optimum-gaudi cannot be imported ({}). Run pip check, and reinstall what it names.",
    "bridge": "The Gaudi software does not load ({}). It needs the torch release that it was built for.",
    "card": "The card cannot be opened ({}). See with hl-smi whether another process holds it.",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gaudi-doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON for a bug report, without secrets or names")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that one trial may take (default: 300)")
    args = parser.parse_args(argv)
    if not 0 < args.timeout <= 86400:
        parser.error(f"--timeout {args.timeout:g} is out of range: pass more than 0 and at most 86400 seconds")
    if sys.stderr.isatty():
        print("Checking. On a card this can take a few minutes.", file=sys.stderr)
    try:
        report = build_report(examine(args.timeout))
    except KeyboardInterrupt:
        return 130
    print(json.dumps(anonymized(report), indent=2) if args.json else "\n".join(_lines(report)))
    return int(bool(report["problems"]))


def build_report(findings: Findings) -> dict[str, Any]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "optimum-gaudi": __version__}
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    return {
        "versions": versions | {name: _version(name) for name in PACKAGES},
        "cards": findings.facts.get("cards", 0),
        "card": findings.facts.get("card"),
        "mode": findings.facts.get("mode"),
        "variables": variables | {name: "set" for name in PATH_VARIABLES if name in os.environ},
        "trials": findings.trials,
        "problems": [*_variable_problems(variables), *_machine_problems(findings)],
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _variable_problems(variables: dict[str, str]) -> Iterator[str]:
    if (mode := variables.get("PT_HPU_LAZY_MODE", "0")) not in ("0", "1"):
        yield f"PT_HPU_LAZY_MODE={mode} names no mode. Set 0 for eager or 1 for lazy."
    if not re.fullmatch(r"\d+(,\d+){0,7}", modules := variables.get("HABANA_VISIBLE_MODULES", "0")):
        yield f"HABANA_VISIBLE_MODULES={modules} is not a list of 1 to 8 module ids. Write it as 0,1 or unset it."


def _machine_problems(findings: Findings) -> Iterator[str]:
    if findings.obstacle:
        step, reason = findings.obstacle
        yield OBSTACLES[step].format(reason)
    elif not findings.facts["bridge"]:
        yield (
            "No Gaudi software: habana_frameworks is not installed, so training here uses no HPU. On a Gaudi machine, "
            "use the Python of Intel's installer or image, or a virtual environment with --system-site-packages."
        )
    elif not findings.facts["cards"]:
        yield "The Gaudi software sees no card. Check the driver with hl-smi; a container needs --runtime=habana."
    if failed := [name for name, trial in findings.trials.items() if trial["status"] == "fail"]:
        yield f"Failed: {', '.join(failed)}. Leave these features off, and report the output of gaudi-doctor --json."


def anonymized(value: Any) -> Any:
    """The report without what an error message may have picked up: secrets, folders, addresses and names."""
    if isinstance(value, dict):
        return {key: item if key in ("versions", "status") else anonymized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [anonymized(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if len(secret) >= 6 and re.search("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", name.upper()):
            value = value.replace(secret, "<secret>")
    value = re.sub(r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", value)
    value = re.sub(r"(?<![\w.])(/[^\s/'\"]+)+/", "<folder>/", value)
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        value = re.sub(rf"(?<![\w-]){re.escape(name)}(?!\w)", "<name>", value)
    return value


def _lines(report: dict[str, Any]) -> Iterator[str]:
    rows = {name: version or "not installed" for name, version in report["versions"].items()}
    rows["cards"] = f"{report['cards']} x {report['card']}" if report["card"] else report["cards"]
    rows["mode"] = report["mode"] or "none"
    yield from (f"{name:<28} {value}" for name, value in (rows | report["variables"]).items())
    yield ""
    for name, trial in report["trials"].items():
        yield f"{trial['status']}  {name:<28} {trial['reason']}".rstrip()
    counts = Counter(trial["status"] for trial in report["trials"].values())
    yield f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped." if counts else "No trial ran."
    yield ""
    yield from [f"To fix: {problem}" for problem in report["problems"]] or ["Nothing to fix."]


if __name__ == "__main__":
    raise SystemExit(main())
