"""Where balancing could change the result, it is off with one line. `True` insists, or explains."""

from functools import partial

import pytest
import torch
import transformers as hf
from peft import AdaLoraConfig, get_peft_model

from ..batching.updates import at_step, cross_entropy
from ..support.marks import slow
from ..support.models import collate, examples
from ..support.ranks import rank
from ..trainer.compare import assert_same, one_process
from .runs import ACCUMULATION, DEALS, STEPS, oracle, run, uneven_rows

pytestmark = pytest.mark.host


class MeanOverTokens(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits, labels)


class Doubled(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


class WithPenalty(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + 0.01 * outputs.logits.square().mean()


class HalvesBatches(hf.Trainer):
    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        return [batch | {"input_ids": batch["input_ids"] // 2} for batch in batches], count


class Watcher(hf.TrainerCallback):
    def on_substep_end(self, args, state, control, model, **_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def summed(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels) * labels[:, 1:].ne(-100).sum() / num_items_in_batch


def with_positions(rows):
    batch = collate(rows)
    return batch | {"position_ids": batch["attention_mask"].cumsum(1)}


def centre_rows(trainer):
    trainer.model.model.norm.register_forward_hook(lambda _, given, hidden: hidden - 0.5 * hidden.mean())


def clamp_gradient(trainer):
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))


def drop_the_count(trainer):
    trainer.model_accepts_loss_kwargs = False


# The job, what `run` gets, the reason that is given, and whether insisting is an error.
CASES = {
    "router": (("mixtral", {"config": {"output_router_logits": True}}), {}, "router's auxiliary loss", True),
    "classifier": (("bert", {}), {"rows": examples("classify", 16)}, "not a causal language model", True),
    "mean over tokens": (("llama", {}), {"kind": MeanOverTokens}, "compute_loss|not all divided", True),
    "penalty": (("llama", {}), {"kind": WithPenalty}, "compute_loss|not all divided", True),
    "own sum": (("llama", {}), {"kind": Doubled}, "own compute_loss", False),
    "loss function": (("llama", {}), {"compute_loss_func": summed}, "compute_loss_func", False),
    "own batches": (("llama", {}), {"kind": HalvesBatches}, "own get_batch_samples", True),
    "no count": (("llama", {}), {"change": drop_the_count}, "no num_items_in_batch", True),
    "callback": (("llama", {}), {"callbacks": [Watcher]}, "on_substep_end", None),
    "hook": (("llama", {}), {"change": centre_rows}, "has a hook|depends on the other rows", None),
    "gradient hook": (("llama", {}), {"change": clamp_gradient}, "hook on its gradient", None),
    "late hook": (("llama", {}), {"change": at_step(1, centre_rows)}, "has a hook", None),
    "dropout": (("llama", {"config": {"attention_dropout": 0.2}}), {}, "dropout", None),
    "NEFTune": (("llama", {"neftune_noise_alpha": 5}), {}, "NEFTune", True),
    "other inputs": (("llama", {}), {"data_collator": with_positions}, "position_ids", True),
}
QUICK = ("router", "mean over tokens", "own sum", "callback", "late hook", "dropout", "other inputs")


def cases(names):
    return [name if name in QUICK else slow(name) for name in names]


def lines_about_it(result):
    return [line for line in result.said.splitlines() if "balance_steps" in line]


@pytest.mark.parametrize("name", cases(CASES))
def test_it_is_off_by_default_and_one_line_says_why(job, name):
    (kind, settings), keywords, reason, _ = CASES[name]
    ours = run(job(kind, **settings), 2, **keywords)
    assert_same([ours], oracle(job(kind, **settings), 2, **keywords))
    (line,) = lines_about_it(ours)
    assert any(part in line for part in reason.split("|"))


@pytest.mark.parametrize("name", cases(name for name, case in CASES.items() if case[3]))
def test_insisting_is_an_error_where_the_result_would_differ(job, name):
    (kind, settings), keywords, reason, _ = CASES[name]
    with pytest.raises(
        ValueError, match=rf"balance_steps=True cannot be used: .*({reason}).*Leave balance_steps unset"
    ):
        run(job(kind, balance_steps=True, **settings), 2, **keywords)


@pytest.mark.parametrize("name", cases(name for name, case in CASES.items() if case[3] is False))
def test_insisting_balances_a_loss_of_ones_own_that_is_a_sum(job, on_layout, name):
    keywords = CASES[name][1]
    results = on_layout("ddp", run, job(balance_steps=True), 2, **keywords)
    assert_same(results, oracle(job(), 2, **keywords))
    assert DEALS in results[0].said and "on as asked, although" in results[0].said


@pytest.mark.parametrize("name", cases(["callback", "dropout", "gradient hook"]))
def test_insisting_accepts_what_only_sees_other_passes(job, name):
    (kind, settings), keywords, reason, _ = CASES[name]
    accepted, deals = lines_about_it(run(job(kind, balance_steps=True, **settings), 2, **keywords))
    assert reason in accepted and DEALS in deals


def watch_on_rank_one(step, trainer):
    if rank() == 1:
        at_step(step, lambda _: trainer.model.lm_head.register_forward_hook(lambda *_: None))(trainer)


def test_a_hook_on_one_rank_stops_it_on_all(job, on_layout):
    results = on_layout("ddp", run, job(), 2, change=partial(watch_on_rank_one, 2))
    assert_same(results, oracle(job(), 2))
    deals, stops = lines_about_it(results[0])
    assert DEALS in deals and "leaves a step as it is: lm_head has a hook" in stops


def test_adalora_adds_its_penalty_in_each_pass_and_so_keeps_them(job):
    def adapted():
        config = AdaLoraConfig(target_modules=["q_proj"], total_step=STEPS, task_type="CAUSAL_LM")
        return get_peft_model(job().model(stock=True), config)

    ours = run(job(), 1, model=adapted())
    assert_same([ours], one_process(run, job(), 1, model=adapted())[:2])
    assert "not all divided by num_items_in_batch" in lines_about_it(ours)[0]


def end_the_epoch(trainer):
    trainer.control.should_epoch_stop = trainer.state.epoch < 1


def test_a_callback_that_ends_the_epoch_as_a_step_begins(job):
    keywords = {"change": at_step(2, end_the_epoch)}
    ours = run(job(num_train_epochs=2), 1, **keywords)
    assert_same([ours], oracle(job(num_train_epochs=2), 1, **keywords))
    assert DEALS in ours.said


def test_each_replicas_own_mean_stays_its_own(job, on_layout):
    results = on_layout("ddp", run, job(average_tokens_across_devices=False), 2)
    assert "average_tokens_across_devices=False" in lines_about_it(results[0])[0]


def test_false_turns_it_off_without_a_word(job):
    ours = run(job(balance_steps=False), 1, rows=uneven_rows(ACCUMULATION * STEPS))
    assert not lines_about_it(ours) and len(ours.shapes) == ACCUMULATION * STEPS


@pytest.mark.parametrize("asked", [None, True])
def test_with_one_micro_batch_only_whoever_asked_hears_of_it(job, asked):
    ours = run(job(balance_steps=asked, gradient_accumulation_steps=1, max_steps=1), 2)
    assert ["has no effect" in line for line in lines_about_it(ours)] == [True] * bool(asked)
