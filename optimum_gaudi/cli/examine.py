"""Runs gaudi-doctor's trials in a child process, so that a crash or a hang in native code costs one trial only."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import SkipTest

# With these, the bridge would take the child for a rank of some job.
JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "OMPI_COMM_WORLD_")


@dataclass
class Findings:
    facts: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, dict[str, str]] = field(default_factory=dict)
    # The step before the trials that failed ("python", "torch", "package", "bridge" or "card"), and why.
    obstacle: tuple[str, str] | None = None
    running: str | None = "python"
    trials_began: bool = False

    def fail(self, reason: str) -> None:
        step = str(self.running)
        if self.trials_began:
            self.trials[step] = {"status": "fail", "reason": reason}
        else:
            self.obstacle = (step, reason)


def examine(timeout: float) -> Findings:
    """Start the child, and start it again after each trial that ends it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(JOB_VARIABLES)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HCCL_SOCKET_IFNAME": "lo"}
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="gaudi-doctor-") as folder:
        path = Path(folder, "findings.json")
        while findings.running and not findings.obstacle:
            _save(Findings(findings.facts, findings.trials), path)
            # Output goes to a file: a pipe would stay open for as long as any process that the vendor code forks.
            with tempfile.TemporaryFile("w+", errors="replace") as log:
                command = [sys.executable, "-P", "-m", __name__, str(path), str(timeout)]
                code = subprocess.call(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                log.seek(0)
                findings = Findings(**json.loads(path.read_text()))
                if findings.running:
                    findings.fail(_cause_of_death(code, log.read(), timeout))
    return findings


def _cause_of_death(code: int, output: str, timeout: float) -> str:
    if "Timeout (" in output:
        return f"no answer in {timeout:g} s (--timeout)"
    cause = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
    return f"the process {cause}" + "".join(f"; its last line: {line}" for line in output.strip().splitlines()[-1:])


def _save(findings: Findings, path: Path) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(asdict(findings)))
    draft.replace(path)


def _work(findings: Findings, path: Path, timeout: float) -> None:
    def attempt(step: str, action: Callable[[], Any]) -> bool:
        findings.running = step
        _save(findings, path)
        faulthandler.dump_traceback_later(timeout, exit=True)  # unlike a signal handler, it interrupts native code
        try:
            action()
        except SkipTest as skip:
            findings.trials[step] = {"status": "skip", "reason": str(skip)}
        except Exception as error:
            findings.fail(f"{type(error).__name__}: {' '.join(str(error).split())}")
        else:
            return True
        return False

    checks = partial(import_module, "optimum_gaudi.devices.hpu_checks")
    if not (
        attempt("torch", partial(import_module, "torch"))
        and attempt("package", checks)
        and attempt("bridge", lambda: findings.facts.update(checks().survey()))
        and findings.facts.get("cards")
        and attempt("card", lambda: findings.facts.update(card=checks().card_name()))
    ):
        return
    findings.trials_began = True
    for name in checks().TRIALS:
        if name not in findings.trials and attempt(name, partial(checks().run_trial, name)):
            findings.trials[name] = {"status": "pass", "reason": ""}


def _child(path: Path, timeout: float) -> None:
    findings = Findings(**json.loads(path.read_text()))
    _work(findings, path, timeout)
    findings.running = None
    _save(findings, path)


if __name__ == "__main__":
    _child(Path(sys.argv[1]), float(sys.argv[2]))
