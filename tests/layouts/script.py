"""A user's whole script, which stock Trainer and ours both run, and the comparison of what it leaves behind."""

import json
import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file

from ..support.models import collate, examples

# Rows to train on, and to evaluate. With six to a batch, an epoch ends on five, which two ranks cannot share evenly.
# Evaluation ends on one, which leaves a rank with none.
SHORT_BATCHES, WHOLE_BATCHES = (23, 7), (24, 6)
MIDDLE, END = 3, 6  # a resumed run starts within an epoch, takes the short batch, and goes on into the next epoch
WIDTH = 24  # total_flos counts padding, which would otherwise depend on the rows that share a rank
ARGUMENTS = {
    "max_steps": END,
    "learning_rate": 5e-3,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.5,  # enough to show on a weight that has no gradient, which stock leaves alone
    "eval_strategy": "steps",
    "eval_steps": MIDDLE,
    "save_strategy": "steps",
    "save_steps": MIDDLE,
    "include_num_input_tokens_seen": "non_padding",
}
GENERATING = {"predict_with_generate": True, "generation_max_length": 5}
WEIGHT_TOLERANCE, NUMBER_TOLERANCE = 5e-5, 1e-4
MEASURED = re.compile("runtime|second|mfu|preparation_time|memory")  # differs from one run to the next


@dataclass
class Run:
    """What one process logged, and the folder that the run wrote."""

    log: list
    folder: Path
    weights_file: str

    @property
    def middle(self):
        return str(self.folder / f"checkpoint-{MIDDLE}")

    def weights(self):
        return load_file(self.folder / "saved" / self.weights_file)

    def state(self, checkpoint=""):
        state = json.loads((self.folder / checkpoint / "trainer_state.json").read_text())
        del state["train_batch_size"]  # one rank's rows, by definition
        return state


def _rows(task, count):
    rows = examples(task, count)
    if task == "seq2seq":  # its usual labels all have one length
        return [row | {"labels": row["input_ids"][:0:-1]} for row in rows]
    return rows


def _metrics(output):
    """Numbers that change if an example is missing, counted twice, out of order, or predicted differently."""
    labels, predictions = output.label_ids, output.predictions
    predictions = predictions[0] if isinstance(predictions, tuple) else predictions
    if predictions.dtype.kind == "f":  # logits, which mean nothing where there is no label
        values = np.take_along_axis(predictions, labels.clip(min=0)[..., None], axis=-1)[..., 0]
        values = np.where(labels == -100, 0, np.exp(values))
    else:
        values = predictions.clip(min=0)

    def by_place(array):
        return float(np.arange(1, len(array) + 1) @ array.reshape(len(array), -1).sum(axis=1))

    return {"rows": len(labels), "labels": by_place(labels.clip(min=0)), "predictions": by_place(values)}


def run_script(job, folder, sizes, stock=False, resume=None, callbacks=None):
    job = job.but(**ARGUMENTS | (GENERATING if job.is_seq2seq else {}) | job.args, output_dir=str(folder))
    rows = _rows(job.task, sizes[0])
    trainer = job.trainer(
        stock,
        train_dataset=rows,
        eval_dataset=rows[: sizes[1]],
        data_collator=partial(collate, width=WIDTH),
        compute_metrics=_metrics,
        callbacks=callbacks,
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and resume.middle)
    trainer.evaluate()
    trainer.save_model(str(folder / "saved"))
    trainer.save_state()
    return Run(trainer.state.log_history, folder, job.weights_file)


def number_differences(ours, theirs, where):
    """Each of stock's values that we lack or have otherwise. We may log more keys than stock."""
    if isinstance(theirs, dict):
        for key in theirs:
            if key not in ours:
                yield f"{where} lacks {key}"
            elif not MEASURED.search(key):
                yield from number_differences(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list):
        if len(ours) != len(theirs):
            yield f"{where} has {len(ours)} entries, not {len(theirs)}"
        else:
            for index, pair in enumerate(zip(ours, theirs, strict=True)):
                yield from number_differences(*pair, f"{where}[{index}]")
    elif isinstance(theirs, float) and isinstance(ours, int | float):
        if not math.isclose(ours, theirs, rel_tol=NUMBER_TOLERANCE):
            yield f"{where} is {ours:.7g}, not {theirs:.7g}"
    elif ours != theirs:
        yield f"{where} is {ours}, not {theirs}"


def gaps(ours, theirs):
    return {name: (ours[name] - weight).abs().max().item() for name, weight in theirs.items()}


def weight_differences(ours, theirs, where, tolerance=WEIGHT_TOLERANCE):
    forms = [{(name, weight.shape, weight.dtype) for name, weight in side.items()} for side in (ours, theirs)]
    if odd := forms[0] ^ forms[1]:
        yield f"{where} differ in name, shape or dtype: {min(odd, key=str)}"
    elif far := {name: gap for name, gap in gaps(ours, theirs).items() if not gap <= tolerance}:
        worst = max(far, key=far.get)
        yield f"{where} differ in {len(far)} of {len(theirs)} tensors, by {far[worst]:.2g} in {worst}"


def differences(ranks, stock):
    """Between a run, as each of its ranks saw it, and stock's."""
    yield from weight_differences(ranks[0].weights(), stock.weights(), "the saved weights")
    for rank, run in enumerate(ranks):
        yield from number_differences(run.log, stock.log, f"rank {rank}'s log")
    for path in sorted(stock.folder.rglob("trainer_state.json")):
        path = path.relative_to(stock.folder)
        yield from number_differences(ranks[0].state(path.parent), stock.state(path.parent), str(path))


def differences_after_resuming(resumed, unbroken, tolerance=0):
    last = f"checkpoint-{END}"  # the summary that follows it has a train_loss of the resumed steps only, as in stock
    yield from weight_differences(resumed.weights(), unbroken.weights(), "the weights", tolerance)
    yield from number_differences(resumed.state(last), unbroken.state(last), last)


def gist(found):
    """The first difference in each key or set of weights: most are seen on both ranks, at each step, in each file."""
    firsts = {}
    for text in found:
        firsts.setdefault(re.split(r" is | differ | has ", text)[0].rpartition(".")[2], text)
    return "; ".join(firsts.values())


def learned(job, run):
    """How far stock's run moved its typical weight tensor."""
    job.model(stock=True).save_pretrained(run.folder / "untrained")
    moves = gaps(load_file(run.folder / "untrained" / job.weights_file), run.weights())
    return torch.tensor(list(moves.values())).median().item()
