"""Runs the doctor's stages in child processes, so that a crash or a hang in native code costs one trial only."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

BENCH_MODES = ("eager", "compiled", "fp8")
# With these, the bridge would take a child for a rank of some other job.
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "OMPI_COMM_WORLD_")
_SETUP_STEPS = ("python", "torch", "package", "bridge", "card")


@dataclass
class Findings:
    """What has been found so far. A child saves this before each step, so the parent knows in which one it died."""

    cards: int | None = None  # None without the Gaudi software.
    card: str | None = None
    simulated: bool = False
    mode: str | None = None
    ranks: int = 0  # That the hccl and FSDP trials ran on.
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)  # Of trials and of BENCH_MODES.
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    logs: dict[str, list[str]] = field(default_factory=dict)
    setup_failure: tuple[str, str] | None = None  # One of _SETUP_STEPS, and why it failed.
    pair_failure: str | None = None  # Why two ranks did not start.
    running: str = "python"  # A set-up step, a trial or a mode. Empty once the child has finished.

    def fail(self, reason: str) -> None:
        if self.running in _SETUP_STEPS:
            self.setup_failure = self.setup_failure or (self.running, reason)
        else:
            self.outcomes.setdefault(self.running, {"status": "fail", "reason": reason})

    def save(self, path: Path, running: str) -> None:
        self.running = running
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        return cls(**json.loads(path.read_text()))


def examine(timeout: float, bench: bool) -> Findings:
    """A card serves one process, so each stage starts only when the one before it has ended."""
    findings = run_stage("one_card", Findings(), timeout)
    if findings.card is None:
        return findings
    findings = run_group(run_stage("in_graphs", findings, timeout), timeout)
    return run_bench(findings, timeout) if bench else findings


def run_group(findings: Findings, timeout: float) -> Findings:
    modules = os.environ.get("HABANA_VISIBLE_MODULES") or "0,1"
    if (findings.cards or 0) > 1 and "," in modules and not findings.setup_failure:
        findings = run_stage("group", findings, timeout, ranks=2)
        if not findings.setup_failure:
            return findings
        findings.pair_failure, findings.setup_failure = findings.setup_failure[1], None
    return run_stage("group", findings, timeout)


def run_bench(findings: Findings, timeout: float) -> Findings:
    """A process for each mode gives it its own peak memory and counters."""
    for mode in () if findings.setup_failure else BENCH_MODES:
        findings = run_stage(mode, findings, timeout)
        if findings.setup_failure:
            findings.outcomes[mode] = {"status": "fail", "reason": findings.setup_failure[1]}
            findings.setup_failure = None
    return findings


def run_stage(stage: str, findings: Findings, timeout: float, ranks: int = 1) -> Findings:
    """Start the stage's children, and start them again after each trial that ends them."""
    findings.running = "python"
    while findings.running and not findings.setup_failure and stage not in findings.outcomes:
        with tempfile.TemporaryDirectory(prefix="gaudi-doctor-") as folder:
            findings = _launch(stage, findings, timeout, [Path(folder, f"{rank}.json") for rank in range(ranks)])
    return findings


def _environment(stage: str, rank: int, ranks: int) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HCCL_SOCKET_IFNAME": "lo"}
    if stage == "in_graphs":
        variables["PT_TE_CUSTOM_OP"] = "1"  # The engine reads it when it is imported.
    if ranks > 1:
        variables.pop("HLS_MODULE_ID", None)  # It would send both ranks to the same card.
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return variables


def _launch(stage: str, findings: Findings, timeout: float, paths: list[Path]) -> Findings:
    """Run one child for each path. Returns the findings of the one that failed first, or else of rank 0."""
    children: dict[Path, subprocess.Popen[bytes]] = {}
    try:
        for rank, path in enumerate(paths):
            findings.save(path, running="python")
            # Output goes to a file: a pipe would stay open for as long as any process that the vendor code forks.
            with path.with_suffix(".log").open("wb") as log:
                children[path] = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.child", stage, str(path)],
                    env=_environment(stage, rank, len(paths)),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        path, code = _wait(children, timeout)
    finally:
        for child in children.values():
            with suppress(ProcessLookupError, PermissionError):  # It has ended, with all that it started.
                os.killpg(child.pid, signal.SIGKILL)
        for child in children.values():
            child.wait()
    findings = Findings.load(path)
    if findings.running:
        findings.fail(_cause_of_death(code, path.with_suffix(".log").read_text(errors="replace"), timeout))
    return findings


def _wait(children: dict[Path, subprocess.Popen[bytes]], timeout: float) -> tuple[Path, int | None]:
    """Until all have ended, one has failed, or one has saved nothing for `timeout`. The code is None for a hang."""
    while True:
        codes = {path: child.poll() for path, child in children.items()}
        if all(code == 0 for code in codes.values()):
            return next(iter(codes)), 0
        # A rank that loses its peer fails too, but later.
        for saved, path in sorted((path.stat().st_mtime, path) for path in codes):
            if codes[path] or (codes[path] is None and time.time() - saved > timeout):
                return path, codes[path]
        time.sleep(0.05)


def _cause_of_death(code: int | None, output: str, timeout: float) -> str:
    if code is None:
        return f"no answer in {timeout:g} s (--timeout)"
    cause = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
    return f"the process {cause}" + "".join(f"; its last line: {line}" for line in output.strip().splitlines()[-1:])
