"""Runs the trials in a child process, so that a crash or a hang in native code costs one trial only."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from unittest import SkipTest

# With these, the bridge would take the child for a rank of some job.
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "OMPI_COMM_WORLD_")
_SETUP_STEPS = ("python", "torch", "package", "bridge", "card")


@dataclass
class Findings:
    """What the child has found so far. It saves this before each step, so the parent knows in which one it died."""

    cards: int | None = None  # None without the Gaudi software.
    card: str | None = None
    mode: str | None = None
    trials: dict[str, dict[str, str]] = field(default_factory=dict)
    setup_failure: tuple[str, str] | None = None  # One of _SETUP_STEPS, and why it failed.
    running: str = "python"  # A set-up step or a trial. Empty once the child has finished.

    def fail(self, reason: str) -> None:
        if self.running in _SETUP_STEPS:
            self.setup_failure = (self.running, reason)
        else:
            self.trials[self.running] = {"status": "fail", "reason": reason}

    def save(self, path: Path, running: str) -> None:
        self.running = running
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)


def run_trials(timeout: float) -> Findings:
    """Start the child, and start it again after each trial that ends it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HCCL_SOCKET_IFNAME": "lo"}
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="gaudi-doctor-") as folder:
        path = Path(folder, "findings.json")
        while findings.running and not findings.setup_failure:
            findings.save(path, running="python")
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
    if "Timeout (" in output:  # faulthandler's words
        return f"no answer in {timeout:g} s (--timeout)"
    cause = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
    return f"the process {cause}" + "".join(f"; its last line: {line}" for line in output.strip().splitlines()[-1:])


def _run_in_child(findings: Findings, path: Path, timeout: float) -> None:
    def begin(step: str) -> None:
        findings.save(path, running=step)
        faulthandler.dump_traceback_later(timeout, exit=True)  # Unlike a signal handler, it interrupts native code.

    try:
        begin("torch")
        torch = import_module("torch")
        begin("package")
        import_module("transformers.modeling_utils")  # No trial needs these two, but training does.
        import_module("accelerate")
        from . import bridge, trials

        begin("bridge")
        if (cards := bridge.count_cards()) is not None:
            findings.cards, findings.mode = cards, bridge.mode()
        if not cards:
            return
        begin("card")
        findings.card = bridge.hpu().get_device_name()
    except Exception as error:
        findings.fail(_one_line(error))
        return

    for name in [name for name in trials.TRIALS if name not in findings.trials]:
        begin(name)
        try:
            torch.manual_seed(0)
            trials.TRIALS[name]()
            findings.trials[name] = {"status": "pass", "reason": ""}
        except SkipTest as skip:
            findings.trials[name] = {"status": "skip", "reason": str(skip)}
        except Exception as error:
            findings.fail(_one_line(error))


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    found = Findings(**json.loads(file.read_text()))
    _run_in_child(found, file, float(sys.argv[2]))
    found.save(file, running="")
