"""A user's script that calls a plain `trainer.train()`, and a saboteur that strikes once in each start of the job.

Usage: faulty_script.py FOLDER, which holds a pickled `Job` and the list of faults.
"""

import gc
import json
import os
import pickle
import resource
import signal
import sys
import threading
from pathlib import Path

gc.disable()  # with the next line, this halves the time that a start takes
sys.modules.update(dict.fromkeys(["bitsandbytes", "datasets", "deepspeed", "pandas", "peft", "scipy", "sklearn"]))

import transformers as hf  # noqa: E402

import tests.support.runs  # noqa: E402, F401

gc.freeze()
gc.enable()
FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


class Saboteur(hf.TrainerCallback):
    """Strikes at its step: after `delay` seconds, or at the next save's `change`th change to a file."""

    def __init__(self, kind, rank, step, delay=0, change=None):
        self.kind, self.rank, self.step, self.delay, self.change = kind, rank, step, delay, change
        self.counting = False

    def on_step_end(self, args, state, control, **_):
        if self.rank != RANK or state.global_step != self.step:
            return
        if self.change is None:
            threading.Timer(self.delay, self.strike).start()
        else:
            self.counting = True
            sys.addaudithook(self.audit)

    def audit(self, event, details):
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or event == "open"
        if self.counting and changes and "_incomplete" in str(details[0]):
            self.change -= 1
            if self.change < 0:
                self.counting = False
                self.strike()

    def strike(self):
        in_save = (FOLDER / "out/_incomplete").exists()
        with (FOLDER / "struck").open("a") as log:
            log.write(json.dumps([self.kind, in_save]) + "\n")
        if self.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
            return
        if self.kind == "kill all":
            os.kill(int((FOLDER / f"pid{1 - RANK}").read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGSTOP if self.kind == "stop" else signal.SIGKILL)


(FOLDER / f"pid{RANK}").write_text(str(os.getpid()))
job, faults = pickle.loads((FOLDER / "job").read_bytes())
start = int(os.environ.get("GAUDI_SPAWN_RESTART", 0))
trainer = job.trainer(callbacks=[Saboteur(**fault) for fault in faults[start : start + 1]])
trainer.train()
trainer.save_model(str(FOLDER / "final"))
