"""Turns the findings into a report: for the terminal, or as JSON that is safe to publish."""

import getpass
import json
import os
import platform
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata

from .. import __version__
from .runner import BENCH_MODES, Findings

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
SETUP_CURES = {
    "python": "The trials' process did not start ({}). Reinstall optimum-gaudi.",
    "torch": "torch cannot be imported ({}). On a Gaudi machine, restore the torch of Intel's installer or image.",
    "package": "optimum-gaudi cannot be imported ({}). Run pip check, and reinstall what it names.",
    "bridge": "The Gaudi software does not load ({}). It needs the torch release that it was built for.",
    "card": "The card cannot be opened ({}). See with hl-smi which cards are free, and name one in "
    "HABANA_VISIBLE_MODULES.",
}
BENCH_COLUMNS = {
    "warmup_seconds": "warm-up s",
    "step_seconds": "step s",
    "tokens_per_second": "tokens/s",
    "peak_memory_gib": "peak GiB",
    "final_loss": "loss",
    "graph_compilations": "graphs",
    "late_compilations": "late",
    "cpu_fallbacks": "fallbacks",
}
SIGNATURE = {"report": "gaudi-doctor"}  # The first entry. It tells our own file from any other.


def as_text(findings: Findings) -> str:
    rows = {name: version or "not installed" for name, version in _versions().items()}
    rows["cards"] = f"{findings.cards} x {findings.card}" if findings.card else str(findings.cards or 0)
    rows["mode"] = findings.mode or "none"
    machine = [f"{name:<28} {value}" for name, value in (rows | _variables()).items()]
    outcomes = _trials(findings)
    trials = [f"{trial['status']}  {name:<28} {trial['reason']}".rstrip() for name, trial in outcomes.items()]
    counts = Counter(trial["status"] for trial in outcomes.values())
    total = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped."
    notes = [f"Note: {note}" for note in _notes(findings)]
    fixes = [f"To fix: {problem}" for problem in problems(findings)] or ["Nothing to fix."]
    sections = [machine, [*trials, total if trials else "No trial ran."], _bench_table(findings), notes + fixes]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _bench_table(findings: Findings) -> list[str]:
    def row(name: str, cells: Iterable[object]) -> str:
        return f"{name:<9}" + "".join(f"{cell!s:>11}" for cell in cells)

    rows = [
        row(mode, (findings.figures[mode].get(key, "-") for key in BENCH_COLUMNS))
        if mode in findings.figures
        else f"{mode:<9} {outcome['status']}: {outcome['reason']}"
        for mode, outcome in _modes(findings).items()
    ]
    lines = [f"{mode}: {line}" for mode, log in findings.logs.items() for line in log]
    return [row("mode", BENCH_COLUMNS.values()), *rows, *lines] if rows else []


def as_json(findings: Findings) -> str:
    def public(outcome: dict[str, str]) -> dict[str, object]:
        return {"status": outcome["status"], "reason": _anonymized(outcome["reason"])}

    report = {
        **SIGNATURE,
        "versions": _versions(),
        "cards": findings.cards or 0,
        "card": findings.card,
        "simulated": findings.simulated,
        "mode": findings.mode,
        "group_ranks": findings.ranks,
        "variables": {name: _anonymized(value) for name, value in _variables().items()},
        "trials": {name: public(trial) for name, trial in _trials(findings).items()},
        "bench": {
            mode: public(outcome)
            | findings.figures.get(mode, {})
            | {"log": [_anonymized(line) for line in findings.logs.get(mode, [])]}
            for mode, outcome in _modes(findings).items()
        },
        "notes": list(_notes(findings)),
        "problems": [_anonymized(problem) for problem in problems(findings)],
    }
    return json.dumps(report, indent=2)


def _trials(findings: Findings) -> dict[str, dict[str, str]]:
    return {name: outcome for name, outcome in findings.outcomes.items() if name not in BENCH_MODES}


def _modes(findings: Findings) -> dict[str, dict[str, str]]:
    return {name: outcome for name, outcome in findings.outcomes.items() if name in BENCH_MODES}


def _notes(findings: Findings) -> Iterator[str]:
    if findings.simulated:
        yield "This card is the simulator. Its times mean nothing, and a pass says nothing about a real card."
    if findings.ranks == 1:
        yield "The hccl and FSDP trials ran on one card, so sharding itself was not tried."


def problems(findings: Findings) -> Iterator[str]:
    if (mode := os.environ.get("PT_HPU_LAZY_MODE", "0")) not in ("0", "1"):
        yield f"PT_HPU_LAZY_MODE={mode} names no mode. Set 0 for eager or 1 for lazy."
    if not re.fullmatch(r"\d+(,\d+){0,7}", modules := os.environ.get("HABANA_VISIBLE_MODULES", "0")):
        yield f"HABANA_VISIBLE_MODULES={modules} is not a list of 1 to 8 module ids. Write it as 0,1 or unset it."
    if findings.setup_failure:
        step, reason = findings.setup_failure
        yield SETUP_CURES[step].format(reason)
    elif findings.cards is None:
        yield (
            "No Gaudi software: habana_frameworks is not installed, so training here uses no HPU. On a Gaudi machine, "
            "use the Python of Intel's installer or image, or a virtual environment with --system-site-packages."
        )
    elif findings.cards == 0:
        yield "The Gaudi software sees no card. Check the driver with hl-smi; a container needs --runtime=habana."
    if findings.pair_failure:
        yield (
            f"Two ranks did not start ({findings.pair_failure}). See with hl-smi which cards are free, and name two in "
            "HABANA_VISIBLE_MODULES."
        )
    if failed := [name for name, outcome in findings.outcomes.items() if outcome["status"] == "fail"]:
        names = ", ".join(f"the bench's {name} mode" if name in BENCH_MODES else name for name in failed)
        yield f"Failed: {names}. Leave these features off, and report the output of gaudi-doctor --json."
    if "fsdp2" in failed or ("te_fsdp2" in failed and "te_fsdp1" not in failed):
        also = " Its trial failed too, which leaves DeepSpeed's ZeRO." if "fsdp1" in failed else ""
        yield f'fsdp=True means FSDP2. The way out is the older version: fsdp_config={{"version": 1}}.{also}'


def _versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "optimum-gaudi": __version__} | dict.fromkeys(PACKAGES)
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _variables() -> dict[str, str]:
    values = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    return values | {name: "set" for name in PATH_VARIABLES if name in os.environ}


def _anonymized(value: str) -> str:
    """The text without what an error message may have picked up: secrets, folders, addresses and names."""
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
