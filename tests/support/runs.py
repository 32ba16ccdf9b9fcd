"""One short training job, which stock Trainer (the oracle) and ours can both run."""

import copy
import gc
import os
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.tensor import DTensor

import optimum_gaudi
from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments, GaudiTrainer, GaudiTrainingArguments

from .internals import forget_loading_plan
from .models import KINDS, Regressor, add_lora, collate, examples

GLOBAL_BATCH = 6
DEFAULTS = {
    "max_steps": 4,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-6,  # keeps rounding noise in all-but-zero gradients from becoming whole updates
    "weight_decay": 0.01,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "optim": "adamw_torch",  # Intel's FusedAdamW applies epsilon a little differently; it has tests of its own
}


def forget_earlier_runs():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    forget_loading_plan()


@contextmanager
def leaving_no_state():
    """accelerate and the arguments keep state per process; no test may see another's."""
    environment = dict(os.environ)
    try:
        yield
    finally:
        forget_earlier_runs()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect()
        gc.freeze()  # each trainer collects garbage, which would walk all that this run imported


@dataclass
class Job:
    kind: str
    folder: str
    lora: bool | dict = False
    args: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)

    def but(self, **args):
        return replace(self, args=self.args | args)

    def saving(self, folder, **args):
        return self.but(**{"output_dir": str(folder), "save_strategy": "steps", "save_steps": 2} | args)

    @property
    def weights_file(self):
        return "adapter_model.safetensors" if self.lora else "model.safetensors"

    @property
    def task(self):
        return KINDS[self.kind][3]

    @property
    def is_seq2seq(self):
        return self.task in ("seq2seq", "speech")

    def arguments(self, stock=False):
        if self.is_seq2seq:
            kind = hf.Seq2SeqTrainingArguments if stock else GaudiSeq2SeqTrainingArguments
        else:
            kind = hf.TrainingArguments if stock else GaudiTrainingArguments
        replicas = int(os.environ.get("WORLD_SIZE", 1)) // self.args.get("tensor_parallel_size", 1)
        replicas //= self.args.get("context_parallel_size", 1)
        batch = GLOBAL_BATCH // max(replicas, 1)
        settings = DEFAULTS | {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
        # Compiling takes seconds for each shape. Its own tests pass None, which is the default.
        settings |= {"use_cpu": True} if stock else {"torch_compile": False}
        if self.task == "image-text":  # the order of the rows decides which ranks see an image
            settings["train_sampling_strategy"] = "sequential"
        settings |= self.args
        return kind(settings.pop("output_dir", None) or tempfile.mkdtemp(), **settings)

    def model(self, stock=False, **options):
        torch.manual_seed(0)
        if self.kind == "module":
            return Regressor()
        model_class, options = getattr(hf, KINDS[self.kind][0]), {"dtype": torch.float32} | self.loading | options
        if stock:
            model = model_class.from_pretrained(self.folder, **options)
        else:
            model = optimum_gaudi.from_pretrained(model_class, self.folder, **options)
        for module in model.modules() if self.kind == "qlora" else ():
            # On some CPUs bitsandbytes repacks a weight at its first evaluation, for a kernel that cannot train.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return add_lora(model, **(self.lora if isinstance(self.lora, dict) else {})) if self.lora else model

    def trainer(self, stock=False, model=None, trainer_class=None, args=None, **keywords):
        args = args or self.arguments(stock)
        if self.is_seq2seq:
            trainer_class = trainer_class or (hf.Seq2SeqTrainer if stock else GaudiSeq2SeqTrainer)
        trainer_class = trainer_class or (hf.Trainer if stock else GaudiTrainer)
        data = examples(self.task)
        keywords = {"train_dataset": data, "eval_dataset": data[:12], "data_collator": collate} | keywords
        return trainer_class(model=model or self.model(stock), args=args, **keywords)


@dataclass
class Result:
    losses: list
    norms: list
    local_share: float  # of the model's weights that this rank holds


def values_held(tensor):
    """How many of a tensor's values this rank stores."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel()


def result_of(trainer, total):
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    held = sum(map(values_held, trainer.model.parameters()))
    return Result([step["loss"] for step in steps], [step["grad_norm"] for step in steps], held / total)


def train(job, stock=False, resume=None, save=None, **keywords):
    trainer = job.trainer(stock, **keywords)
    total = sum(getattr(weight, "ds_numel", weight.numel()) for weight in trainer.model.parameters())
    trainer.train(resume_from_checkpoint=resume)
    if save:
        trainer.save_model(str(save))
    return result_of(trainer, total)


_oracles = {}  # for each job: its result, and the folder with its weights


def oracle(job, save=None, **keywords):
    """Stock Trainer on the CPU, in this process. A job that has no other input or output runs only once."""
    if keywords or "output_dir" in job.args:
        result = train(job, stock=True, save=save, **keywords)
    else:
        if (key := repr(job)) not in _oracles:
            folder = tempfile.TemporaryDirectory()
            _oracles[key] = train(job, stock=True, save=folder.name), folder
        result, folder = _oracles[key]
        if save:
            shutil.copytree(folder.name, save, dirs_exist_ok=True)
    forget_earlier_runs()
    return copy.deepcopy(result)


def assert_same_run(ours, theirs, tolerance=1e-5):
    assert len(theirs.losses) > 1
    torch.testing.assert_close(ours.losses, theirs.losses, atol=tolerance, rtol=0)
    torch.testing.assert_close(ours.norms, theirs.norms, atol=0, rtol=100 * tolerance)


def assert_same_files(ours, theirs, name="model.safetensors", tolerance=1e-4):
    from safetensors.torch import load_file

    torch.testing.assert_close(load_file(f"{ours}/{name}"), load_file(f"{theirs}/{name}"), atol=tolerance, rtol=0)
