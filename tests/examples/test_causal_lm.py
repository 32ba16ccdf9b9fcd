import logging

import pytest
from common.arguments import ModelArguments
from common.causal_lm import UNLABELLED, CausalDataArguments, make_collator, tokenize
from common.models import load_tokenizer
from common.read_row import instruction_prompt
from datasets import Dataset

pytestmark = pytest.mark.host
ROW = {"instruction": "Add.", "input": "1 2", "output": "3"}


@pytest.fixture
def tokenizer(model_folder):
    return load_tokenizer(ModelArguments(str(model_folder)))


def flags(**values):
    return CausalDataArguments(train_file="rows.jsonl", **values)


def encode(rows, tokenizer, **values):
    return tokenize(Dataset.from_list(rows), tokenizer, flags(**values), "train").to_list()


def labelled_text(row, tokenizer):
    return tokenizer.decode([label for label in row["labels"] if label != UNLABELLED])


@pytest.mark.parametrize(
    ("row", "values"),
    [
        (ROW, {}),
        ({**ROW, "text": "Alpaca has this column too"}, {}),
        ({"question": "Add.", "context": "1 2", "answer": 3}, {"sql_prompt": True}),
        (
            {"q": "Add.", "c": "1 2", "a": "3"},
            {"instruction_column_name": "q", "input_column_name": "c", "output_column_name": "a"},
        ),
    ],
)
def test_only_the_answer_and_its_end_are_labelled(tokenizer, row, values):
    [encoded] = encode([row], tokenizer, **values)
    assert tokenizer.decode(encoded["input_ids"]) == instruction_prompt("Add.", "1 2") + "3</s>"
    assert labelled_text(encoded, tokenizer) == "3</s>"


def test_chat_prompt_uses_the_template(tokenizer):
    tokenizer.chat_template = "[{{ messages[0].content }}]{% if add_generation_prompt %}>{% endif %}"
    [encoded] = encode([ROW], tokenizer, chat_prompt=True)
    assert tokenizer.decode(encoded["input_ids"]) == "[Add.\n\n1 2]>3</s>"
    assert labelled_text(encoded, tokenizer) == "3</s>"


def test_packing_keeps_every_token_and_gives_one_shape(tokenizer):
    values = {"dataset_concatenation": True, "max_seq_length": 4}
    blocks = encode([{"text": "abcde"}, {"text": " "}, {"text": "fgh"}], tokenizer, **values)
    assert [labelled_text(block, tokenizer) for block in blocks] == ["abcd", "e</s>fg", "h</s>"]
    batch = make_collator(tokenizer, flags(**values))(blocks[-1:])
    assert batch["attention_mask"].tolist() == [[1, 1, 0, 0]]
    assert batch["labels"][0, 2:].tolist() == [UNLABELLED] * 2


def test_batches_are_padded_to_their_longest_row(tokenizer):
    batch = make_collator(tokenizer, flags())(encode([{"text": "abc"}, {"text": "a"}], tokenizer))
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_rows_that_are_cut_or_dropped_are_counted(tokenizer, caplog):
    rows = [ROW, {**ROW, "input": "x" * 99}, {**ROW, "output": "x" * 99}, {**ROW, "output": None}]
    with caplog.at_level(logging.INFO, "examples"):
        assert len(encode(rows, tokenizer, max_seq_length=64)) == 2
    assert "1 blank rows dropped; 2 cut to 64 tokens; 1 dropped with no answer token left" in caplog.text


@pytest.mark.parametrize(
    ("row", "values", "message"),
    [
        ({"body": "a"}, {}, r"\['body'\] and lacks \['instruction', 'output'\]"),
        (ROW, {"input_column_name": "typo"}, r"lacks \['typo'\]"),
        (ROW, {"chat_prompt": True}, "no chat template"),
        (ROW, {"max_seq_length": 8}, "Raise --max_seq_length"),
        ({"text": ""}, {}, "blank in every train row"),
    ],
)
def test_unusable_rows_are_refused(tokenizer, row, values, message):
    with pytest.raises(SystemExit, match=message):
        encode([row], tokenizer, **values)
