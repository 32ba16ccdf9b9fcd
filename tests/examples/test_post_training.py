"""run_sft_trl.py, run_dpo.py and run_grpo.py: what their trainers get, and that they learn from it."""

import json
import logging
import shutil

import pytest
from common.read_file import read_file
from transformers import AutoModelForSequenceClassification

from .chats import ASK, CALL, CALLING, CALLING_MARKED, TEMPLATE, TOOL, WEIGHTED, chat_tokenizer, marked, says, user
from .launch import EXAMPLES, on_two_ranks, results, write_rows

pytest.importorskip("trl")
pytestmark = pytest.mark.host

import run_dpo  # noqa: E402
import run_grpo  # noqa: E402
import run_sft_trl  # noqa: E402
from common.rewards import gives_answer  # noqa: E402
from common.trl_pairs import pair_rows  # noqa: E402
from common.trl_prompts import prompt_rows  # noqa: E402

DATA = EXAMPLES / "data"
PAIR = {"question": "Q", "chosen": "A", "rejected": "B"}
SYSTEM = {"role": "system", "content": "S"}
LENGTH = ["--reward_funcs", "length", "--target_length", 2]
SHORT = ["--max_completion_length", 4, "--num_generations", 2, "--per_device_train_batch_size", 2]


@pytest.fixture(scope="module")
def chat_model(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("chat") / "model")
    chat_tokenizer(folder).save_pretrained(folder)
    return folder


@pytest.fixture
def flags_for(chat_model, tmp_path):
    def flags_for(rows, *flags):
        base = ["--model_name_or_path", chat_model, "--train_file", write_rows(tmp_path / "rows.jsonl", rows)]
        base += ["--output_dir", tmp_path / "out", "--use_cpu", "--bf16", False, "--do_train", "--max_steps", 2]
        return [str(flag) for flag in (*base, *flags)]

    return flags_for


@pytest.fixture
def trainer_of(flags_for, monkeypatch):
    """The script's trainer, just before it would train."""

    def trainer_of(script, rows, *flags):
        trainers = []
        monkeypatch.setattr(script, "train_and_evaluate", lambda trainer, **_: trainers.append(trainer))
        script.main(flags_for(rows, *flags))
        return trainers[0]

    return trainer_of


@pytest.fixture
def read(chat_model, tmp_path):
    def read(function, *rows, template=TEMPLATE, chat_prompt=False, **options):
        tokenizer = chat_tokenizer(chat_model)
        tokenizer.chat_template = template
        found = read_file(write_rows(tmp_path / "rows.jsonl", rows), pack=True)
        return list(function(found, "train", tokenizer, chat_prompt, **options))

    return read


# Supervised training

ALPACA = {"instruction": "Q", "output": "A"}
SFT = {
    "text": ({"text": "A", **ALPACA}, [], "⟦A</s>⟧"),
    "a named text": ({"body": "B", "text": "A"}, ["--dataset_text_field", "body"], "⟦B</s>⟧"),
    "tokens": ({"text": "A", "input_ids": [33, 34], "labels": [-100, 34]}, [], "A⟦B⟧"),
    "Alpaca": (ALPACA, [], "<user>Q</s><assistant>⟦A</s>⟧"),
    "a history": (
        ALPACA | {"history": [["Q0", "A0"]]},
        [],
        "<user>Q0</s><assistant>⟦A0</s>⟧<user>Q</s><assistant>⟦A</s>⟧",
    ),
    "tool calls": (CALLING, [], f"⟦{CALLING_MARKED.replace('⟦', '').replace('⟧', '')}⟧"),
    "weights": ({"messages": WEIGHTED}, [], "⟦<user>Q</s><assistant>⟧Wrong</s>⟦<user>Q</s><assistant>Right</s>⟧"),
    "weights in a packed completion": (
        {"prompt": [ASK], "completion": WEIGHTED[1:]},
        ["--packing"],
        "<user>Q</s><assistant>Wrong</s><user>Q</s><assistant>⟦Right</s>⟧",
    ),
}


@pytest.mark.parametrize("name", SFT)
def test_sft_shows_what_it_learns(trainer_of, caplog, name):
    row, flags, expected = SFT[name]
    trainer = trainer_of(run_sft_trl, [row], *flags)
    [tokens] = trainer.train_dataset
    assert marked(tokens["input_ids"], tokens["labels"], trainer.processing_class) == expected
    assert expected in caplog.text


def test_weights_with_another_template_and_the_assistant_only(trainer_of, tmp_path):
    template = (
        "{% for turn in messages %}{{ turn.role[0] }}:{% if turn.role == 'assistant' %}{% generation %}"
        "{{ turn.content }}</s>{% endgeneration %}{% else %}{{ turn.content }}</s>{% endif %}{% endfor %}"
    )
    (tmp_path / "other.jinja").write_text(template)
    flags = ["--chat_template_path", tmp_path / "other.jinja", "--assistant_only_loss"]
    trainer = trainer_of(run_sft_trl, [{"messages": WEIGHTED}], *flags)
    [row] = trainer.train_dataset
    assert marked(row["input_ids"], row["labels"], trainer.processing_class) == "u:Q</s>a:Wrong</s>u:Q</s>a:⟦Right</s>⟧"


def test_weights_with_a_cloned_template_are_refused(trainer_of, chat_model):
    with pytest.raises(SystemExit, match=r"Pass the template as a \.jinja file"):
        trainer_of(run_sft_trl, [{"messages": WEIGHTED}], "--chat_template_path", chat_model)


def test_a_held_out_row_keeps_its_number(trainer_of):
    rows = [ALPACA] * 6 + [ALPACA | {"output": ["A", "B"]}] + [ALPACA] * 3
    with pytest.raises(SystemExit, match="row 7: "):
        trainer_of(run_sft_trl, rows, "--validation_split_percentage", 50, "--do_eval")


# Preferences

HH = "\n\nHuman: Q\n\nAssistant: A0\n\nHuman: Q\n\nAssistant:"
TURNS = [ASK], [says("A")], [says("B")]
PAIRS = {
    "text": ({"prompt": "Q:", "chosen": " A", "rejected": " B"}, ("Q:", " A", " B")),
    "text with the prompt implied": ({"chosen": "It is blue", "rejected": "It is black"}, ("It is", " blue", " black")),
    "a null system prompt": ({"prompt": "Q:", "chosen": "A", "rejected": "B", "system": None}, ("Q:", "A", "B")),
    "a query": ({"query": "Q", "chosen": "A", "rejected": "B"}, TURNS),
    "a conversation with the answer": (PAIR | {"messages": [ASK, says("A")]}, TURNS),
    "Orca": (PAIR | {"system": "S"}, ([SYSTEM, ASK], *TURNS[1:])),
    "turns": ({"prompt": [ASK], "chosen": [says("A")], "rejected": [says("B")]}, TURNS),
    "turns as JSON text": ({"chosen": json.dumps([ASK, says("A")]), "rejected": json.dumps([ASK, says("B")])}, TURNS),
    "whole conversations": ({"chosen": [ASK, says("A")], "rejected": [ASK, says("B")]}, TURNS),
    "UltraFeedback": (
        {"prompt": "Q", "chosen": [ASK, says("A")], "rejected": [ASK, says("B")], "messages": [ASK, says("A")]},
        TURNS,
    ),
    "ShareGPT": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        TURNS,
    ),
    "hh-rlhf": (
        {"chosen": f"{HH} I do", "rejected": f"{HH} I do not"},
        ([ASK, says("A0"), ASK], [says("I do")], [says("I do not")]),
    ),
}


def parts(row):
    return row["prompt"], row["chosen"], row["rejected"]


@pytest.mark.parametrize("name", PAIRS)
def test_each_kind_of_pair_needs_no_flag(read, name):
    row, expected = PAIRS[name]
    assert list(map(parts, read(pair_rows, row))) == [expected]


def test_pairs_are_text_without_a_template_and_turns_on_request(read):
    assert parts(*read(pair_rows, PAIRS["hh-rlhf"][0], template=None)) == (HH, " I do", " I do not")
    assert parts(*read(pair_rows, PAIR, template=None)) == ("### Instruction:\nQ\n\n### Response:\n", "A", "B")
    assert parts(*read(pair_rows, {"prompt": "Q", "chosen": "A", "rejected": "B"}, chat_prompt=True)) == TURNS


def test_pairs_with_no_preference_are_counted(read, caplog):
    endings = [(" A", " B"), (" A", " A"), (" A", " "), ("", " B")]
    with caplog.at_level(logging.INFO, "examples"):
        assert len(read(pair_rows, *({"chosen": HH + one, "rejected": HH + other} for one, other in endings))) == 1
    assert "4 rows give 1 examples; 1 dropped with two equal answers; 2 dropped with a blank answer" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rejected": [user("Other"), says("B")]}, "do not begin with the same prompt"),
        ({"prompt": "Other"}, "another prompt than the row states"),
        ({"rejected": "B"}, "is text, and the other is turns"),
        ({"rejected": [ASK, says("B", weight=0)]}, "answers are scored whole"),
        ({"chosen": "A", "rejected": "B"}, "one is a conversation and one is text"),
        ({"prompt": [ASK, says("C")], "chosen": "A", "rejected": "B"}, "neither `chosen` nor `rejected`"),
        ({"prompt": "", "chosen": says("A"), "rejected": says("B")}, "the prompt is blank"),
    ],
)
def test_a_bad_pair_is_refused_with_its_number(read, change, message):
    good = PAIRS["UltraFeedback"][0]
    with pytest.raises(SystemExit, match=f"row 2: .*{message}"):
        read(pair_rows, good, good | change)


def test_shared_words_do_not_replace_a_prompt_in_an_unknown_column(read):
    with pytest.raises(SystemExit, match=r"row 1: .* one of \['context'\]\. Rename"):
        read(pair_rows, {"context": [ASK], "score": 2, "chosen": "It is A", "rejected": "It is B"})


def test_dpo_shows_what_it_scores(trainer_of, caplog):
    row = {"prompt": [ASK], "chosen": says(None, tool_calls=[CALL]), "rejected": says("B"), "tools": [TOOL]}
    trainer_of(run_dpo, [row, row | {"prompt": [user("Q" * 99)]}], "--max_length", 64)
    assert '[f]<user>Q</s><assistant>⟦!f{"x": 0.3, "y": null}</s>⟧' in caplog.text
    assert "[f]<user>Q</s><assistant>⟦B</s>⟧" in caplog.text
    assert "train: 1 rows dropped with no answer within their first 64 tokens" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--use_peft"], id="lora"),
        pytest.param([], marks=pytest.mark.slow, id="full"),
        pytest.param(["--precompute_ref_log_probs", "--dataset_num_proc", 2], marks=pytest.mark.slow, id="precomputed"),
    ],
)
def test_dpo_raises_the_margin(flags_for, tmp_path, flags):
    held_out = ["--validation_file", tmp_path / "rows.jsonl", "--do_eval"]
    run_dpo.main(flags_for([PAIR] * 2, *held_out, "--learning_rate", 1e-2, *flags))
    assert results(tmp_path / "out")["eval_rewards/margins"] > 1e-3
    assert (tmp_path / "out/adapter_config.json").exists() == ("--use_peft" in flags)


# Rewards


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "Q", "answer": 3}, [ASK], "3"),
        ({"prompt": "Q:"}, "Q:", ""),
        ({"prompt": [SYSTEM, ASK], "answer": "A"}, [SYSTEM, ASK], "A"),
        ({"messages": [ASK, says("A0"), ASK, says("A")]}, [ASK, says("A0"), ASK], "A"),
        ({"messages": [ASK]}, [ASK], ""),
        (PAIRS["whole conversations"][0], [ASK], "A"),
    ],
)
def test_the_answer_stays_out_of_the_prompt(read, row, prompt, answer):
    assert read(prompt_rows, row, needs_answer=False) == [{"prompt": prompt, "answer": answer}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "response": "A guess", "answer": 3},
        {"messages": [ASK], "answer": 3},
        {"messages": [ASK, says("A guess")], "ground_truth": 3},
    ],
)
def test_the_reward_gets_the_true_answer(read, row):
    assert read(prompt_rows, row, needs_answer=True) == [{"prompt": [ASK], "answer": "3"}]


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("2 + 3 makes 1,005.0.", "Add them.\n#### 1005", True),
        ("It is 5, or 6", "5", False),
        ("It is -5", "5", False),
        ("No idea", "5", False),
        ("It is new  york.", "New York.", True),
        ("A Parisian", "Paris", False),
    ],
)
def test_an_answer_is_matched(text, answer, right):
    assert gives_answer(text, answer) is right


def test_grpo_trains_on_each_kind_of_reward(flags_for, chat_model, tmp_path, caplog):
    AutoModelForSequenceClassification.from_pretrained(chat_model, num_labels=1).save_pretrained(tmp_path / "judge")
    chat_tokenizer(chat_model).save_pretrained(tmp_path / "judge")
    flags = [*LENGTH, "--reward_funcs", "answer", "length", "--reward_model_name_or_path", tmp_path / "judge"]
    run_grpo.main(flags_for([ALPACA] * 2, *flags, *SHORT, "--use_peft", "--logging_steps", 1))
    step = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert step["reward"] == pytest.approx(sum(step[f"rewards/{name}/mean"] for name in ("answer", "length", "judge")))
    assert step["rewards/length/mean"] >= 0.5
    assert step["grad_norm"] > 0
    assert "<user>Q</s><assistant>⟦the model's own answers⟧" in caplog.text


@pytest.mark.parametrize(
    ("script", "row", "flags", "message"),
    [
        (run_sft_trl, {"body": "A"}, [], r"\['body'\] and lacks a prompt and an answer"),
        (run_sft_trl, ALPACA, ["--lora_rank", 4], "--lora_rank needs an adapter"),
        (run_sft_trl, ALPACA, ["--max_length", 4], "Raise --max_length"),
        (run_sft_trl, {"body": "A"}, ["--dataset_text_field", "body", "--chat_prompt"], "text with no prompt"),
        (run_dpo, ALPACA, [], "lacks `chosen` and `rejected`"),
        (run_dpo, PAIR, ["--use_peft", "--lora_dropout", 0.1], "Pass --disable_dropout False"),
        (run_grpo, ALPACA, [], "No reward was given"),
        (run_grpo, ALPACA, LENGTH[:2], "need each other"),
        (run_grpo, ALPACA, [*LENGTH[:3], 0], "--target_length 0 is too small"),
        (run_grpo, {"text": "A"}, LENGTH, "lacks a prompt"),
        (run_grpo, {"question": "Q"}, ["--reward_funcs", "answer"], "row 1: it has no answer"),
    ],
)
def test_what_cannot_work_is_refused(trainer_of, script, row, flags, message):
    with pytest.raises(SystemExit, match=message):
        trainer_of(script, [row], *flags)


def test_a_language_model_is_no_reward_model(trainer_of, chat_model):
    with pytest.raises(SystemExit, match="gives no score"):
        trainer_of(run_grpo, [ALPACA], "--reward_model_name_or_path", chat_model)


# Whole runs


@pytest.mark.slow
@pytest.mark.parametrize(("script", "flags"), [(run_dpo, []), (run_grpo, LENGTH + SHORT)], ids=["dpo", "grpo"])
def test_two_ranks_report_the_data_once(flags_for, script, flags):
    code, output = on_two_ranks(script, *flags_for([PAIR] * 4, "--use_peft", *flags))
    assert code == 0, output
    assert (output.count("the format is preference pairs"), output.count("The first")) == (1, 2 - bool(flags))


def before_and_after(script, folder, key, *flags):
    flags += ("--model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--use_cpu", "--bf16", False)
    flags += ("--use_peft", "--do_train", "--do_eval", "--eval_on_start", "--output_dir", folder)
    script.main(list(map(str, flags)))
    before, after = json.loads((folder / "trainer_state.json").read_text())["log_history"][0], results(folder)
    print(f"{key}: {before[key]:.3f} before, {after[key]:.3f} after")
    return before[key], after[key]


@pytest.mark.slow
def test_smollm2_raises_its_held_out_margin_with_dpo(tmp_path):
    flags = ["--train_file", DATA / "pairs.jsonl", "--validation_file", DATA / "held_out_pairs.jsonl"]
    flags += ["--learning_rate", 5e-4, "--per_device_train_batch_size", 4, "--max_steps", 12]
    before, after = before_and_after(run_dpo, tmp_path, "eval_rewards/margins", *flags)
    assert before == pytest.approx(0, abs=1e-4)
    assert after > 0.5
    assert results(tmp_path)["eval_rewards/accuracies"] == 1


@pytest.mark.slow
def test_smollm2_raises_its_held_out_reward_with_grpo(tmp_path):
    flags = ["--train_file", DATA / "train.jsonl", "--validation_file", DATA / "held_out.jsonl"]
    flags += ["--reward_funcs", "length", "--target_length", 8, "--max_completion_length", 24]
    flags += ["--lora_target_modules", "all-linear", "--learning_rate", 1e-3, "--max_steps", 12]
    before, after = before_and_after(run_grpo, tmp_path, "eval_reward", *flags)
    assert after > before + 0.15
