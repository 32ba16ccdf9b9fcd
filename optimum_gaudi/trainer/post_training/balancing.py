"""What balancing needs of TRL's trainers: the form of their batches, and their metrics as if nothing had moved.

TRL logs the mean of one value for each micro-batch. So each row's sums are booked to the micro-batch that it came from.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from transformers.utils import ModelOutput

from ... import ranks
from ...balancing.examples import Form
from ...batching.known import Foreign, class_name
from ...forwards import Forward, intercept_forward
from ...overrides import override
from ..library import PassMetrics
from .options import batch_statistics
from .upstream import pending_metrics, set_tokens_seen, tokens_seen

if TYPE_CHECKING:
    from ..balancing import DealtPass
    from ..mixin import GaudiTrainerMixin

_TOKENS = "num_tokens"


class _Kind(NamedTuple):
    form: Form
    # The metrics that are means over labels: the output of TRL's head, and the row of a pair if only one counts.
    label_means: dict[str, tuple[str, int | None]]


_KINDS = {
    "trl.trainer.sft_trainer.SFTTrainer.": _Kind(
        Form(), {"entropy": ("entropy", None), "mean_token_accuracy": ("is_top1", None)}
    ),
    "trl.trainer.dpo_trainer.DPOTrainer.": _Kind(
        Form(2, "completion_mask", ("ref_chosen_logps", "ref_rejected_logps"), by_rows=True),
        {
            "entropy": ("entropy", None),
            "logits/chosen": ("mean_logits", 0),
            "logits/rejected": ("mean_logits", 1),
            "mean_token_accuracy": ("is_top1", 0),
        },
    ),
}


def _kind_name(trainer: "GaudiTrainerMixin") -> str | None:
    return next((name for name in map(class_name, type(trainer).__mro__) if name in _KINDS), None)


def form_of(trainer: "GaudiTrainerMixin") -> Form:
    return _KINDS[name].form if (name := _kind_name(trainer)) else Form()


def obstacles(trainer: "GaudiTrainerMixin", around: list[Foreign], has_head: bool) -> Iterator[str]:
    if (name := _kind_name(trainer)) is None:
        yield "of TRL's losses, only those of SFTTrainer and DPOTrainer are known to be sums over the step"
        return
    for code in around:
        if not code.origin.startswith(name):
            yield f"{code.description}, beside which TRL's metrics cannot be kept"
    if not has_head:
        yield "the model's forward is not TRL's own, from whose outputs its metrics are taken"
    for option in batch_statistics(trainer):
        yield "a router's auxiliary loss depends on its batch" if "aux" in option else f"{option} depends on its batch"


class TrlMetrics(PassMetrics):
    """For one step. TRL's own gathers stay on each rank, and one sum over the ranks follows the last pass."""

    def __init__(self, trainer: "GaudiTrainerMixin", micro_batches: int) -> None:
        self.trainer, self.micro_batches = trainer, micro_batches
        self.kind = _KINDS[str(_kind_name(trainer))]
        self.logged = {name: list(values) for name, values in pending_metrics(trainer).items()}
        self.tokens_before, self.tokens = tokens_seen(trainer), 0
        self.sums: dict[str, torch.Tensor] = {}  # for each metric and micro-batch: its sum, and what that is divided by

    @contextmanager
    def of_pass(self, dealt: "DealtPass") -> Iterator[None]:
        trainer, accelerator, outputs = self.trainer, self.trainer.accelerator, list[dict[str, torch.Tensor]]()

        def keep(forward: Forward, /, *positional: object, **keywords: object) -> object:
            output = forward(*positional, **keywords)
            if not outputs and isinstance(output, ModelOutput) and "label_mask" in output:  # a reference comes second
                outputs.append(self._sums_by_row(output))
            return output

        alone: Callable[[torch.Tensor], torch.Tensor] = torch.atleast_1d
        with (
            intercept_forward(trainer.model, torch.compiler.disable(keep, recursive=False)),
            override(accelerator, "gather", alone),
            override(accelerator, "gather_for_metrics", alone),
        ):
            yield
        self.tokens += int(dealt.batch["attention_mask"].sum()) * dealt.share.counts
        self._book(outputs[0], torch.tensor(dealt.origins if dealt.share.counts else [], dtype=torch.long))

    def _sums_by_row(self, output: ModelOutput) -> dict[str, torch.Tensor]:
        labelled = output["label_mask"]
        fields = {field for field, _ in self.kind.label_means.values()}
        sums = {field: (output[field].detach() * labelled).sum(1, dtype=torch.float32) for field in fields}
        return sums | {"label_mask": labelled.sum(1, dtype=torch.float32)}

    def _book(self, by_row: dict[str, torch.Tensor], origins: torch.Tensor) -> None:
        by_row = {field: sums.cpu().view(self.kind.form.rows_each, -1) for field, sums in by_row.items()}
        for name, values in pending_metrics(self.trainer).items():
            if name == _TOKENS or len(values) == len(self.logged.get(name, ())):
                continue
            sums = self.sums.setdefault(name, torch.zeros(2, self.micro_batches))
            if name in self.kind.label_means:
                field, row = self.kind.label_means[name]
                chosen = (by_row[key].sum(0) if row is None else by_row[key][row] for key in (field, "label_mask"))
                sums.index_add_(1, origins, torch.stack([*chosen])[:, : len(origins)])
            elif len(origins):  # a mean over the examples, of which all micro-batches have as many
                sums += torch.tensor([[values[-1]], [1.0]]) * len(origins)

    def finish(self) -> None:
        table, trainer = pending_metrics(self.trainer), self.trainer
        sums = torch.stack([self.sums[name] for name in sorted(self.sums)]).to(trainer.args.device)
        if ranks.world_size() > 1:
            dist.all_reduce(sums)
            self.tokens = int(trainer.accelerator.gather(torch.tensor([self.tokens], device=sums.device)).sum())
        for name, (totals, counts) in zip(sorted(self.sums), sums.tolist(), strict=True):
            means = [total / count if count else 0.0 for total, count in zip(totals, counts, strict=True)]
            table[name] = [*self.logged.get(name, ()), *means]
        set_tokens_seen(trainer, self.tokens_before + self.tokens)
        table[_TOKENS] = [self.tokens_before + self.tokens]
