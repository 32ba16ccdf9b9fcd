"""Scripts that ranks with context parallelism and stock Trainer in one process both run."""

from functools import partial

import torch
import transformers as hf

from ..batching.updates import SGD, cross_entropy, left_padded
from ..support.internals import pretend_to_compile_per_shape
from ..support.models import collate, examples
from ..support.observe import messages
from ..trainer.compare import assert_same, mixed, one_process, outcome

PAIR = {"context_parallel_size": 2}
_STEPS = SGD | {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}


def labelled_padding(rows):
    batch = collate(rows)
    return batch | {"labels": batch["input_ids"]}


def with_holes(rows):
    batch = collate(rows)
    batch["attention_mask"][:, 2] = 0
    return batch


def flattened(rows):
    return hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)


def under_own_mask(rows):
    """The first three tokens see each other."""
    batch = collate(rows)
    real, columns = batch["attention_mask"].bool(), torch.arange(batch["labels"].shape[1])
    allowed = (columns <= columns[:, None].clamp(min=2)) & real[:, None, None]
    return batch | {"attention_mask": torch.zeros(allowed.shape).masked_fill(~allowed, torch.finfo().min)}


COLLATORS = {
    "right": collate,
    "left": left_padded,
    "wide": partial(collate, width=37),
    "labelled padding": labelled_padding,
    "holes": with_holes,
    "packed": flattened,
    "own mask": under_own_mask,
}


class ReadsEverything(hf.Trainer):
    """Logits and hidden states at every position, and the gradient of the embeddings, for a second pass."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, embeds = inputs.pop("labels"), self.model.get_input_embeddings()(inputs.pop("input_ids"))
        if torch.is_grad_enabled():
            loss = cross_entropy(self.model(inputs_embeds=embeds, **inputs).logits, labels)
            embeds = embeds + 0.1 * torch.nn.functional.normalize(
                torch.autograd.grad(loss, embeds, retain_graph=True)[0]
            )
        outputs = model(inputs_embeds=embeds, output_hidden_states=True, **inputs)
        loss = cross_entropy(outputs.logits, labels) + outputs.hidden_states[1].std() + outputs.logits.std()
        return (loss, {"logits": outputs.logits}) if return_outputs else loss


def script(job, stock=False, collator="right", kind=hf.Trainer, change=None, buckets=False, **keywords):
    """The log, the weights, and what was said."""
    job, rows = job.but(**_STEPS | job.args), examples(job.task, 18)
    keywords = {
        "train_dataset": rows,
        "eval_dataset": rows[:7],
        "data_collator": COLLATORS.get(collator, collator),
    } | keywords
    trainer = job.trainer(stock, trainer_class=mixed(kind, stock), **keywords)
    if buckets and not stock:
        pretend_to_compile_per_shape(trainer)
    if change:
        change(trainer)
    with messages() as said:
        return *outcome(trainer), "\n".join(said)


def assert_equals_stock(on_layout, job, layout="ddp", count=None, ours=PAIR, is_cut=True, **keywords):
    """Returns what rank 0 said."""
    results = on_layout(layout, script, job.but(**ours), count=count, **keywords)
    assert_same(results, one_process(script, job, **keywords)[:2])
    assert ("does not cut a call" not in results[0][2]) == is_cut, results[0][2]
    return results[0][2]
