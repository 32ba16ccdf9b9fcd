"""Makes several replicas, each with its share of a batch, train and evaluate as one process does with all of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import ranks
from ..messages import warn_rank_zero
from ..overrides import override
from ..structure import pretrained_model
from . import upstream
from .equal_rows import reason_for_equal_rows, same_calls
from .labels import own_labels
from .loaders import Loader, dealing, dealt_stream, even_shard
from .shares import Count, Share, mean_over_ranks

if TYPE_CHECKING:
    from .mixin import GaudiTrainerMixin

Prediction = tuple[Any, Any, Any]  # loss, outputs and labels; stock types them as tensors, but they may be nested


class Replicas:
    """Serves one loop over one loader."""

    def __init__(self, trainer: "GaudiTrainerMixin", loader: Loader) -> None:
        self.trainer, self.loader, self.tp_size = trainer, loader, trainer.get_tp_size()
        self.count = ranks.world_size() // self.tp_size
        self.active = ranks.world_size() > 1 and trainer.get_cp_size() * trainer.get_sp_size() == 1
        self.needs_equal_rows = reason_for_equal_rows(trainer) if self.active and self.count > 1 else None
        self.deals = self.active and self.needs_equal_rows is None
        if self.deals:
            self.loader = dealt_stream(loader, self.count, ranks.rank() // self.tp_size)
        self.running = self.loader  # or the copy of it that skips to where a run resumes
        self._rows: Callable[[Loader], list[int]] = lambda _: []
        self._loss: torch.Tensor | None = None  # of the latest prediction step, until stock has gathered it
        self.examples = 0  # that a stream has given

    @contextmanager
    def dealing(self) -> Iterator[None]:
        self.running = self.loader
        with ExitStack() as stack:
            if self.deals:
                self._rows = stack.enter_context(dealing(self.loader))
            yield

    def latest_share(self) -> Share:
        return Share(self._rows(self.running), self.tp_size)

    def weigh_labels(self, batches: list[object], shares: list[Share]) -> None:
        """One sum over the ranks, and no read by the host."""
        if not (self.active and self.count > 1 and batches and self.trainer.args.average_tokens_across_devices):
            return
        if reduction := _ctc_reduction(self.trainer.model, batches[0]):  # its loss is a mean or a sum over rows
            for share in shares:
                share.label_weight = self.count / (share.row_weight or 1) if reduction == "sum" else 1.0
            return
        counts = (own_labels(self.trainer.model, batch) for batch in map(Share.counted, shares, batches))
        own = torch.stack([count.to(self.trainer.args.device) for count in counts])
        for share, labels, mean in zip(shares, own, mean_over_ranks(own), strict=True):
            share.note_labels(labels, mean)

    def warn_of_repeats(self, changed: str) -> None:
        shard = even_shard(self.loader) if self.needs_equal_rows else None
        rows = shard and shard.batch_size and shard.batch_size * (1 if shard.split_batches else self.count)
        if rows and self.trainer.num_examples(self.loader) % rows:
            warn_rank_zero(
                f"Examples are repeated to fill the last batch, which changes {changed}, because "
                f"{self.needs_equal_rows}, and so needs as many rows on every rank. dataloader_drop_last=True leaves "
                "that batch out."
            )

    # Training

    def take_step(
        self, stock: Callable[[Iterator[object]], tuple[list[object], Count]], source: Iterator[object]
    ) -> tuple[list[object], Count, list[Share]]:
        """An optimizer step's batches, the count of its labels, and this rank's share of each batch."""
        shares: list[Share] = []

        def note(batch: object) -> object:
            shares.append(self.latest_share())
            return batch

        batches, count = stock(map(note, source))
        if len(shares) != len(batches):  # another class has regrouped them
            shares = [Share([], self.tp_size) for _ in batches]
        if count is not None and any(0 in share.rows for share in shares):
            count = upstream.count_labels(self.trainer, [*map(Share.counted, shares, batches)])
        self.weigh_labels(batches, shares)
        return batches, count, shares

    def training_step(
        self, step: Callable[[Count], torch.Tensor], model: nn.Module, share: Share, count: Count
    ) -> torch.Tensor:
        trainer, accelerator = self.trainer, self.trainer.accelerator
        with (
            trainer._gaudi.working_on(share),
            upstream.around_accelerator(trainer, "gather_for_metrics", self._all_sums) if self.deals else nullcontext(),
        ):
            if not share.uneven:
                return step(count)
            with (
                _weighing_gradients(trainer, share),
                override(accelerator, "gather", partial(share.gather, accelerator.device)),
                same_calls(trainer, model, share),
            ):
                return share.by_rows(step(share.count_by_rows(count)))

    def _all_sums(
        self, gather_for_metrics: Callable[..., object], data: object, *rest: object, **named: object
    ) -> object:
        """In an epoch's last step, accelerate keeps as many values as its last batch has rows, of ranks' sums too."""
        is_sum = torch.is_tensor(data) and data.ndim == 0 and not (rest or named)
        return self.trainer.accelerator.gather(data) if is_sum else gather_for_metrics(data, *rest, **named)

    # Evaluation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        trainer, accelerator = self.trainer, self.trainer.accelerator
        stock, even, pad = trainer.gather_function, accelerator.gather, accelerator.pad_across_processes
        keeps_all = stock == even  # Seq2SeqTrainer's choice
        usual = trainer._gaudi.layout.gather_metrics(
            accelerator, accelerator.gather_for_metrics if keeps_all else stock
        )

        def is_uneven() -> bool:
            return accelerator.gradient_state.active_dataloader is self.loader and self.latest_share().uneven

        def gather(data: object) -> object:
            return self.latest_share().gather(accelerator.device, data) if is_uneven() else even(data)

        def pad_unless_uneven(data: object, *positional: object, **keywords: object) -> object:
            # It takes a collective for each tensor, and a list may hold one for each row. `Share.gather` pads too.
            spared = (is_uneven() and not torch.is_tensor(data)) or (self.deals and _is_dict_per_row(data))
            return data if spared else pad(data, *positional, **keywords)

        self.warn_of_repeats("eval_loss")
        with ExitStack() as stack:
            if self.active:
                stack.enter_context(self.dealing())
                stack.enter_context(override(accelerator, "pad_across_processes", pad_unless_uneven))
                stack.enter_context(override(accelerator, "gather", gather))
                stack.enter_context(upstream.gathering_with(trainer, partial(self._for_metrics, usual, keeps_all)))
                stack.enter_context(upstream.around_step(trainer, "prediction_step", self._predict))
            elif ranks.world_size() > 1:
                stack.enter_context(upstream.gathering_with(trainer, usual))
            yield

    def _predict(
        self, step: Callable[..., Prediction], model: nn.Module, inputs: object, *positional: object, **keywords: object
    ) -> Prediction:
        share = self.latest_share()
        self.examples += sum(share.rows)
        self.weigh_labels([inputs], [share])
        with (
            self.trainer._gaudi.working_on(share),
            upstream.changing_count(self.trainer, share.count_by_rows),
            same_calls(self.trainer, model, share),
        ):
            loss, outputs, labels = step(model, inputs, *positional, **keywords)
        if loss is not None:
            self._loss = loss = mean_over_ranks(share.by_rows(loss.mean()).to(self.trainer.args.device))
        return loss, outputs, labels

    def _for_metrics(self, usual: Callable[[object], object], keeps_all: bool, data: object) -> object:
        args, state, share = self.trainer.args, self.trainer.accelerator.gradient_state, self.latest_share()
        loss, self._loss = self._loss, None
        if loss is not None and getattr(data, "ndim", 0) == 1:  # it comes first, as a copy for each row of a full batch
            last = state.end_of_dataloader and state.remainder > 0 and not keeps_all
            rows = args.eval_batch_size * (1 if self.trainer.accelerator.split_batches else self.count)
            return loss.repeat(rows)[: state.remainder if last else None]
        if share.uneven or (self.deals and (args.eval_use_gather_object or _is_dict_per_row(data))):
            return share.gather(args.device, data, once=True, lists=args.eval_use_gather_object)
        return usual(data)


@contextmanager
def _weighing_gradients(trainer: "GaudiTrainerMixin", share: Share) -> Iterator[None]:
    """In `accelerator.backward`. If a subclass's step goes round that, on the loss that `compute_loss` returned."""
    called = False

    def weighted(backward: Callable[..., None], loss: torch.Tensor, **options: object) -> None:
        nonlocal called
        called = True
        backward(share.by_rows(loss), **options)

    def hooked(compute_loss: Callable[..., object], *positional: object, **keywords: object) -> object:
        output = compute_loss(*positional, **keywords)
        loss = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(loss) and loss.requires_grad:
            loss.register_hook(lambda gradient: None if called else share.by_rows(gradient))
        return output

    with (
        upstream.around_accelerator(trainer, "backward", weighted),
        upstream.around_step(trainer, "compute_loss", hooked),
    ):
        yield
    if not called and share.rows:
        warn_rank_zero(
            f"The replicas have {share.rows} rows of the last batch, and training_step did not call "
            "accelerator.backward. So only the loss from compute_loss was weighted by rows, and the gradient of any "
            "other differs from one process's. Call self.accelerator.backward(loss) instead of loss.backward()."
        )


def _is_dict_per_row(data: object) -> bool:
    """As a detector's labels are. accelerate would join the ranks' first rows into one, then their second."""
    return isinstance(data, list) and any(isinstance(row, Mapping) for row in data)


def _ctc_reduction(model: nn.Module, batch: object) -> str | None:
    if not isinstance(batch, Mapping) or getattr(batch.get("labels"), "ndim", 0) != 2:
        return None
    return getattr(getattr(pretrained_model(model), "config", None), "ctc_loss_reduction", None)
