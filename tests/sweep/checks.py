"""What the sweep asks of one saved model. Stock Trainer in one process is the oracle."""

import json
import logging
import math
import re
import warnings
from pathlib import Path

import torch
import transformers as hf

import optimum_gaudi
from optimum_gaudi import GaudiTrainer, GaudiTrainerMixin, GaudiTrainingArguments

from ..support.internals import pretend_to_compile_per_shape
from ..support.observe import messages, token_shapes
from ..support.ranks import rank
from ..support.runs import forget_earlier_runs
from .tiny import WINDOW, save_tiny

logger = logging.getLogger("optimum_gaudi")
_SHORT, _LONG = (WINDOW - 1, 4, 7, 3), (5, 2 * WINDOW - 2, WINDOW + 2, 4)
BATCHES = [(lengths, side) for lengths in (_SHORT, _LONG) for side in ("right", "left")]
_ROWS = len(_SHORT)
_STOCK_RUN = "stock_run.pt"
_SETTINGS = {
    "per_device_train_batch_size": _ROWS,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "remove_unused_columns": False,
    "optim": "sgd",
    "learning_rate": 0.0,  # every batch meets the same weights, so a difference points at its batch
    "max_grad_norm": 1e9,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


def _rows(pad_token):
    generator = torch.Generator().manual_seed(0)
    for lengths, side in BATCHES:
        for length in lengths:
            tokens = torch.randint(4, 100, (length,), generator=generator)
            labels = tokens.masked_fill(torch.arange(length) < length // 3, -100)
            margins = (0, max(lengths) - length) if side == "right" else (max(lengths) - length, 0)
            columns = {
                "input_ids": (tokens, pad_token),
                "attention_mask": (tokens * 0 + 1, 0),
                "labels": (labels, -100),
            }
            yield {key: torch.nn.functional.pad(row, margins, value=fill) for key, (row, fill) in columns.items()}


class _Gradients(hf.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append({name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None})


class _ReadsLogits(hf.Trainer):
    """Cross-entropy, and a z-loss on every real token."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, real = inputs.pop("labels"), inputs["attention_mask"].bool()
        logits = model(**inputs).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return loss + 0.01 * logits[real].logsumexp(-1).square().mean()


class _GaudiReadsLogits(GaudiTrainerMixin, _ReadsLogits):
    pass


def _trainer(folder, stock=False, own_loss=False, **settings):
    args = (hf.TrainingArguments if stock else GaudiTrainingArguments)(str(folder), **_SETTINGS | settings)
    config, model_class = hf.AutoConfig.from_pretrained(folder), hf.AutoModelForCausalLM
    if type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:  # the text part of a larger model
        model_class = getattr(hf, config.architectures[0])
    if stock:
        model = model_class.from_pretrained(folder, dtype=torch.float32)
    else:
        model = optimum_gaudi.from_pretrained(model_class, folder)
    pad_token = max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)
    theirs, ours = (_ReadsLogits, _GaudiReadsLogits) if own_loss else (hf.Trainer, GaudiTrainer)
    trainer = (theirs if stock else ours)(model=model, args=args, train_dataset=list(_rows(pad_token)))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def _logged(trainer, key):
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


def _run(trainer):
    """Each batch's loss and gradients."""
    gradients = _Gradients()
    trainer.add_callback(gradients)
    trainer.train()
    return list(zip(_logged(trainer, "loss"), gradients.steps, strict=True))


def _norm(tensors):
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))


def difference(ours, stock):
    """The first difference beyond rounding, if there is one."""
    for (lengths, side), (loss, gradients), (true_loss, true_gradients) in zip(BATCHES, ours, stock, strict=True):
        batch = f"on the {side}-padded batch of width {max(lengths)}"
        if not math.isclose(loss, true_loss, rel_tol=1e-5):
            return f"loss {loss:.6f}, not {true_loss:.6f}, {batch}"
        if odd := gradients.keys() ^ true_gradients.keys():
            return f"only one of the runs has a gradient for {min(odd)} {batch}"
        floor = 1e-6 * _norm(true_gradients.values())  # some gradients are zero but for rounding
        for name, true in true_gradients.items():
            if not (gradients[name] - true).norm() <= 1e-3 * true.norm() + floor:
                return f"the gradient of {name} differs {batch}"
    return None


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()).partition('. ')[0][:160]}"


def _stock(folder, own_loss=False):
    run = _run(_trainer(folder, stock=True, own_loss=own_loss))
    if not all(math.isfinite(loss + _norm(gradients.values())) for loss, gradients in run):
        raise FloatingPointError("its loss or gradients are not finite")
    return run


def _verdicts(said):
    """The last word on each shortcut: "on", or the reason against it."""
    verdicts = {}
    for message in said:
        if used := re.search(r"Less work for the same loss: (.*)\.", message):
            verdicts |= dict.fromkeys(used[1].split(", "), "on")
        elif refused := re.search(r"(\w+) (?:is off|adds only rows): (.*)\.", message, re.DOTALL):
            verdicts[refused[1]] = refused[2]
    return verdicts


def _defaults(folder, stock, compiles_per_shape=False, own_loss=False):
    trainer = _trainer(folder, own_loss=own_loss)
    if compiles_per_shape:
        pretend_to_compile_per_shape(trainer)
    with messages() as said, token_shapes(trainer.model) as shapes:
        run = _run(trainer)
    # For a model that it does not take for a causal language model, the trainer uses buckets without a word.
    unsaid = {"shape_buckets": "on"} if compiles_per_shape else {}
    verdicts = unsaid | _verdicts(said)
    # A shortcut counts only if it shows in the shapes.
    given = {(len(lengths), max(lengths)) for lengths, _ in BATCHES}
    shortcut = "shape_buckets" if compiles_per_shape else "skip_padding"
    if verdicts.get(shortcut) == "on" and shapes and set(shapes) <= given:
        leaves = (re.search(rf"{shortcut} leaves a batch as it is when (.*)\.", message) for message in said)
        verdicts[shortcut] = next((found[1] for found in leaves if found), "no batch is reshaped")
    return {"fault": difference(run, stock), "verdicts": verdicts, "shapes": shapes}


def _own_loss(folder):
    stock = _stock(folder, own_loss=True)
    forget_earlier_runs()
    result = _defaults(folder, stock, own_loss=True)
    forget_earlier_runs()
    return result | {"fault": result["fault"] or _defaults(folder, stock, True, own_loss=True)["fault"]}


def _train_for_summary(trainer):
    with messages() as said:
        trainer.train()
    return "".join(message for message in said if "Set-up" in message)


def _fp8(folder):
    trainer = _trainer(folder, fp8=True, max_steps=2, learning_rate=1e-3, max_grad_norm=1.0)
    percent = re.search(r"(\d+)% of the matrix weights", _train_for_summary(trainer))[1]
    values = _logged(trainer, "loss") + _logged(trainer, "grad_norm")
    finite = len(values) == 4 and all(map(math.isfinite, values))
    return {"fault": None if finite else "not finite", "share": int(percent) / 100}


def _attempt(check, *arguments):
    try:
        return check(*arguments)
    except Exception as error:
        logger.debug("%s failed", check.__name__, exc_info=True)
        return {"fault": describe(error)}
    finally:
        forget_earlier_runs()


def _on_two_ranks(stock):
    """What ranks log that take the batches in pairs, which have equally many labels."""
    pairs = list(zip(stock[::2], stock[1::2], strict=True))
    return {
        "loss": [(first[0] + second[0]) / 2 for first, second in pairs],
        "grad_norm": [_norm(a.get(n, 0) + b.get(n, 0) for n in a | b) / 2 for (_, a), (_, b) in pairs],
    }


def in_one_process(model_type, folder, **changes):
    """Saves the model to `folder`, and checks all but FSDP."""
    if failure := _attempt(save_tiny, model_type, folder, changes):
        return {"skipped": f"Not built: {failure['fault']}"}
    if isinstance(stock := _attempt(_stock, folder), dict):
        return {"skipped": f"Stock Trainer fails: {stock['fault'].replace(str(folder), 'the folder')}"}
    torch.save(stock, Path(folder, _STOCK_RUN))
    return {
        "defaults": _attempt(_defaults, folder, stock),
        "buckets": _attempt(_defaults, folder, stock, True),
        "own_loss": _attempt(_own_loss, folder),
        "fp8": _attempt(_fp8, folder),
        "on_two_ranks": _on_two_ranks(stock),
    }


def under_fsdp(folder, expected):
    """`expected` is what stock logs."""
    trainer = _trainer(folder, fsdp=True)
    summary = _train_for_summary(trainer)
    fault = None
    for key, tolerance in (("grad_norm", 1e-3), ("loss", 1e-5)):
        found = _logged(trainer, key)
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(found, expected[key], strict=True)):
            fault = f"{key} {found}, not {expected[key]}"
    return {"fault": fault, "units": sum(map(int, re.findall(r"(\d+) x ", summary.partition("wrapping")[2])))}


def with_cut_rows(folder, _):
    """Some architectures have weights that text leaves unused, for which DDP must search."""
    trainer = _trainer(folder, context_parallel_size=2, ddp_find_unused_parameters=True)
    try:
        with messages() as said:
            run = _run(trainer)
    except ValueError as error:
        if refused := re.match(r"context_parallel_size=2 cannot be used with this \w+: (.*)\. Drop", str(error)):
            return {"fault": None, "verdicts": {"context_parallel_size": refused[1]}}
        raise
    uncut = (re.search(r"does not cut a call when (.*), so each", message) for message in said)
    verdict = next((found[1] for found in uncut if found), "on")
    fault = difference(run, torch.load(Path(folder, _STOCK_RUN)))
    return {"fault": fault, "verdicts": {"context_parallel_size": verdict}}


ON_TWO_RANKS = {"fsdp": under_fsdp, "context": with_cut_rows}


def on_each_rank(check, jobs, progress):
    """`jobs` maps a model's folder to what stock logs; each gets a line in the file `progress`."""
    quieten()
    for folder, expected in jobs.items():
        result = ON_TWO_RANKS[check](folder, expected)
        if rank() == 0:
            with Path(progress).open("a") as file:
                print(json.dumps(result), file=file)
        torch.distributed.barrier()  # the line is written before the next model can fail


def quieten():
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    logger.setLevel("ERROR")
    warnings.simplefilter("ignore")


def faults(result):
    checks = ("defaults", "buckets", "own_loss", "fp8", *ON_TWO_RANKS)
    return {check: result[check]["fault"] for check in checks if result.get(check, {}).get("fault")}
