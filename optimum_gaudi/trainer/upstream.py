"""All that we assume of stock Trainer beyond its public methods, and the check that it still holds.

Where stock has no method to override, an attribute of the trainer or its arguments is swapped for a while. Every
such swap is here, with its reason. The reasons hold for transformers 5.25 to 5.27.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import nn
from transformers import Trainer, TrainerState, TrainingArguments

from .. import ranks
from ..batching.known import Foreign, class_name, foreign_origin
from ..devices.base import Device, OptimizerChoice
from ..internals.distributed import forget_fsdp_plugin
from ..internals.names import NAMES, check_names, incompatible
from ..overrides import environment, override
from ..training_args import GaudiArgumentsMixin
from .shares import Count

# The private methods that we override or call, with the parameters that we need. "=" marks one passed by keyword.
HOOKS = {
    "_build_accelerator_args": "",
    "_clip_grad_norm": "model",
    "_finalize_training": "",
    "_finish_current_push": "",
    "_get_dataloader": "",
    "_get_grad_norm": "model grad_norm",
    "_get_num_items_in_batch": "batch_samples device",
    "_get_output_dir": "trial",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_inner_training_loop": "batch_size",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time",
    "_move_model_to_device": "model device",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_prepare_input": "data",
    "_prepare_inputs": "inputs",
    "_push_from_checkpoint": "checkpoint_folder",
    "_run_epoch": "model= epoch= train_dataloader= trial= ignore_keys_for_eval= start_time=",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_track_num_input_tokens": "inputs",
    "_wrap_model": "model training dataloader",
}
ATTRIBUTES = "_eval_dataloaders _globalstep_last_logged _initial_global_step _tr_loss _train_batch_size"

# The methods that see a training batch or the model's outputs. `_compute_loss` is TRL's.
BATCH_METHODS = ("compute_loss", "_compute_loss", "training_step", "_prepare_inputs", "_prepare_input")
# Those that may change a step's batches or their count, or take the place of the loop over them.
STEP_METHODS = ("get_batch_samples", "_get_num_items_in_batch", "_run_epoch")
# Those that run before or after training, or only when a step logs, evaluates or saves.
_OUTSIDE_STEPS = re.compile(r"^(__|create_|train$|log$|evaluat|predict|_?save)|(dataloader|sampler)$")
_SAVING_METHODS = {
    "model": ("save_model", "_save"),
    "optimizer": ("_save_optimizer_and_scheduler",),
    "checkpoint": ("_save_checkpoint",),
}


def check_trainer() -> None:
    """Stock would never call our override of a method that it has renamed, and the run would go on without it."""
    for name, parameters in HOOKS.items():
        positional = [word for word in parameters.split() if not word.endswith("=")]
        keywords = {word[:-1]: None for word in parameters.split() if word.endswith("=")}
        try:
            inspect.signature(getattr(Trainer, name)).bind_partial("self", *positional, **keywords)
        except (AttributeError, TypeError):
            raise incompatible("transformers", f"Trainer.{name}") from None
    check_names({**NAMES, "transformers.trainer": " ".join([*HOOKS, ATTRIBUTES])})


# Set-up


@contextmanager
def constructing(trainer: Trainer) -> Iterator[None]:
    """Stock's constructor would set up its own FSDP and SIGTERM handler, after it has built the accelerator.

    So it finds those two options off from then on.
    """
    create_accelerator = trainer.create_accelerator_and_postprocess

    def create_accelerator_and_hide_options() -> None:
        create_accelerator()
        for option in ("fsdp", "enable_jit_checkpoint"):
            stack.enter_context(override(trainer.args, option, False))

    with (
        override(trainer, "create_accelerator_and_postprocess", create_accelerator_and_hide_options),
        ExitStack() as stack,
    ):
        yield


def without_accelerate_fsdp() -> AbstractContextManager[None]:
    """`accelerate launch` sets this variable, on which accelerate would shard the model a second time.

    So would stock, if it found the plugin that an earlier trainer has left in accelerate's shared state.
    """
    forget_fsdp_plugin()
    return environment("ACCELERATE_USE_FSDP", "false")


def adapt_accelerator_args(options: dict[str, Any], args: GaudiArgumentsMixin, device: Device) -> dict[str, object]:
    """We shard and compile the model ourselves, so accelerate must do neither."""
    if args.ddp_bucket_cap_mb is None and device.ddp_bucket_cap_mb:
        options["kwargs_handlers"][0].bucket_cap_mb = device.ddp_bucket_cap_mb
    recomputes = args.activation_checkpointing or args.memory_budget is not None
    if args.fp8 and recomputes and args.ddp_find_unused_parameters is None:
        # DDP's search cannot see into the re-entrant checkpoints that Intel's engine needs.
        options["kwargs_handlers"][0].find_unused_parameters = False
    return options | {"fsdp_plugin": None, "dynamo_plugin": TorchDynamoPlugin(backend=DynamoBackend.NO)}


def preparing_loaders(trainer: Trainer, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Only accelerate ever sees the loader that stock builds."""
    return around_accelerator(trainer, "prepare_data_loader", around)


def choosing_optimizer(trainer: Trainer, choice: OptimizerChoice | None) -> AbstractContextManager[None]:
    """`create_optimizer` takes no class as an argument, but it does read this attribute."""
    return override(trainer, "optimizer_cls_and_kwargs", choice)


# Training


def around_step(trainer: Trainer, name: str, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Have stock's loop call `around(step, ...)` in place of one of its methods, such as `training_step`.

    An override would not do: a subclass's own step lies outside it, and must get FP8 and the shortcuts too.
    """
    step = getattr(trainer, name)
    return override(trainer, name, wraps(step)(lambda *positional, **keywords: around(step, *positional, **keywords)))


def around_accelerator(trainer: Trainer, name: str, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Likewise for a method of its accelerator, such as `backward`, which a subclass's own step calls too."""
    return override(trainer.accelerator, name, partial(around, getattr(trainer.accelerator, name)))


def foreign_code(trainer: Trainer) -> list[Foreign]:
    """What a script or a library has put between stock's loop and the model: by subclassing, patching or passing."""
    owners = [vars(owner) for owner in (trainer, *type(trainer).__mro__)]
    origins = {foreign_origin(owner.get(name)): name for name in reversed(BATCH_METHODS) for owner in reversed(owners)}
    found = [Foreign(f"this trainer has its own {name}", origin) for origin, name in origins.items() if origin][::-1]
    if trainer.compute_loss_func is not None:
        found.append(Foreign("this trainer has a compute_loss_func", "compute_loss_func."))
    if trainer.label_smoother is not None:
        found.append(Foreign("this trainer has label smoothing", class_name(type(trainer.label_smoother))))
    return found


def own_methods(trainer: Trainer, names: Iterable[str]) -> list[str]:
    """Those of the `names` that a script or a library has replaced."""
    owners = [vars(owner) for owner in (trainer, *type(trainer).__mro__)]
    return [name for name in names if any(foreign_origin(owner.get(name)) for owner in owners)]


def as_one_process(args: TrainingArguments) -> AbstractContextManager[None]:
    """For code that goes by the batch size of one rank, where it means the batch of all."""
    sharing = getattr(args, "tensor_parallel_size", 1) * getattr(args, "context_parallel_size", 1)
    replicas = ranks.world_size() // sharing
    return override(args, "per_device_train_batch_size", args.per_device_train_batch_size * replicas)


def acts_between_micro_batches(trainer: Trainer) -> bool:
    return acts_on(trainer, "on_substep_end")


def acts_on(trainer: Trainer, event: str) -> bool:
    """Whether a callback of the script's does."""
    return any(foreign_origin(getattr(callback, event)) for callback in trainer.callback_handler.callbacks)


def acts_in_loop(trainer: Trainer) -> bool:
    """Whether a script has replaced a method that stock may call at every step."""
    owners = [vars(owner) for owner in (trainer, *type(trainer).__mro__)]
    names = {name for owner in owners for name in owner if inspect.isfunction(getattr(Trainer, name, None))}
    return bool(_own_method_beside_trl(trainer, (name for name in names if not _OUTSIDE_STEPS.search(name))))


def leaving_zero3_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """TRL would gather them for a roll-out whether or not they fit."""
    return override(trainer.args, "ds3_gather_for_generation", False)


def nan_filter(trainer: Trainer, on: bool) -> AbstractContextManager[None]:
    """Stock's filter makes the host wait for every loss, so it is off during an epoch, and we filter on the device.

    It has the user's value again while stock logs and saves, so that the saved arguments are true.
    """
    return override(trainer.args, "logging_nan_inf_filter", on)


def recent_loss(trainer: Trainer) -> torch.Tensor:
    """What stock's filter counts in place of a loss that is not finite."""
    return trainer._tr_loss / (1 + trainer.state.global_step - trainer._globalstep_last_logged)


def steps_run(trainer: Trainer) -> int:
    """In this call of `train`, which may have resumed."""
    return trainer.state.global_step - trainer._initial_global_step


def train_batch_size(trainer: Trainer) -> int:
    """The one in effect, which `auto_find_batch_size` may have lowered."""
    return trainer._train_batch_size


def count_labels(trainer: Trainer, batches: list[object]) -> Count:
    """On all ranks, by the trainer's rule."""
    return trainer._get_num_items_in_batch(batches, trainer.args.device)


def counting_alone(trainer: Trainer) -> AbstractContextManager[None]:
    """Stock divides the count of labels by the ranks that share a batch, even if it has not summed over them."""
    return nullcontext() if trainer.args.average_tokens_across_devices else override(trainer, "get_tp_size", lambda: 1)


def changing_count(trainer: Trainer, change: Callable[[Count], Count]) -> AbstractContextManager[None]:
    """A prediction step counts the labels itself."""
    return around_step(
        trainer, "_get_num_items_in_batch", lambda count, *given, **named: change(count(*given, **named))
    )


def gathering_with(trainer: Trainer, gather: Callable[[object], object]) -> AbstractContextManager[None]:
    """Stock's evaluation loop collects everything through this attribute."""
    return override(trainer, "gather_function", gather)


# Checkpoints


def run_dir(trainer: Trainer, trial: object) -> Path:
    """The folder of the checkpoints. In a hyperparameter search, each trial has its own."""
    return Path(trainer._get_output_dir(cast("dict[str, object] | None", trial)))


def upload(trainer: Trainer, checkpoint: Path, state: TrainerState) -> None:
    """Stock names the commit after the trainer's step, which may have moved on."""
    with override(trainer, "state", state):
        trainer._push_from_checkpoint(str(checkpoint))


def finish_uploads(trainer: Trainer) -> None:
    trainer._finish_current_push()


@contextmanager
def saving_into(trainer: Trainer, staging: Path, after_model: Callable[[], object]) -> Iterator[None]:
    """Stock's `_save_checkpoint` takes no folder, and uploads at once. Here it writes into `staging`, and no more."""

    def save_model(stock: Callable[..., None], *positional: object, **keywords: object) -> None:
        # Stock has a barrier after this call, at which a failure in it would leave the other ranks waiting.
        with ranks.together("saving the model"):
            stock(*positional, **keywords)
        after_model()

    with (
        override(trainer, "_get_output_dir", lambda trial: str(staging)),
        override(trainer, "_push_from_checkpoint", lambda folder: None),
        around_step(trainer, "save_model", save_model),
    ):
        yield


def around_on_save(trainer: Trainer, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Stock tells the callbacks as soon as `_save_checkpoint` returns."""
    return override(trainer.callback_handler, "on_save", around)


def around_events(trainer: Trainer, around: Callable[..., object]) -> AbstractContextManager[None]:
    """A callback of ours would run between the user's, and not before and after all of them."""
    return override(trainer.callback_handler, "call_event", partial(around, trainer.callback_handler.call_event))


def saving_empty_optimizer(trainer: Trainer) -> AbstractContextManager[None]:
    """For when its file is written in another way. Stock's method writes the scheduler's too."""

    def save(stock: Callable[[str], None], output_dir: str) -> None:
        with override(trainer.optimizer, "state_dict", dict):
            stock(output_dir)

    return around_step(trainer, "_save_optimizer_and_scheduler", save)


def kept_evaluation_loaders(trainer: Trainer) -> list[str]:
    """The names of those whose persistent workers are running."""
    return list(getattr(trainer, "_eval_dataloaders", ()))


def own_saving(trainer: Trainer, part: str) -> str | None:
    """The name of an override that may look at that part's files. TRL's writes its model card, and no more."""
    return _own_method_beside_trl(trainer, _SAVING_METHODS[part])


def _own_method_beside_trl(trainer: Trainer, names: Iterable[str]) -> str | None:
    owners = [vars(owner) for owner in (trainer, *type(trainer).__mro__)]
    found = ((name, foreign_origin(owner.get(name))) for name in names for owner in owners)
    return next((name for name, origin in found if origin and not origin.startswith("trl.trainer.")), None)


def load_random_state(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_rng_state(str(checkpoint))


def skipping_random_state(trainer: Trainer) -> AbstractContextManager[None]:
    """Stock loads it after it has fetched a resumed run's first batches, so dropout repeats the collator's numbers."""
    return override(trainer, "_load_rng_state", lambda checkpoint: None)


def log_save_evaluate(trainer: Trainer, model: nn.Module, epoch: int, loop: Mapping[str, Any]) -> None:
    """What `trainer.control` asks for. `loop` has the other arguments of `_run_epoch`."""
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss, None, model, loop["trial"], epoch, loop["ignore_keys_for_eval"], loop["start_time"]
    )
