"""Code that a check at start-up cannot judge gets stock's batches, and one line says so."""

import functools

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from ..support.marks import slow
from ..support.models import collate, examples
from ..support.runs import forget_earlier_runs
from .updates import assert_same_update, at_step, learn, left_padded, with_loss

pytestmark = pytest.mark.host


class RowMean(nn.Module):
    """Starts as the identity, and learns to mix a row's positions."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(32))

    def forward(self, hidden):
        return hidden + self.gate * hidden.mean(1, keepdim=True)


def with_module(model):
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, RowMean())
    return model


def with_hook(model):
    model.mixer = RowMean()
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: model.mixer(output))
    return model


def with_patch(model):
    model.mixer, mlp = RowMean(), model.model.layers[0].mlp
    stock = mlp.forward
    mlp.forward = functools.wraps(stock)(lambda hidden: model.mixer(stock(hidden)))
    return model


def with_lily(model):
    return peft.get_peft_model(model, peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("build", [with_module, with_hook, with_patch, with_lily])
def test_what_starts_at_zero_is_not_trusted(job, build):
    ours, stock = assert_same_update(job(), build=build, like_gaudi=True)
    assert ours.shapes == stock.shapes
    assert ours.said.count("skip_padding is off") == ours.said.count("shape_buckets is off") == 1
    assert ("Less work for the same loss: chunked_loss." in ours.said) == (build is with_module)  # inside the decoder


def test_what_is_attached_later_counts(job, monkeypatch):
    def mixing(module, inputs, output):
        return output + output.mean(1, keepdim=True) if isinstance(module, LlamaMLP) else output

    def patch(trainer):
        stock = LlamaMLP.forward
        monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: mixing(self, hidden, stock(self, hidden)))

    def add_module(trainer):
        trainer.model.model.layers[0].mlp.act_fn = nn.Sequential(hf.activations.SiLUActivation(), nn.Softmax(dim=1))

    def hook(trainer):
        trainer.model.model.layers[1].mlp.register_forward_hook(mixing)

    for attach in (hook, add_module, patch):
        runs = []
        for stock in (True, False):
            runs.append(learn(job(), stock, change=at_step(3, attach), like_gaudi=attach is not add_module))
            monkeypatch.undo()
        torch.testing.assert_close(runs[1].update, runs[0].update, atol=1e-5, rtol=0)
        assert runs[1].shapes[:2] != runs[0].shapes[:2] and runs[1].shapes[2:] == runs[0].shapes[2:]


def test_a_hook_on_the_embedding_gets_the_users_tokens_and_costs_nothing(job):
    def position_dependent(model):
        def scaled(module, inputs, output):
            return output * torch.linspace(0.5, 1.5, output.shape[1])[:, None]

        model.get_input_embeddings().register_forward_hook(scaled)
        return model

    ours, stock = assert_same_update(job(), build=position_dependent)
    assert ours.positions < 0.8 * stock.positions
    assert {width for _, width in assert_same_update(job(), build=position_dependent, like_gaudi=True)[0].shapes} == {
        32
    }


def test_insisting_is_followed_and_still_checked_by_numbers(job):
    def hooked(change):
        def build(model):
            model.model.layers[0].register_forward_hook(lambda module, inputs, output: change(output))
            return model

        return build

    ours, stock = assert_same_update(job(), build=hooked(torch.tanh), ours={"skip_padding": True})
    assert ours.positions < 0.8 * stock.positions and "skip_padding is on as asked, although" in ours.said
    # Far below what bf16 resolves.
    slightly_mixed = hooked(lambda output: output + 0.002 * output.mean(1, keepdim=True))
    run = job(bf16=True)
    run.loading = {"dtype": torch.bfloat16}
    with pytest.raises(ValueError, match="skip_padding=True cannot be used: a packed row does not give"):
        learn(run, False, build=slightly_mixed, ours={"skip_padding": True})
    assert "skip_padding, chunked_loss." in learn(run, False, ours={"skip_padding": True}).said


def test_an_own_loss_function_in_bf16(job):
    class PerExample(hf.LlamaForCausalLM):
        def loss_function(self, logits, labels, vocab_size, **_):
            each = nn.functional.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="none")
            return (each.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()

    ours, stock = assert_same_update(job(bf16=True), 0.03, build=lambda _: PerExample.from_pretrained(job().folder))
    assert ours.positions < 0.9 * stock.positions


def test_buckets_stay_below_a_term_that_only_training_has(job):
    class Regularised(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids, attention_mask).logits
            return {"loss": nn.functional.cross_entropy(logits, labels) + self.training * logits.var(0).sum()}

    def build(_):
        return Regularised.from_pretrained(job("bert").folder)

    ours, _ = assert_same_update(job("bert"), build=build, train_dataset=examples("classify", 10), like_gaudi=True)
    assert "shape_buckets is off" not in ours.said and "shape_buckets leaves" not in ours.said


@pytest.mark.parametrize("attention", ["eager", slow("sdpa")])
def test_buckets_with_left_padding(job, attention):
    run = job(config={"pad_token_id": None})
    run.loading = {"attn_implementation": attention}
    for skip_padding in (None, False):
        assert_same_update(run, data_collator=left_padded, ours={"shape_buckets": True, "skip_padding": skip_padding})


ROPES = {
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "original_max_position_embeddings": 48,
    },
}


@pytest.mark.parametrize("rope", ROPES)
def test_frequencies_that_follow_the_width_stay_stocks(job, rope):
    longest = 48 if rope == "dynamic" else 192
    run = job(config={"max_position_embeddings": longest, "rope_parameters": ROPES[rope] | {"rope_theta": 1e4}})
    widths = [20, 90, 40, 48, 70, 47, 49, 35]
    rows = [[3 + at % 90 for at in range(width - 3 * row)] for width in widths for row in range(6)]
    data = [{"input_ids": tokens, "labels": tokens} for tokens in rows]
    ours, stock = assert_same_update(run.but(max_steps=8, learning_rate=0.05), train_dataset=data, like_gaudi=True)
    assert ours.shapes != stock.shapes
    predictions = []
    for is_stock in (True, False):
        forget_earlier_runs()
        trainer = (run if is_stock else run.but(shape_buckets=True)).trainer(is_stock)
        predictions.append(trainer.predict(data).predictions)
    torch.testing.assert_close(*predictions, atol=1e-4, rtol=0)


def test_named_buckets_hold_for_batches_without_padding(job):
    tokens = [[3 + at for at in range(length)] for length in (33, 40, 47, 54) for _ in range(6)]
    data = [{"input_ids": row, "labels": row} for row in tokens]
    ours, _ = assert_same_update(job(learning_rate=0.05), train_dataset=data, ours={"shape_buckets": [64]})
    assert set(ours.shapes) == {(6, 64)}


def test_answers_far_into_a_row_get_no_filler_rows(job):
    def build(_):
        return hf.AutoModelForQuestionAnswering.from_pretrained(job("bert").folder)

    answers = [3, *range(10, 19)]
    data = [{"input_ids": [5 + at] * 20, "start_positions": at, "end_positions": at + 1} for at in answers]
    assert_same_update(job("bert"), build=build, train_dataset=data, like_gaudi=True)


def test_as_many_classes_as_positions(job):
    run = job("bert", config={"num_labels": 12, "problem_type": "multi_label_classification"})
    data = [{"input_ids": [5 + row] * (12 if row > 5 else 9), "labels": torch.eye(12)[row]} for row in range(12)]
    assert_same_update(run, train_dataset=data, like_gaudi=True)


@pytest.mark.parametrize("kind", ["clip", slow("siglip")])
def test_a_contrastive_loss_gets_no_filler_rows(job, tmp_path, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 101, "eos_token_id": 2}, sizes | {"image_size": 8, "patch_size": 4}
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    hf.AutoModel.from_config(config).save_pretrained(tmp_path)
    data = [
        {"input_ids": [3 + at] * 5, "pixel_values": row["pixel_values"]} for at, row in enumerate(examples("image", 10))
    ]
    assert_same_update(
        job(learning_rate=0.01),
        build=lambda _: hf.AutoModel.from_pretrained(tmp_path),
        train_dataset=data,
        data_collator=lambda rows: collate(rows) | {"return_loss": True},
        like_gaudi=True,
    )


def test_outputs_without_names_are_not_trimmed_by_guess(job):
    def loss(model, inputs, labels):
        return nn.functional.cross_entropy(model(**inputs)[0], labels)

    run = job("bert", config={"return_dict": False})
    assert_same_update(run, trainer_class=with_loss(loss), train_dataset=examples("classify", 10), like_gaudi=True)
