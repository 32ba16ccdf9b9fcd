import pytest
import torch
import transformers as hf

from optimum_gaudi import GaudiTrainer

from ..support.marks import sim, slow
from ..support.models import collate, examples
from ..support.observe import FirstArguments, messages, token_shapes
from ..support.runs import assert_same_run, forget_earlier_runs, oracle, result_of, train

BOTH = {"skip_padding": True, "chunked_loss": True}


def watched(job, **keywords):
    """The run, the shapes of the tokens that the decoder got, and the most rows of logits in one loss."""
    trainer = job.trainer(**keywords)
    with token_shapes(trainer.model) as shapes, FirstArguments(torch.nn.functional.cross_entropy) as logits:
        trainer.train()
    return result_of(trainer, 1), shapes, max((shape[0] for shape in logits), default=0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_defaults_do_less_work_for_the_same_run(job, kind, side):
    padded = {"data_collator": lambda rows: collate(rows, side)}
    run, shapes, logits = watched(job(kind, gradient_accumulation_steps=2, shape_buckets=False), **padded)
    assert_same_run(run, oracle(job(kind, gradient_accumulation_steps=2), **padded))
    real = sum(len(row["input_ids"]) for row in examples("causal")) / 8
    assert sum(rows * width for rows, width in shapes) / len(shapes) < 1.2 * real
    assert 0 < logits < real


@pytest.mark.parametrize("name", [slow("ddp"), "fsdp1", "fsdp2", slow("zero2"), "zero3", "tp"])
def test_all_of_it_on_every_layout(job, on_layout, name):
    trained_head = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    run = job("untied", trained_head, gradient_accumulation_steps=2)
    result, shapes, logits = on_layout(name, watched, run.but(**BOTH, shape_buckets=[32]))[0]
    assert_same_run(result, oracle(run))
    assert {width for _, width in shapes} == {32}
    assert 0 < logits <= max(rows for rows, _ in shapes) * 32


def test_an_auxiliary_loss_is_kept(job, caplog):
    run = job("mixtral", config={"output_router_logits": True, "router_aux_loss_coef": 0.5})
    assert_same_run(train(run.but(chunked_loss=True)), oracle(run))
    assert "skip_padding is off: its decoder returns more" in caplog.text


def test_token_counts_are_those_of_the_users_batches(job):
    counts = []
    for stock in (True, False):
        trainer = job(include_num_input_tokens_seen="non_padding").trainer(stock)
        trainer.train()
        counts.append((trainer.state.num_input_tokens_seen, trainer.state.total_flos))
        forget_earlier_runs()
    assert counts[0] == counts[1]


class OwnLoss(GaudiTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert inputs["attention_mask"].ndim == 2
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def with_positions(rows):
    batch = collate(rows)
    return batch | {"position_ids": 2 * batch["attention_mask"].cumsum(1)}


@pytest.mark.parametrize(
    ("args", "keywords", "reason"),
    [
        ({}, {"trainer_class": OwnLoss}, "its own compute_loss"),
        ({}, {"data_collator": with_positions}, r"other inputs.*position_ids"),
        ({"label_smoothing_factor": 0.1}, {}, "label smoothing"),
    ],
)
def test_falling_back_gives_one_line_and_insisting_an_error(job, caplog, args, keywords, reason):
    expected = oracle(job(**args), **{key: value for key, value in keywords.items() if key != "trainer_class"})
    assert_same_run(train(job(**args), **keywords), expected)
    assert caplog.text.count("chunked_loss is off") == 1
    assert caplog.text.count("skip_padding leaves a batch as it is") == ("data_collator" in keywords)
    with pytest.raises(ValueError, match=f"chunked_loss=True cannot be used: .*{reason}"):
        train(job(chunked_loss=True, **args), **keywords)


@pytest.mark.host
def test_with_dropout_the_default_keeps_stocks_very_masks(job, caplog):
    run = job(lora={"dropout": 0.3}, learning_rate=0.05)
    assert_same_run(train(run), oracle(run))
    assert "dropout would draw other masks" in caplog.text
    assert max(rows for rows, _ in watched(run.but(skip_padding=True))[1]) < 6


def test_a_classifier_cannot_insist(job):
    with pytest.raises(ValueError, match="not a causal language model"):
        train(job("bert", chunked_loss=True))


def _ignoring_positions(job):
    model = job.model()

    def first_positions(module, args, output):
        if args[0].shape[0] == 2 and job.args.get("fsdp"):
            raise TypeError("no such positions here")
        return module.weight[: output.shape[1]].expand_as(output)

    model.transformer.wpe.register_forward_hook(first_positions)
    with pytest.raises(ValueError) as refusal:
        train(job.but(skip_padding=True), model=model)
    return str(refusal.value)


@pytest.mark.parametrize(("name", "reason"), [slow("ddp", "does not give"), ("fsdp2", "no such positions")])
def test_a_failed_probe_stops_all_ranks_that_insist(job, on_layout, name, reason):
    first, second = on_layout(name, _ignoring_positions, job("gpt2"))
    assert first == second and reason in first


def _with_alibi(job):
    with messages() as said:
        return train(job), said


@pytest.mark.parametrize("name", [slow("ddp"), "fsdp2", "fsdp1"])
def test_a_model_that_fails_the_probe_still_trains_on_all_ranks(job, on_layout, name):
    (first, said), (second, _) = on_layout(name, _with_alibi, job("bloom"))
    assert_same_run(first, oracle(job("bloom")))
    assert_same_run(second, oracle(job("bloom")))
    (verdict,) = [message for message in said if "skip_padding" in message]
    assert "skip_padding is off: it does not take a packed row's mask and positions (the model raised" in verdict


def _train_and_predict(job, stock=False):
    trainer = job.trainer(stock)
    trainer.train_dataset = trainer.train_dataset[:20]  # the last batch is short
    trainer.train()
    trainer.evaluate()
    with FirstArguments(torch.nn.functional.linear, training=False) as shapes:
        output = trainer.predict(trainer.train_dataset)
    passes = len(shapes) // 4
    shapes = {tuple(shapes[start : start + passes]) for start in range(0, len(shapes), passes)}
    forget_earlier_runs()
    return result_of(trainer, 1), output, shapes


@pytest.mark.parametrize("kind", [sim("llama"), "bert", "t5", "vit", "scorer"])
def test_buckets_change_no_result(job, kind):
    run = job(kind)
    expected, theirs, _ = _train_and_predict(run, stock=True)
    result, ours, shapes = _train_and_predict(run.but(shape_buckets=[24]))
    assert_same_run(result, expected)
    assert len(shapes) == 1 + (kind == "scorer")  # a regression target cannot mark a row as filler
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], abs=1e-5)
    torch.testing.assert_close(ours[:2], theirs[:2], atol=1e-4, rtol=0)


def test_a_loss_over_positions_is_not_padded(job, caplog):
    def spans(rows):
        batch = collate(rows)
        return {key: batch[key] for key in ("input_ids", "attention_mask")} | dict.fromkeys(
            ("start_positions", "end_positions"), batch["labels"]
        )

    def run(stock, **args):
        folder = job("bert").folder  # first, as saving the model draws random numbers
        torch.manual_seed(0)
        model = hf.AutoModelForQuestionAnswering.from_pretrained(folder)
        return train(job("bert", remove_unused_columns=False, **args), stock, model=model, data_collator=spans)

    expected = run(stock=True)
    forget_earlier_runs()
    assert_same_run(run(stock=False), expected)
    with pytest.raises(ValueError, match="more padding changes the model's results"):
        run(stock=False, shape_buckets=[32])


@pytest.mark.hpu
def test_thirty_lengths_make_few_shapes_or_one_warning(job, caplog):
    rows = [{"input_ids": [5] * n, "labels": [5] * n} for n in range(20, 50)]
    run = job(max_steps=30, per_device_train_batch_size=1)
    assert len(set(watched(run, train_dataset=rows)[1])) == 2
    assert "keeps compiling" not in caplog.text
    train(run.but(shape_buckets=False), train_dataset=rows)
    assert caplog.text.count("keeps compiling") == 1


def test_a_models_own_loss_function_is_kept(job, caplog):
    def weighted(logits, labels, vocab_size, **_):
        weight = 1 + 9.0 * (torch.arange(vocab_size, device=logits.device) > 90)
        return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], weight)

    runs = []
    for stock in (True, False):
        model = job().model(stock)
        model.loss_function = weighted
        runs.append(train(job(), stock, model=model))
        forget_earlier_runs()
    assert_same_run(*runs)
    assert caplog.text.count("chunked_loss is off: the model runs tests.") == 1


def test_pooling_over_padding_sees_only_the_users_own(job):
    class MeanPooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = hf.AutoModel.from_pretrained(job("bert").folder)

        def forward(self, input_ids, attention_mask, labels):
            logits = self.encoder(input_ids, attention_mask).last_hidden_state.mean(1)[:, :2]
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    rows = [{"input_ids": [5 + n] * (140 - n), "labels": n % 2} for n in range(6)]
    expected = job("bert").trainer(stock=True, model=MeanPooled()).predict(rows).predictions
    forget_earlier_runs()
    with FirstArguments(torch.nn.functional.gelu, training=False) as shapes:
        ours = job("bert", shape_buckets=True).trainer(model=MeanPooled()).predict(rows).predictions
    torch.testing.assert_close(ours, expected)
    assert shapes[-1][:2] == (6, 256)


def test_nested_outputs_keep_their_shapes_and_one_row_proves_nothing_of_rows(job):
    run = job("bert", config={"output_hidden_states": True})
    trainer = run.but(shape_buckets=[24]).trainer()
    with FirstArguments(torch.nn.functional.gelu, training=False) as shapes:
        trainer.predict(trainer.eval_dataset[:1])
    assert shapes[-1][:2] == (1, 24)  # widened, but given no filler rows
    ours = trainer.predict(trainer.eval_dataset[:7]).predictions
    forget_earlier_runs()
    torch.testing.assert_close(ours, run.trainer(stock=True).predict(trainer.eval_dataset[:7]).predictions)
