"""Runs an optimizer step's examples in the passes that `balancing/` plans, within stock's loop.

That loop counts micro-batches, and tokens and operations from each. So it keeps the collator's batches: the last few
stand for the passes, and nothing runs for those before them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

from transformers import PreTrainedModel

from .. import ranks
from ..balancing.dealer import Cluster
from ..balancing.exchange import Exchange, Parcel
from ..balancing.orders import Dispatcher, Name, Order, Report
from ..batching.buckets import Batch
from ..batching.calls import UnsuitableError
from ..batching.known import find_foreign
from ..batching.packing import Room
from ..batching.pipeline import BatchPipeline, on_host
from ..batching.proofs import pad_token
from ..tensors import round_up
from . import upstream
from .balance_rules import OPTION, BalanceRules
from .shares import Count, Share


class DealtPass(NamedTuple):
    batch: Batch
    share: Share
    room: Room
    filled_rows: int  # the number to which buckets bring its rows
    origins: list[int]  # for each example, its micro-batch


class Balancer:
    """Serves one call of `train`."""

    def __init__(self, rules: BalanceRules, batches: BatchPipeline) -> None:
        """Every rank must build it."""
        self.rules, self.batches, self.verdicts, self.shortcuts = rules, batches, batches.verdicts, batches.shortcuts
        self.trainer, self.tp_size = trainer, tp_size = rules.trainer, rules.replicas.tp_size
        self.form, self.exchange = trainer._library.form(trainer), Exchange()
        nodes: dict[str, list[int]] = {}
        for replica, node in enumerate(self.exchange.nodes[::tp_size]):
            nodes.setdefault(node, []).append(replica)
        weights = trainer._gaudi.parameter_count or sum(weight.numel() for weight in trainer.model.parameters())
        config = cast(PreTrainedModel, self.shortcuts.inner).config.get_text_config()
        head = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
        cluster = Cluster([*nodes.values()], weights // tp_size, batches.layout.meets_each_pass, min(head / weights, 1))
        self.dispatcher = Dispatcher(self.shortcuts.planner, cluster, tp_size, self.form.by_rows)

    def deal(self, batches: list[object], shares: list[Share], count: Count) -> list[DealtPass]:
        """This rank's passes, or none if the step stays as it is. Every rank must call this."""
        own: Parcel = {}
        report = Report(objection=None, packs=False, batches=[])
        try:
            self.rules.check_step(count)
            report = self._report([*map(on_host, batches)], shares, own)
        except UnsuitableError as reason:
            report["objection"] = str(reason)
        order = ranks.ask_rank_zero("balancing a step", report, self.dispatcher)
        if order["objection"]:
            self.verdicts.refuse(OPTION, order["objection"], "leaves a step as it is")
        if not order["passes"]:
            return []
        self.verdicts.say(f"{OPTION} deals each step's examples out anew: evenly, and in the fewest passes.")
        return [*self._passes(order, own | self._swap(order, own))]

    def _report(self, batches: list[Batch], shares: list[Share], own: Parcel) -> Report:
        """Also puts this rank's examples into `own`."""
        replica, each, packer = ranks.rank() // self.tp_size, self.form.rows_each, self.shortcuts.packer
        report = Report(objection=None, packs=True, batches=[])
        examples = [*map(self.form.cut, batches)]
        packed, chunk = self._packed_lengths(batches), 1 if packer else self.shortcuts.limits.chunk
        for number, (batch, share, cut) in enumerate(zip(batches, shares, examples, strict=True)):
            rows, width = batch["input_ids"].shape
            if width > self.shortcuts.limits.longest:
                raise UnsuitableError(f"a batch is wider than {self.shortcuts.limits.longest}, where its width matters")
            if self.form.reads_padding(batch) and not (packer and packer.rules.keeps_padding):
                raise UnsuitableError("padding has labels or predicts one (set those labels to -100)")
            own |= {_key((replica, number, place)): example for place, example in enumerate(cut)}
            widths = [round_up(example["input_ids"].shape[1], chunk) for example in cut]
            lengths = packed[number] if packed else widths * each
            labels = self.form.labelled(batch)[:, 1:].sum(1).view(each, -1).sum(0).tolist()
            sizes = [[end, labels[place], *lengths[place :: len(cut)]] for place, end in enumerate(widths)]
            report["batches"].append((rows, round_up(width, chunk), sizes if share.row_weight else []))
        report["packs"] = bool(packed)
        return report

    def _packed_lengths(self, batches: list[Batch]) -> list[list[int]] | None:
        """Of each batch's rows, if every model of the step is sure to compute no padding."""
        trainer, around = self.trainer, upstream.foreign_code(self.trainer)
        may_chunk = self.verdicts.settings.chunked_loss is not False

        def lengths(pipeline: BatchPipeline | None) -> list[list[int]] | None:
            if pipeline is None:
                return None
            own_head = may_chunk and trainer._library.has_own_head(pipeline.model)
            return pipeline.packed_lengths(batches, around + find_foreign(pipeline.model), own_head)

        seconds = (lengths(second.batches) for second in trainer._gaudi.second_models if around)
        return lengths(self.batches) if all(seconds) else None

    def _swap(self, order: Order, own: Parcel) -> Parcel:
        """Under tensor parallelism, a rank deals with those that have its place in the other replicas."""
        tp_size, outgoing = self.tp_size, dict[int, Parcel]()
        replica, place = divmod(ranks.rank(), tp_size)
        for name, receiver in order["sends"]:
            outgoing.setdefault(receiver * tp_size + place, {})[_key(name)] = own[_key(name)]
        senders = {name[0] for dealt in order["passes"] for name in dealt["examples"]} - {replica}
        return self.exchange.swap(outgoing, (sender * tp_size + place for sender in senders))

    def _passes(self, order: Order, examples: Mapping[str, Batch]) -> Iterator[DealtPass]:
        for dealt in order["passes"]:
            chosen = [examples[_key(name)] for name in dealt["examples"]]
            room = Room(*dealt["room"])
            filler = [] if chosen else [self.form.filler(next(iter(examples.values())), room.width)]
            batch = self.form.join(chosen or filler, pad_token(self.shortcuts.inner))
            share = Share([], self.tp_size, dealt_weight=dealt["weight"])
            yield DealtPass(batch, share, room, dealt["filled_rows"], [name[1] for name in dealt["examples"]])


def _key(name: Name) -> str:
    return ".".join(map(str, name))
