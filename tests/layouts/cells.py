"""Kinds of model crossed with layouts, and what becomes of each cell when it runs."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers as hf

from ..support.ranks import RanksFailed
from ..support.runs import leaving_no_state
from .script import SHORT_BATCHES, WEIGHT_TOLERANCE, differences, differences_after_resuming, gist, learned, run_script

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# kind: (its name in the docs, its LoRA)
MODELS = {
    "llama": ("Decoder", {"task_type": "CAUSAL_LM"}),
    "mixtral": ("Mixture of experts", {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}),
    "llava": ("Vision-language, with text-only rows", True),
    "t5": ("Encoder-decoder", {"task_type": "SEQ_2_SEQ_LM"}),
    "whisper": ("Speech", True),
    "bert": ("Encoder classifier", {"task_type": "SEQ_CLS"}),
    "vit": ("Vision", {"modules_to_save": ["classifier"]}),
    "qlora": ("Decoder saved in 4 bits", {"task_type": "CAUSAL_LM"}),
}
MODES = {"full": "full", "lora": "LoRA"}
# layout: (its name in the docs, how else a message may name it)
COLUMNS = {
    "ddp": ("DDP", r"without (FSDP|fsdp|sharding)"),
    "fsdp1": ("FSDP1", r"version\W+1"),
    "fsdp2": ("FSDP2", r"version\W+2"),
    "zero2": ("ZeRO-2", r"stage\W+2"),
    "zero3": ("ZeRO-3", r"stage\W+3"),
}
EQUAL, REFUSED, STOCK_CANNOT, DIFFERS, CRASHES = "equal", "refused", "stock cannot", "differs", "crashes"
DEADLINE = 120  # seconds for one run of the script; generating under ZeRO-3 on busy cores can take over 40


class Cell(NamedTuple):
    kind: str
    mode: str
    layout: str

    def __str__(self):
        return "-".join(self)

    @property
    def stock_trains(self):
        return (self.kind, self.mode) != ("qlora", "full")


CELLS = [Cell(kind, mode, layout) for kind in MODELS for mode in MODES for layout in COLUMNS]


@dataclass
class Outcome:
    verdict: str
    detail: str = ""  # its first line is the gist

    @property
    def entry(self):
        """What the docs say of it: the verdict, and the first sentence of a refusal."""
        sentence = re.split(r"(?<=\.) ", " ".join(self.detail.split()))[0]
        return self.verdict, sentence if self.verdict == REFUSED else None


def advice(cell, message):
    """The cells of the other layouts that a message names."""
    named = [layout for layout, names in COLUMNS.items() if re.search("|".join(names), message)]
    return [cell._replace(layout=layout) for layout in named if layout != cell.layout]


class _Progress(hf.TrainerCallback):
    stepped = False

    def on_step_end(self, args, state, control, **kwargs):
        self.stepped = True


def _run_or_refusal(job, folder, sizes, cell):
    """A refusal is returned as its message, so that the ranks live on for the next cell."""
    progress = _Progress()
    try:
        return run_script(job, folder, sizes, callbacks=[progress])
    except ValueError as error:
        if progress.stepped or not advice(cell, str(error)):
            raise
        return str(error)


def _refusal(cell, results):
    messages = [result for result in results if isinstance(result, str)]
    if len(messages) < len(results):
        return Outcome(CRASHES, f"only some ranks refuse: {messages[0]}")
    if cell.layout == "fsdp2":
        return Outcome(CRASHES, f"FSDP2 must take every model, but refuses: {messages[0]}")
    return Outcome(REFUSED, messages[0])


def _crash(error):
    lines = str(error).strip().splitlines()
    raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return Outcome(CRASHES, f"{(raised or lines)[-1]}\n{error}")


class Matrix:
    """Runs cells, given the `job` and `on_layout` fixtures or their like. Stock runs once for a row of the table."""

    def __init__(self, job, on_layout, folder, deadline=DEADLINE, sizes=SHORT_BATCHES):
        self.job, self.on_layout, self.folder, self.deadline = job, on_layout, folder, deadline
        self.sizes, self.oracles = sizes, {}

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _stock(self, job, resume=None):
        with leaving_no_state():
            return run_script(job, self._new_folder(), self.sizes, stock=True, resume=resume)

    def _oracle(self, job):
        if (key := repr(job)) not in self.oracles:
            unbroken = self._stock(job)
            assert learned(job, unbroken) > 50 * WEIGHT_TOLERANCE, "stock learned too little to tell a wrong run"
            # Stock's resume skips the weights that a model renames when it is saved, and from_pretrained does not.
            resumed = self._stock(job if job.lora else replace(job, folder=unbroken.middle), resume=unbroken)
            found = gist(differences_after_resuming(resumed, unbroken, tolerance=1e-6))
            assert not found, f"stock's resumed run is no oracle: {found}"
            self.oracles[key] = unbroken, resumed
        return self.oracles[key]

    def run(self, cell, **changes):
        """The cell's outcome. `changes` are arguments that only our trainer gets."""
        job = self.job(cell.kind, lora=cell.mode == "lora" and MODELS[cell.kind][1])
        if not cell.stock_trains:
            with pytest.raises(ValueError, match="quantized"):
                self._stock(job)
            return Outcome(STOCK_CANNOT)
        try:
            return self._compare(cell, job.but(**changes), *self._oracle(job))
        except (RanksFailed, TimeoutError) as error:
            return _crash(error)

    def _compare(self, cell, job, stock, stock_resumed):
        def on_ranks(function, *args, **kwargs):
            return self.on_layout(
                cell.layout, function, job, self._new_folder(), self.sizes, *args, deadline=self.deadline, **kwargs
            )

        unbroken = on_ranks(_run_or_refusal, cell)
        if any(isinstance(result, str) for result in unbroken):
            return _refusal(cell, unbroken)
        resumed = on_ranks(run_script, resume=unbroken[0])
        found = list(differences(unbroken, stock))
        found += [f"after resuming, {text}" for text in differences_after_resuming(resumed[0], unbroken[0])]
        found += [f"against stock's resumed run, {text}" for text in differences(resumed, stock_resumed)]
        return Outcome(DIFFERS, "\n".join([gist(found), *found])) if found else Outcome(EQUAL)
