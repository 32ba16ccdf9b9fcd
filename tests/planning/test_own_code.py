"""Code that would notice a trace or a recompute gets the result that it gets without a plan."""

import random
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers as hf
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer

from optimum_gaudi import GaudiTrainer

from ..support.marks import slow
from ..support.models import examples
from ..trainer.compare import assert_same, one_process
from .runs import WIDE, assert_identical, choices, run
from .test_budget import AMPLE, Activations, alone, share_of_ample
from .test_running_out import card_of


@dataclass
class Counts:
    calls: int = 0


class Noisy(hf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.own, self.counts = np.random.default_rng(0), Counts()

    def noise(self):
        self.counts.calls += 1
        return random.random() + np.random.rand() + self.own.random() + 1 / self.counts.calls

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        embeddings = self.model.embed_tokens(input_ids) * (1 + self.noise())
        return super().forward(inputs_embeds=embeddings, attention_mask=attention_mask, labels=labels)


def with_noise(job, stock=False):
    job.arguments(stock)
    return run(job, stock, model=Noisy.from_pretrained(job.folder))


def with_outer_noise(job, stock=False):
    outer = random.Random(0)
    job.arguments(stock)
    model = Noisy.from_pretrained(job.folder)
    model.noise = lambda: outer.random()
    return run(job, stock, model=model)


def test_a_trace_draws_none_of_the_models_random_numbers(job):
    plain = job("untied", config=WIDE, max_steps=2)
    assert_same([alone(with_noise, plain.but(memory_budget=AMPLE))], one_process(with_noise, plain)[:2])


@pytest.mark.simulator
def test_without_a_budget_a_models_own_code_is_not_traced(job):
    plain = job("untied", config=WIDE, max_steps=2)
    with card_of(40):
        result = with_outer_noise(plain)
    assert_same([result], one_process(with_outer_noise, plain)[:2])


@pytest.mark.slow
def test_spec_augment_masks_what_it_would_under_stock(job):
    plain = job("whisper")

    def augmented(job, stock=False):
        job.arguments(stock)
        model = job.model()
        model.config.update({"apply_spec_augment": True, "mask_time_prob": 0.3, "mask_time_length": 2})
        return run(job, stock, model=model, train_dataset=examples(job.task))

    assert_same([alone(augmented, plain.but(memory_budget=AMPLE))], alone(augmented, plain, stock=True)[:2])


class Steered(hf.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        with ExitStack() as stack:
            for layer in self.model.layers:
                stack.enter_context(layer.self_attn.o_proj.register_forward_hook(lambda *call: call[2] + 0.05))
            return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


class Wrapper(torch.nn.Module):
    """Stock's `use_cache=False` does not reach the model inside."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @classmethod
    def from_pretrained(cls, folder):
        return cls(hf.AutoModelForCausalLM.from_pretrained(folder))

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        return {"loss": self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss}


@pytest.mark.parametrize("kind", [slow(Steered), Wrapper])
def test_a_model_with_its_own_forward_is_unchanged(job, kind):
    def counted(job):
        job.arguments()
        with Activations() as activations:
            return run(job, model=kind.from_pretrained(job.folder)), activations.count

    plain = job("untied", config=WIDE, max_steps=3)
    ample = alone(counted, plain.but(memory_budget=AMPLE))
    result, count = alone(counted, plain.but(memory_budget=f"{0.8 * choices(ample[0][2])[-1][1]}MiB"))
    warned = any("may not hold" in line for line in result[2])
    assert (count > ample[1], warned) == (kind is Wrapper, kind is Steered)
    assert_identical(result, alone(counted, plain)[0])


def rescaled(model, inputs):
    with rescale_adapter_scale(model, 3.0):
        first = model(**inputs).loss
    return first + model(**inputs).loss


def scaled_by(scale, model, inputs):
    losses = []
    for value in (scale, 1.0):
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale("default", value)
        losses.append(model(**inputs).loss)
    return sum(losses)


def scaled_by_numpy(model, inputs):
    return scaled_by(np.float32(3), model, inputs)


def scaled_by_tensor(model, inputs):
    return scaled_by(2 + torch.rand(()), model, inputs)


def with_frozen_critic(model, inputs):
    output, trained = model(**inputs), [weight for weight in model.parameters() if weight.requires_grad]
    soft = output.logits.softmax(-1) @ model.get_input_embeddings().weight
    for weight in trained:
        weight.requires_grad_(False)
    critic = model(inputs_embeds=soft, labels=inputs["labels"]).loss
    for weight in trained:
        weight.requires_grad_(True)
    return output.loss + critic


def without_adapter(model, inputs):
    embeddings = model.get_input_embeddings()(inputs["input_ids"]).requires_grad_()
    with model.disable_adapter():
        first = model(inputs_embeds=embeddings, labels=inputs["labels"]).loss
    return first * model(**inputs).loss


def then_without_dropout(model, inputs):
    return model(**inputs).loss + model.eval()(**inputs).loss


def on_other_weights(model, inputs):
    doubled = {name: 2 * weight for name, weight in model.named_parameters() if weight.requires_grad}
    return torch.func.functional_call(model, doubled, kwargs=inputs).loss


def from_cache(model, inputs):
    prompt, answer = inputs["input_ids"].chunk(2, dim=1)
    cache = model(input_ids=prompt, use_cache=True).past_key_values
    return model(input_ids=answer, labels=answer, past_key_values=cache).loss


def adversarial(model, inputs):
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    clean = model(inputs_embeds=embeddings, labels=inputs["labels"]).loss
    (slope,) = torch.autograd.grad(clean, embeddings, retain_graph=True)
    return clean + model(inputs_embeds=embeddings + 0.01 * slope.sign(), labels=inputs["labels"]).loss


def with_loss(job, loss):
    class OwnLoss(GaudiTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **keywords):
            if return_outputs:
                return super().compute_loss(model, inputs, return_outputs, **keywords)
            return loss(model, inputs)

    return run(job, trainer_class=OwnLoss)


COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


@pytest.mark.parametrize(
    ("loss", "args"),
    [
        (rescaled, {}),
        (from_cache, {}),
        *(slow(loss, {}) for loss in (without_adapter, then_without_dropout, on_other_weights)),
        *(slow(loss, {}) for loss in (scaled_by_numpy, scaled_by_tensor, with_frozen_critic)),
        *(
            slow(loss, args)
            for loss in (rescaled, then_without_dropout, from_cache)
            for args in ({"fp8": True}, COMPILED)
        ),
    ],
)
def test_a_loss_that_changes_the_model_between_its_calls(job, loss, args):
    plain = job(lora={"dropout": 0.2}, config=WIDE, max_steps=3, **args)
    result = alone(with_loss, plain.but(memory_budget=share_of_ample(alone, plain, 0.9)), loss)
    assert choices(result[2])[-1][0] > 0
    swaps_scales = any("Intel's Transformer Engine" in line for line in result[2])
    warns = swaps_scales or loss in (from_cache, on_other_weights, then_without_dropout)
    assert any("may not hold" in line for line in result[2]) == warns
    assert_identical(result, alone(with_loss, plain, loss))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2", "zero3"])
def test_such_a_loss_on_several_ranks(job, on_layout, layout):
    plain = job(lora=True, config=WIDE, max_steps=3)
    budget = share_of_ample(lambda *given: on_layout(layout, *given)[0], plain, 0.9)
    result = on_layout(layout, with_loss, plain.but(memory_budget=budget), rescaled)[0]
    assert choices(result[2])[-1][0] > 0
    assert_identical(result, on_layout(layout, with_loss, plain, rescaled)[0])


@pytest.mark.sim
def test_an_ample_budget_recomputes_nothing_in_the_first_pass_either(job):
    plain = job(config=WIDE, max_steps=2, fp8=True)  # whose checkpoints on a card refuse `autograd.grad`
    assert_identical(
        alone(with_loss, plain.but(memory_budget=AMPLE), adversarial), alone(with_loss, plain, adversarial)
    )
