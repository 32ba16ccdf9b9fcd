"""The reader that the chat examples share, from a file to the tokens that run_lora_clm.py learns."""

import json
import logging
import subprocess
import sys

import pytest
from common.causal_lm import CausalDataArguments, tokenize
from common.read_file import read_file
from datasets import Dataset, Features, Json

from .chats import ASK, CALL, CALLING, CALLING_MARKED, TEMPLATE, TOOL, WEIGHTED, chat_tokenizer, marked, says, user
from .launch import EXAMPLES, write_rows

pytestmark = pytest.mark.host


@pytest.fixture
def tokenizer(model_folder):
    return chat_tokenizer(model_folder)


@pytest.fixture
def learn(tokenizer, tmp_path):
    def learn(*rows, source=None, **flags):
        source = source or read_file(write_rows(tmp_path / "rows.jsonl", rows), pack=True)
        tokens = tokenize(source, tokenizer, CausalDataArguments(train_file="rows", **flags), "train")
        return [marked(row["input_ids"], row["labels"], tokenizer) for row in tokens]

    return learn


def asked(instruction, context=""):
    return f"### Instruction:\n{instruction}\n\n" + f"### Input:\n{context}\n\n" * bool(context) + "### Response:\n"


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


ALPACA = {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": [["Q0", "A0"]]}
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "?"}]
FORMATS = {
    "Alpaca": (ALPACA, f"S\n\n{asked('Q0')}⟦A0</s>⟧{asked('Q')}⟦A</s>⟧"),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A"}, f"{asked('Q', 'C')}⟦A</s>⟧"),
    "prompt and completion": ({"prompt": "Q:", "completion": " A"}, "Q:⟦ A</s>⟧"),
    "blank optional columns": ({"prompt": "Q:", "completion": " A", "system": None, "input": ""}, "Q:⟦ A</s>⟧"),
    "a null input": ({"question": "Q", "input": None, "context": "C", "answer": "A"}, f"{asked('Q', 'C')}⟦A</s>⟧"),
    "question and answer": ({"Question": "Q", "Answer": 3}, f"{asked('Q')}⟦3</s>⟧"),
    "no tools": ({"instruction": "Q", "output": "A", "tools": "[]"}, f"{asked('Q')}⟦A</s>⟧"),
    "JSON as an answer": (
        {"instruction": "Q", "output": json.dumps([ASK])},
        f"{asked('Q')}⟦{json.dumps([ASK])}</s>⟧",
    ),
    "turns as prompt and completion": (
        {"prompt": [ASK, says("A0"), ASK], "completion": [says("A")]},
        "<user>Q</s><assistant>A0</s><user>Q</s><assistant>⟦A</s>⟧",
    ),
    "weights": ({"messages": WEIGHTED}, "<user>Q</s><assistant>Wrong</s><user>Q</s><assistant>⟦Right</s>⟧"),
    "a weight as text": (
        {"messages": [ASK, says("A", weight="0"), says("B", weight="1")]},
        "<user>Q</s><assistant>A</s><assistant>⟦B</s>⟧",
    ),
    "reasoning and parts": (
        {"messages": [user(PARTS), says("A", reasoning_content="R")]},
        "<user>Q?</s><assistant>⟦(R)A</s>⟧",
    ),
    "tool calls": (CALLING, CALLING_MARKED),
    "ShareGPT": (
        {
            "conversations": shared(
                ("human", "Q"),
                ("function_call", '{"name": "f", "arguments": {"x": 0.3, "y": null}}'),
                ("observation", "7"),
                ("gpt", "A"),
            ),
            "tools": json.dumps([TOOL["function"]]),
        },
        CALLING_MARKED,
    ),
    "a system column": (
        {"conversations": shared(("human", "Q"), ("gpt", "A")), "system": "S"},
        "<system>S</s><user>Q</s><assistant>⟦A</s>⟧",
    ),
    "the chosen answer of a pair": (
        {"conversations": shared(("human", "Q")), "chosen": shared(("gpt", "A"))[0], "rejected": says("B")},
        "<user>Q</s><assistant>⟦A</s>⟧",
    ),
    "template options": (
        {"messages": [ASK, says("A")], "chat_template_kwargs": {"greeting": "Hi"}},
        "Hi<user>Q</s><assistant>⟦A</s>⟧",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_needs_no_flag(learn, name):
    row, expected = FORMATS[name]
    assert learn(row) == [expected]


def test_a_history_in_the_chat_template(learn):
    expected = "<system>S</s><user>Q0</s><assistant>⟦A0</s>⟧<user>Q</s><assistant>⟦A</s>⟧"
    assert learn(ALPACA, chat_prompt=True) == [expected]


@pytest.mark.parametrize("answer", [shared(("gpt", "A"))[0], [ASK, says("A")]])
def test_a_named_column_may_hold_turns(learn, answer):
    flags = {"instruction_column_name": "q", "output_column_name": "best"}
    assert learn({"q": "Q", "best": answer}, **flags) == ["<user>Q</s><assistant>⟦A</s>⟧"]


def calling(**arguments):
    return {"messages": [ASK, says(None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]}


def test_a_row_gains_nothing_from_its_neighbours(learn):
    arguments = [{"a": 1, "b": None}, {"c": "x", "a": 2.5}, {"a": [True]}]
    *calls, parts = learn(*(calling(**each) for each in arguments), {"messages": [user(PARTS), says("A")]})
    assert calls == [f"<user>Q</s><assistant>⟦!f{json.dumps(each)}</s>⟧" for each in arguments]
    assert parts == "<user>Q?</s><assistant>⟦A</s>⟧"


@pytest.mark.parametrize("features", [None, Features(messages=Json())], ids=["structs", "json"])
def test_a_hub_data_set_gives_each_call_its_own_arguments(learn, features):
    source = Dataset.from_list([calling(a=0.3), calling(b="x")], features)
    assert [row.partition("!f")[2] for row in learn(source=source)] == ['{"a": 0.3}</s>⟧', '{"b": "x"}</s>⟧']


def test_a_table_may_hold_turns_as_json(learn, tmp_path):
    (tmp_path / "rows.tsv").write_text(f"id\tmessages\n1\t{json.dumps([ASK, says('A')])}\n")
    assert learn(source=read_file(tmp_path / "rows.tsv", pack=True)) == ["<user>Q</s><assistant>⟦A</s>⟧"]


def test_a_template_that_wants_arguments_as_text_gets_them(learn, tokenizer):
    tokenizer.chat_template = TEMPLATE.replace("call.function.arguments | tojson", "'' + call.function.arguments")
    assert learn(CALLING) == [CALLING_MARKED]


def test_a_call_that_only_the_reply_ends_is_learnt_with_that_token(learn, tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    tokenizer.chat_template = TEMPLATE.replace("</s>", "{% if not turn.tool_calls %}</s>{% endif %}")
    assert "null}<tool>⟧7</s>" in learn(CALLING)[0]


def test_the_format_an_example_and_the_unused_columns_are_printed(learn, caplog):
    with caplog.at_level(logging.INFO, "examples"):
        [row] = learn({"instruction": "Q", "context": "C", "response": "A", "category": "qa"})
    assert "train: the format is Dolly, in the columns ['instruction', 'response', 'context']." in caplog.text
    assert "train: the columns ['category'] are not used." in caplog.text
    assert row in caplog.text


def test_what_the_template_leaves_out_is_counted(learn, tokenizer, caplog):
    tokenizer.chat_template = "{% for turn in messages if turn.role != 'system' %}{{ turn.content }}</s>{% endfor %}"
    row = {"messages": [ASK, says("A", reasoning_content="R")], "tools": [TOOL], "system": "S"}
    learn(row, row)
    for part in ("tools", "reasoning", "text of the role system"):
        assert f"the chat template leaves out {part} in 2 rows" in caplog.text
    with pytest.raises(SystemExit, match="row 1: the chat template leaves out the tool call of turn 2"):
        learn(CALLING)


def test_bare_and_framed_prompts_do_not_mix(learn):
    rows = [{"prompt": "Q", "completion": "A", "system": system} for system in (None, "S")]
    with pytest.raises(SystemExit, match=r"row 2: .* two ways\. Pass --chat_prompt"):
        learn(*rows)
    assert learn(*rows, chat_prompt=True)[1] == "<system>S</s><user>Q</s><assistant>⟦A</s>⟧"


def test_calls_that_are_text_need_a_template_that_writes_them(learn, tokenizer):
    row = {"messages": [ASK, says(None, function_calls="f(x=1)")]}
    with pytest.raises(SystemExit, match="row 1: the chat template leaves out the `function_calls` of turn 2"):
        learn(row)
    tokenizer.chat_template = TEMPLATE.replace("{{ turn.content }}", "{{ turn.content }}{{ turn.function_calls }}")
    assert learn(row) == ["<user>Q</s><assistant>⟦f(x=1)</s>⟧"]


def test_keys_that_the_template_ignores_are_counted(learn, caplog):
    turns = [ASK | {"functions": "[f]"}, says("", tool_calls=[CALL], function_call="", mask=0)]
    assert "⟦!f" in learn({"messages": turns})[0]
    assert "leaves out tools in 1 rows" in caplog.text
    assert "leaves out the key `mask` of a turn in 1 rows" in caplog.text


def test_all_after_the_generation_prompt_is_learnt(learn, tokenizer, caplog):
    # As in Qwen3, only the last answer has its reasoning, and always has the tags.
    tokenizer.chat_template = TEMPLATE.replace(
        "{{ turn.content }}",
        "{% set parts = turn.content.removeprefix('<think>').rpartition('</think>') %}"
        "{% if loop.last and turn.role == 'assistant' %}<think>{{ parts[0] }}</think>{% endif %}{{ parts[2] }}",
    )
    turns = [ASK, says("<think>Early</think>A"), ASK, says("<think>Late</think>B")]
    expected = "<user>Q</s><assistant>⟦A</s>⟧<user>Q</s><assistant>⟦<think>Late</think>B</s>⟧"
    assert learn({"messages": turns}) == [expected]
    assert "leaves out reasoning in 1 rows" in caplog.text


def test_an_answer_to_avoid_is_not_learnt(learn, caplog):
    def rated(*labels):
        return [{"prompt": "Q", "completion": str(at), "label": label} for at, label in enumerate(labels)]

    with caplog.at_level(logging.INFO, "examples"):
        assert learn(*rated(False, True, "FALSE")) == ["Q⟦1</s>⟧"]
    assert "2 dropped with a false `label`" in caplog.text
    assert len(learn(*rated(0, 1, 2))) == 3
    for unclear in (rated(1, 0), [ALPACA, ALPACA | {"label": False}]):
        with pytest.raises(SystemExit, match=r"row 2: `label` is .* remove such rows"):
            learn(*unclear)


GOOD = {"messages": [ASK, says("A")]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [ASK, says("A", weight=0.5)]}, "a turn has the weight 0.5. Give 1"),
        ({"messages": [user([{"type": "image_url"}])]}, "a turn's content holds {'type': 'image_url'}. Give text"),
        ({"messages": [ASK, {"role": "assistant", "text": "A"}]}, "the turn .* has no `content`"),
        ({"messages": ["Q", "A"]}, "'Q' is neither text nor a turn"),
        ({"messages": str(GOOD["messages"])}, ".* nor valid JSON"),
        ({"messages": [says(None, tool_calls=[{"id": "1"}])]}, "the tool call .* names no function"),
        ({"messages": [says(None, function_call={"name": "f", "arguments": "{x"})]}, "'{x' is not an object"),
        ({"messages": [says(None, function_call={"name": "f", "arguments": [1]})]}, "the arguments .* have no names"),
        ({"tools": ["f"]}, ".* is not a list of tools"),
        ({"chat_template_kwargs": [1]}, "`chat_template_kwargs` is"),
        ({"messages": [{"role": "system", "content": "S"}], "system": "T"}, ".* two different system prompts"),
        ({"messages": None, "instruction": "Q", "output": "A"}, "its format is Alpaca, and that of others is OpenAI"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_number(learn, change, message):
    with pytest.raises(SystemExit, match=f"In the train data, row 2: {message}"):
        learn(GOOD, GOOD | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output": {"text": ["A"]}}, ".* is neither text nor a turn"),
        ({"input": ["C"]}, r"\['C'\] is not text"),
        ({"history": ["Q0", "A0"]}, "the history .* is not understood"),
        ({"instruction": None}, "it has an answer and no prompt"),
    ],
)
def test_a_bad_instruction_is_refused_with_its_number(learn, change, message):
    with pytest.raises(SystemExit, match=f"In the train data, row 2: {message}"):
        learn(ALPACA, ALPACA | change)


@pytest.mark.slow
def test_run_lora_clm_needs_no_trl(model_folder, tmp_path):
    program = "import sys; sys.modules['trl'] = None; import run_lora_clm; run_lora_clm.main()"
    flags = ["--model_name_or_path", model_folder, "--train_file", write_rows(tmp_path / "rows.jsonl", [ALPACA])]
    flags += ["--do_train", "--use_cpu", "--output_dir", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", program, *flags], cwd=EXAMPLES, timeout=240, check=True)
    assert (tmp_path / "out/adapter_model.safetensors").exists()
