"""The one owner of all that a trainer keeps beyond stock's own attributes.

Its methods take the trainer instead of holding it. They read its model and arguments anew each time, since a script
may change both between calls, and a trainer that is deleted is freed at once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, cast

from accelerate.utils.memory import should_reduce_batch_size
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from .. import job
from ..batching.known import Foreign, find_foreign
from ..batching.pipeline import BatchPipeline
from ..batching.shortcuts import Shortcuts
from ..batching.verdicts import Verdicts
from ..devices import device_for
from ..devices.base import Device, OptimizerChoice
from ..generation import Generation
from ..layouts import choose_layout
from ..layouts.base import Layout
from ..layouts.recovery import agree_to_retry
from ..messages import warn_rank_zero
from ..overrides import override
from ..planning.plan import Job
from ..settings import BatchSettings, LayoutSettings
from ..settings.fsdp import FsdpOptions
from ..settings.gaudi_config import GaudiConfig
from ..settings.resolve import device_settings
from ..structure import pretrained_model
from ..training_args import GaudiArgumentsMixin
from . import upstream
from .compilation import Compiler
from .fit import Fit, advising
from .labels import predicts_label_mean
from .loaders import Loader
from .passes import other_passes
from .prepare import Prepared, prepare
from .randomness import HostRandom
from .replicas import Prediction, Replicas
from .resume import Resume
from .saves import Saves
from .second_models import SecondModel, find_second_models, prepare_second
from .shares import Share
from .totals import counted_parameters
from .training import TrainingRun
from .watchers import Preemption, StepEvents

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

_GENERATING = "each generated token has a new shape"  # so neither buckets nor recorded graphs are of use


class Runtime:
    def __init__(self, args: GaudiArgumentsMixin, config: GaudiConfig | None) -> None:
        self.layout = build_layout(args, config)
        self.preemption = Preemption()
        self.events = StepEvents(self.device, args)
        self.prepared: Prepared | None = None  # None until the first train, evaluate or predict
        self.batches: BatchPipeline | None = None  # likewise
        self.fit: Fit | None = None  # likewise
        self.second_models: list[SecondModel] = []
        self.training: TrainingRun | None = None  # None outside `train`
        self.saves = Saves()
        self.epoch_length: int | None = None  # in batches; None for a stream
        self.resume: Resume | None = None  # from the start of a resumed run until its first epoch
        self.share = Share()  # of the batch that a step is working on
        self.parameter_count: int | None = None  # of a model that is sharded, from before that
        self.has_stepped = False  # since the model was prepared
        self.constructed = False  # whether the constructors below the mixin have returned

    @property
    def device(self) -> Device:
        return self.layout.device

    def prepare(self, trainer: "GaudiTrainerMixin") -> Prepared:
        """Transform the model at its first use, so that a script can change it and the arguments until then."""
        self.device.settings = device_settings(trainer.args)
        if self.prepared is None or self.prepared.model is not trainer.model:
            self.layout.settings = LayoutSettings.read(trainer.args, fsdp=self.layout.settings.fsdp)
            self.parameter_count = None if self.layout.storage == "whole" else counted_parameters(trainer.model)
            self.has_stepped, self.second_models = False, []
            self.fit = Fit(trainer.model, self.device)
            if trainer.is_in_train:
                self.fit.check(trainer)
            self.prepared = prepared = prepare(trainer.model, trainer.args, self.layout, trainer.accelerator)
            trainer.model_wrapped = self.layout.wrap(lambda: prepared.root, stock=lambda: trainer.model_wrapped)
        return self.prepared

    def prepare_second_models(self, trainer: "GaudiTrainerMixin") -> list[SecondModel]:
        """Likewise, for those that the trainer holds at present. Every rank must call this."""
        prepared, known = self.prepare(trainer), {second.model: second for second in self.second_models}
        found = find_second_models(trainer).items()
        seconds = (known.get(model) or prepare_second(name, model, trainer, prepared) for name, model in found)
        self.second_models = [second for second in seconds if second is not None]
        return self.second_models

    def generation(self, trainer: "GaudiTrainerMixin") -> Generation:
        assert self.batches is not None, "a step is under way"
        may_gather = getattr(trainer.args, "ds3_gather_for_generation", True)  # TRL's flag, which others have taken up
        return Generation(self.batches.shortcuts, self.prepare(trainer).fp8, may_gather)

    def working_on(self, share: Share) -> AbstractContextManager[None]:
        return override(self, "share", share)

    @contextmanager
    def telling_kernels(self, kind: str) -> Iterator[None]:
        """Spans a step. After a model's first one, say which kernels it really used, which only a call can show."""
        first, self.has_stepped = not self.has_stepped, True
        if first:
            self.device.kernels_that_ran()  # in the probes
        yield
        if first and (kernels := self.device.kernels_that_ran()):
            warn_rank_zero(f"Fused kernels in the first {kind} step: {', '.join(kernels)}.")

    def new_pipelines(self, trainer: "GaudiTrainerMixin", packs: bool) -> BatchPipeline:
        """For the trained model and the second ones. With `packs`, the shortcuts for training are proven too."""
        prepared, settings, library = self.prepare(trainer), BatchSettings.read(trainer.args), trainer._library
        around, reason = upstream.foreign_code(trainer), _reason_to_keep_batches(trainer)

        def pipeline(held: Prepared | SecondModel, layout: Layout, name: str, packs: bool) -> BatchPipeline:
            if (own_head := library.has_own_head(held.model)) and (inner := pretrained_model(held.model)):
                layout.gather_with_model(held.model, inner.get_output_embeddings())  # before ZeRO-3 traces a probe
            shortcuts = Shortcuts(held.model, held.root, layout, Verdicts(settings, name), reason)
            if packs:
                shortcuts.prove_for_training(around, own_head)
            return BatchPipeline(shortcuts, library.waits_for_device)

        self.batches = batches = pipeline(prepared, self.layout, "", packs)
        for second in self.prepare_second_models(trainer) if around else ():
            # A reference that packed alone would round differently.
            alike = batches.shortcuts.packer is not None or not second.is_reference
            second.batches = pipeline(second, second.layout, second.name, packs and alike)
        return batches

    # Training

    @contextmanager
    def running(self, trainer: "GaudiTrainerMixin", reads_folder: bool) -> Iterator[None]:
        """Spans `train`."""
        job.report(doing="the start of training", slow=True)
        try:
            self.saves.begin(trainer, reads_folder)
            with (
                upstream.around_events(trainer, partial(self._event, trainer)),
                advising(self.device, partial(self._latest_job, trainer)),
            ):
                yield
                self.saves.wait(trainer)
            job.report(past_first_run=True)
        finally:
            self.release_gathered()
            self.training = self.resume = None
            try:
                self.saves.end()
            finally:
                self.preemption.restore_handler()
                job.report(doing="")

    def _latest_job(self, trainer: "GaudiTrainerMixin") -> Job | None:
        if self.fit is None or (self.training and not trainer.model.training):  # an evaluation has no plan
            return None
        return (self.training and self.training.latest_job()) or self.fit.expected_job(trainer)

    def release_gathered(self) -> None:
        if self.training and self.training.budget:
            self.training.budget.release()

    def timing(self, activity: str) -> AbstractContextManager[None]:
        """Spans an evaluation or a save, which also gets the room that a budget had taken."""
        self.release_gathered()
        return self.training.account.timing(activity) if self.training else nullcontext()

    def _event(
        self,
        trainer: "GaudiTrainerMixin",
        stock: Callable[..., object],
        event: str,
        *positional: object,
        **keywords: object,
    ) -> object:
        self.saves.before_event(trainer, event)
        if self.training and self.training.budget and upstream.acts_on(trainer, event):
            self.release_gathered()  # the callback may change frozen weights
        with ExitStack() as stack:
            if event == "on_epoch_begin" and (run := self.training):
                if self.resume:
                    stack.enter_context(self.resume.beginning_epoch(run))
                run.reader.before_callbacks = run.reader.random.state()
            return stock(event, *positional, **keywords)

    def take_resume(self) -> Resume | None:
        resume, self.resume = self.resume, None
        return resume

    @contextmanager
    def attempt(self, trainer: "GaudiTrainerMixin", batch_size: int) -> Iterator[None]:
        """Spans each of `auto_find_batch_size`'s tries."""
        self.layout.check_retries()
        try:
            yield
        except RuntimeError as error:
            if should_reduce_batch_size(error):
                self.saves.join()  # its thread's collectives would be counted too
                agree_to_retry(batch_size, error, self.device)
                self.layout.recover(trainer.model)
                self.saves.wait(trainer)
            raise

    def before_optimizer(self, trainer: "GaudiTrainerMixin") -> None:
        if fp8 := self.prepare(trainer).fp8:
            fp8.attach(trainer.model)
        self.adapt_checkpointing(trainer)
        self.layout.before_optimizer(trainer.model, trainer.model_wrapped, trainer.accelerator)

    def adapt_checkpointing(self, trainer: "GaudiTrainerMixin") -> None:
        if fp8 := self.prepare(trainer).fp8:
            fp8.engine.adapt_checkpointing(trainer.model)
        self.device.adapt_checkpointing(trainer.model)
        self.layout.adapt_checkpointing()

    def choose_optimizer(self, trainer: "GaudiTrainerMixin") -> OptimizerChoice | None:
        """The user's choice, or the device's form of torch's AdamW. None leaves it to stock."""
        chosen, args = trainer.optimizer_cls_and_kwargs, trainer.args
        if chosen is None and trainer.optimizer is None and args.optim in ("adamw_torch", "adamw_torch_fused"):
            stock = trainer.get_optimizer_cls_and_kwargs(args, cast(PreTrainedModel, trainer.model))
            return self.layout.adamw(stock, _trained(trainer.model))
        return chosen

    def build_optimizer(
        self, trainer: "GaudiTrainerMixin", create: Callable[..., Optimizer], *positional: object, **keywords: object
    ) -> Optimizer:
        def create_and_find() -> Optimizer:
            created = create(*positional, **keywords)
            return trainer.optimizer or created  # a subclass may only set the attribute

        if self.layout.storage == "shards":  # sharding replaces the parameters, so it must come first
            self.prepare(trainer)
        return self.layout.build_optimizer(trainer.model, create_and_find)

    def checked_optimizer(
        self, trainer: "GaudiTrainerMixin", create: Callable[..., Optimizer], *positional: object, **keywords: object
    ) -> Optimizer:
        optimizer = self.build_optimizer(trainer, create, *positional, **keywords)
        self.layout.check_optimizer(optimizer)
        return optimizer

    def begin_training(self, trainer: "GaudiTrainerMixin", loader: Loader) -> Loader:
        self.layout.after_optimizer(trainer.model_wrapped, _trained(trainer.model), trainer.args.max_grad_norm)
        self.prepare_second_models(trainer)
        assert self.fit is not None, "the model has been prepared"
        self.release_gathered()  # by an attempt that ran out of memory
        self.fit.follow_model()
        self.training = TrainingRun(trainer, self.new_pipelines(trainer, packs=True), loader, self.fit)
        return self.training.replicas.loader

    def begin_step(self, batches: list[object]) -> list[object]:
        """They stay on the host until their step, where there may be shortcuts to plan."""
        if self.batches is None or self.batches.shortcuts.disabled_reason:
            return [self.device.to_device(batch) for batch in batches]
        return batches

    # Evaluation

    @contextmanager
    def evaluating(self, trainer: "GaudiTrainerMixin", loader: Loader) -> Iterator[Replicas]:
        model, accelerator = self.prepare(trainer).model, trainer.accelerator
        self.layout.before_evaluation(model, accelerator)
        seconds = self.prepare_second_models(trainer)
        if self.batches is None or self.batches.model is not model:
            self.batches = self.new_pipelines(trainer, packs=self.layout.context is not None)
        for batches in filter(None, (self.batches, *(second.batches for second in seconds))):
            batches.begin_loop(BatchSettings.read(trainer.args))
        generating = getattr(trainer.args, "predict_with_generate", False)
        reshapes = (self.batches.padder is not None and not generating) or self.batches.shortcuts.cutter is not None
        reshaped = partial(_reshaped_prediction, trainer, self.batches, not generating)
        compiler = None if generating else self.prepare(trainer).compiler
        compiled = compiler and partial(_compiled_prediction, compiler)
        HostRandom(collator=trainer.data_collator, loader=loader).follow_first(self.layout.context)
        replicas = Replicas(trainer, loader)
        around = [] if generating else upstream.foreign_code(trainer)
        accompanied = partial(_accompanied_prediction, trainer, self.batches, around)
        with (
            upstream.around_step(trainer, "prediction_step", accompanied) if around else nullcontext(),
            upstream.around_step(trainer, "prediction_step", reshaped) if reshapes else nullcontext(),
            upstream.around_step(trainer, "prediction_step", compiled) if compiled else nullcontext(),
            replicas.evaluating(),
            self.device.keep_on_host(loader) if reshapes else nullcontext(),
            self.device.evaluating(model, self.layout.no_replay_reason or (_GENERATING if generating else None)),
        ):
            yield replicas
        self.layout.reshard(model)
        self.events.evaluation.finish()

    def predict(self, trainer: "GaudiTrainerMixin", stock: Callable[[], Prediction]) -> Prediction:
        if self.training:
            job.report(doing=f"the evaluation after step {trainer.state.global_step}", slow=True)
        self.events.evaluation.before_step()
        with self.telling_kernels("prediction"):
            output = stock()
        if trainer.args.world_size > 1 and not self.share.settled and predicts_label_mean(trainer):
            output = output if output[0] is None else (self.share.by_labels(output[0]), *output[1:])
        self.device.mark_step()  # see `StepEvents.on_prediction_step`
        return output


def _reshaped_prediction(
    trainer: "GaudiTrainerMixin",
    batches: BatchPipeline,
    pads: bool,
    prediction_step: Callable[..., Prediction],
    model: nn.Module,
    inputs: object,
    *positional: object,
    **keywords: object,
) -> Prediction:
    rows, around = trainer.args.eval_batch_size, upstream.foreign_code(trainer)
    loss_only = positional[0] if positional else keywords.get("prediction_loss_only")
    known = not (around or upstream.own_methods(trainer, ["prediction_step"]))
    if batches.shortcuts.cutter and loss_only and known:  # rows that need cutting have no room for their logits
        step = batches.training(inputs, rows, find_foreign(batches.model))
    else:
        step = batches.evaluating(inputs, rows, around, pads)
    with step as batch:
        return prediction_step(model, batch, *positional, **keywords)


def _accompanied_prediction(
    trainer: "GaudiTrainerMixin",
    batches: BatchPipeline,
    around: list[Foreign],
    step: Callable[..., Prediction],
    /,
    *positional: object,
    **keywords: object,
) -> Prediction:
    with other_passes(trainer, batches, around, trainer.args.eval_batch_size, training=False):
        return step(*positional, **keywords)


def _compiled_prediction(
    compiler: Compiler, step: Callable[..., Prediction], /, *positional: object, **keywords: object
) -> Prediction:
    with compiler.step():
        return step(*positional, **keywords)


def build_layout(args: GaudiArgumentsMixin, config: GaudiConfig | None) -> Layout:
    device = device_for(args.device, device_settings(args))
    if config is not None:
        device.configure(config)
    if device.config.use_torch_autocast and args.mixed_precision == "no" and args.deepspeed_plugin is None:
        args.bf16, args.mixed_precision = True, "bf16"
    return choose_layout(LayoutSettings.read(args, fsdp=FsdpOptions.read(args)), device)


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _reason_to_keep_batches(trainer: "GaudiTrainerMixin") -> str | None:
    """Why this trainer's batches must reach the model as they are, if they must."""
    reasons = {
        "parallelism_config cuts up each row": trainer.get_cp_size() * trainer.get_sp_size() > 1,
        "DataParallel cuts up each batch": trainer.args.n_gpu > 1,
    }
    return next((reason for reason, present in reasons.items() if present), None)
