"""Trains with stock Trainer and with ours, and compares what the weights learned."""

from dataclasses import dataclass

import torch
import transformers as hf

from optimum_gaudi import GaudiTrainerMixin

from ..support.internals import pretend_to_compile_per_shape
from ..support.models import collate, examples
from ..support.observe import FirstArguments, messages
from ..support.runs import forget_earlier_runs

SGD = {"optim": "sgd", "learning_rate": 0.3, "weight_decay": 0.0, "remove_unused_columns": False}
REAL_TOKENS = sum(len(row["input_ids"]) for row in examples("causal")[:24])  # in four steps


@dataclass
class Learned:
    update: torch.Tensor
    losses: list
    shapes: list  # rows and width of each training pass of the first Llama block
    said: str
    trainer: hf.Trainer

    @property
    def positions(self):
        return sum(rows * width for rows, width in self.shapes)


def trainable(model):
    return torch.cat([weight.detach().float().cpu().flatten() for weight in model.parameters() if weight.requires_grad])


def learn(job, stock, build=None, change=None, trainer_class=hf.Trainer, like_gaudi=False, ours=None, **keywords):
    """`build` makes the model from the job's own, `change` gets the trainer, and `ours` are Gaudi arguments."""
    forget_earlier_runs()
    run = job.but(**SGD | {"train_sampling_strategy": "sequential"} | job.args | ({} if stock else ours or {}))
    args = run.arguments(stock)
    model = (build or (lambda model: model))(run.model(stock))
    kind = trainer_class if stock else type("Mixed", (GaudiTrainerMixin, trainer_class), {})
    trainer = run.trainer(stock, model, kind, args, **keywords)
    if like_gaudi and not stock:
        pretend_to_compile_per_shape(trainer)
    if change:
        change(trainer)
    start = trainable(model)
    with messages() as said, FirstArguments(torch.nn.functional.silu) as shapes:
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Learned(trainable(model) - start, losses, [shape[:2] for shape in shapes[::2]], "\n".join(said), trainer)


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def assert_same_update(job, tolerance=1e-4, **keywords):
    """Gives our run and stock's."""
    stock, ours = (learn(job, stock, **keywords) for stock in (True, False))
    assert distance(ours.update, stock.update) < tolerance
    torch.testing.assert_close(ours.losses, stock.losses, rtol=tolerance, atol=0)
    return ours, stock


def left_padded(rows):
    """With the usual labels of language modelling, by which the last padded position predicts the first token."""
    batch = collate(rows, "left")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def with_loss(loss):
    """A Trainer class whose loss is `loss(model, inputs, labels)`."""

    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs, inputs.pop("labels"))

    return OwnLoss


def at_step(step, action):
    """A `change` that calls `action(trainer)` as this step begins."""

    def change(trainer):
        class Later(hf.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step + 1 == step:
                    action(trainer)

        trainer.add_callback(Later)

    return change
