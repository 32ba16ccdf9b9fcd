"""One stage of the doctor, in a process that holds a card. Usage: child.py STAGE FINDINGS_FILE"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import SkipTest

from .runner import BENCH_MODES, Findings

_SET_PARENT_DEATH_SIGNAL = 1


def _open_card(findings: Findings, begin: Callable[[str], None]) -> bool:
    begin("torch")
    import_module("torch")
    begin("package")
    import_module("transformers.modeling_utils")
    import_module("accelerate")
    import_module("..devices", __package__)
    from . import bridge

    begin("bridge")
    if (cards := bridge.count_cards()) is None:
        return False
    findings.cards, findings.mode = cards, bridge.mode()
    if cards:
        begin("card")
        bridge.hpu().init()
        findings.card, findings.simulated = bridge.hpu().get_device_name(), bridge.is_simulated()
    return cards > 0


def _work(stage: str, findings: Findings, path: Path) -> Mapping[str, Callable[[], None]]:
    findings.save(path, running="package")
    if stage in BENCH_MODES:
        from .bench import measure

        return {stage: partial(measure, stage, findings, progress=partial(findings.save, path, stage))}
    if stage == "group":
        from .group_trials import Group

        group = Group(path.with_name("store"))
        findings.ranks = group.size
        return group.trials()
    from .trials import STAGES

    return STAGES[stage]


def run(stage: str, path: Path) -> None:
    findings = Findings.load(path)
    begin = partial(findings.save, path)

    def fail(error: Exception, fatal: bool) -> None:
        findings.fail(f"{type(error).__name__}: {' '.join(str(error).split())}")
        if fatal:
            begin(findings.running)
            os._exit(1)  # An orderly exit could wait for the other rank, which waits for this one.

    try:
        work = _work(stage, findings, path) if _open_card(findings, begin) else {}
    except Exception as error:
        return fail(error, fatal=True)
    for name in [name for name in work if name not in findings.outcomes]:
        begin(name)
        try:
            import_module("torch").manual_seed(0)
            work[name]()
            findings.outcomes[name] = {"status": "pass", "reason": ""}
        except SkipTest as skip:
            findings.outcomes[name] = {"status": "skip", "reason": str(skip)}
        except Exception as error:
            fail(error, fatal=stage == "group" and findings.ranks > 1)
    begin("")


if __name__ == "__main__":
    if sys.platform == "linux":  # Even a doctor that is killed must not leave a card taken.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    run(sys.argv[1], Path(sys.argv[2]))
