"""The question answering, summarization, translation and image classification scripts. The data is model-written."""

import json
import logging

import numpy as np
import PIL.Image
import pytest
import run_image_classification
import run_qa
import run_summarization
import run_translation
import torch
from common import seq2seq
from common.images import ImageArguments, read_hub_split
from common.question_answering import QuestionArguments, best_answers, make_windows
from datasets import ClassLabel, Dataset, Features, Image
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoTokenizer, ViTImageProcessorPil

from tests.support.models import save_tiny

pytestmark = pytest.mark.host

METRIC = """
import datasets
import evaluate

TEXT, NUMBER, List = datasets.Value("string"), datasets.Value("int32"), datasets.List


class Local(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions={0}, references={1})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, **options):
        return {2}
"""
# Each takes the inputs of the metric that it stands in for.
METRICS = {
    "rouge": ("TEXT", "TEXT", "{'rouge1': len(references[0]) / 100}"),
    "sacrebleu": ("TEXT", "List(TEXT)", "{'score': len(references[0][0])}"),
    "accuracy": ("NUMBER", "NUMBER", "{'accuracy': sum(map(int.__eq__, predictions, references)) / len(references)}"),
    "squad": (
        "{'id': TEXT, 'prediction_text': TEXT}",
        "{'id': TEXT, 'answers': {'text': List(TEXT), 'answer_start': List(NUMBER)}}",
        "{'f1': sum(len(row['answers']['text'][0]) for row in references)}",
    ),
}
CONTEXT = "The ferry leaves the old harbour at noon and reaches Oban by six."
PAIRS = [("The ferry is late again today.", "Ferry late. Again."), ("Rain all week, they say.", "Rain.")]


def question(text, answer, context=CONTEXT):
    answers = {"text": [answer], "answer_start": [context.find(answer)]} if answer else {"text": [], "answer_start": []}
    return {"question": text, "context": context, "answers": answers}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(autouse=True)
def metrics_folder(tmp_path, monkeypatch, caplog):
    folder = tmp_path / "metrics"
    folder.mkdir()
    for name, parts in METRICS.items():
        (folder / f"{name}.py").write_text(METRIC.format(*parts))
    monkeypatch.setenv("METRICS_DIR", str(folder))
    caplog.set_level(logging.INFO, "examples")
    return folder


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder, pad_token="</s>")


@pytest.fixture(scope="module")
def t5(tmp_path_factory, tokenizer):
    folder = save_tiny("t5", tmp_path_factory.mktemp("t5"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    def run(script, model, flags, *more, train=True):
        steps = ["--do_train", "--max_steps", 2] if train else []
        words = ["--model_name_or_path", model, "--output_dir", tmp_path / "out", "--use_cpu", "--do_eval", *steps]
        script.main([str(word) for word in (*words, *flags.split(), *more)])
        return json.loads((tmp_path / "out" / "eval_results.json").read_text())

    return run


def both(file):
    return f"--train_file {file} --validation_file {file}"


def predictions(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out" / "eval_predictions.jsonl").read_text().splitlines()]


def test_summaries_are_scored_against_whole_references(run, t5, tmp_path, caplog):
    rows = [{"id": "a", "Summary": summary, "Article": text} for text, summary in [*PAIRS, ("No summary.", " ")]]
    flags = both(write_rows(tmp_path / "news.jsonl", rows)) + " --max_source_length 28 --max_target_length 8"
    results = run(run_summarization, t5, flags, "--predict_with_generate", "--source_prefix", "s: ")
    assert results["eval_rouge1"] == pytest.approx(len(PAIRS[0][1]))
    assert [row["reference"] for row in predictions(tmp_path)] == [summary for _, summary in PAIRS]
    notes = "1 dropped with a blank source or target; 1 sources cut to 28 tokens; 1 targets cut to 8 tokens"
    assert f"train: 3 rows give 2 pairs; {notes}." in caplog.text


def test_a_run_without_its_metric_still_trains_saves_and_reports_loss(run, t5, tmp_path, metrics_folder, caplog):
    (metrics_folder / "rouge.py").unlink()
    file = write_rows(tmp_path / "news.jsonl", [{"long": text, "short": summary} for text, summary in PAIRS])
    results = run(run_summarization, t5, both(file), "--predict_with_generate", "--generation_max_length", 4)
    assert results["eval_loss"] > 0 and "eval_rouge1" not in results
    assert (tmp_path / "out" / "model.safetensors").is_file()
    assert "rouge cannot be loaded" in caplog.text


@pytest.mark.parametrize(("ignore", "padding"), [(True, -100), (False, 0)])
def test_padding_is_labelled_only_on_request(tokenizer, ignore, padding):
    data = seq2seq.Seq2SeqDataArguments(
        train_file="-",
        max_source_length=6,
        max_target_length=4,
        pad_to_max_length=True,
        ignore_pad_token_for_loss=ignore,
    )
    [row] = seq2seq.tokenize(Dataset.from_list([{"source": "abc", "target": "de"}]), tokenizer, data)
    assert row["attention_mask"] == [1, 1, 1, 0, 0, 0]
    assert row["labels"] == [*tokenizer.encode("de"), padding, padding]


@pytest.mark.parametrize("nested", [True, False])
def test_translation_reads_the_languages_that_it_is_given(run, t5, tmp_path, nested):
    rows = [{"ro": "Bună dimineața", "en": "Good morning"}, {"ro": "Da", "en": "Yes"}]
    file = write_rows(tmp_path / "pairs.jsonl", [{"translation": row} if nested else row for row in rows])
    flags = "--source_lang en_XX --target_lang ro --dataset_name wmt16 --predict_with_generate --max_target_length 4"
    assert run(run_translation, t5, f"{both(file)} {flags}")["eval_bleu"] == len(rows[0]["ro"])


@pytest.mark.parametrize(
    ("script", "row", "flags", "message"),
    [
        (run_summarization, {"text": "a"}, "", "--summary_column"),
        (run_summarization, {"text": "a", "summary": " "}, "", "blank in every train row"),
        (run_summarization, {"text": "a", "summary": "b"}, "--do_predict", "no --do_predict"),
        (run_translation, {"translation": {"en": "a", "de": "b"}}, "--source_lang en --target_lang ro", "`ro`"),
        (run_qa, question("Where?", "Mull"), "", "Row 1 .* Correct answer_start"),
        (run_qa, question("Where?", "Oban") | {"answers": "Oban"}, "", "Row 1 .* Write them as"),
        (run_qa, question("Where?", "Oban"), "--max_seq_length 128", "--doc_stride 128"),
    ],
)
def test_bad_input_stops_before_the_model_loads(run, t5, tmp_path, monkeypatch, script, row, flags, message):
    monkeypatch.setattr("common.models.from_pretrained", lambda *_, **__: pytest.fail("the model was loaded"))
    with pytest.raises(SystemExit, match=message):
        run(script, t5, f"{both(write_rows(tmp_path / 'rows.jsonl', [row]))} {flags}")


def test_scores_at_the_labelled_positions_give_back_the_answers(tokenizer, caplog):
    answers = ["The ferry", "noon", "six.", ""]
    asked = ["What?", "When?", "And when, would you say, does it arrive?", "Why?"]
    rows = Dataset.from_list([*map(question, asked, answers), question(" ", "noon")])
    data = QuestionArguments(train_file="-", max_seq_length=32, doc_stride=10, version_2_with_negative=True)
    questions, windows = make_windows(rows, tokenizer, data, "validation")
    logits = [np.eye(32)[list(windows[column])] for column in ("start_positions", "end_positions")]
    assert len(windows) > 2 * len(questions)
    assert best_answers(questions, windows, logits, data) == answers
    assert "1 dropped with a blank question or context; 1 questions cut to 21 tokens." in caplog.text


def test_a_decoder_answers_questions_and_keeps_its_pretrained_weights(run, model_folder, tmp_path):
    file = write_rows(tmp_path / "questions.jsonl", [question("Where?", "Oban"), question("What?", "ferry")])
    results = run(run_qa, model_folder, both(file), "--max_seq_length", 48, "--doc_stride", 8)
    assert results["eval_loss"] > 0 and results["eval_f1"] == len("Oban" + "ferry")
    assert [row["prediction"] in CONTEXT for row in predictions(tmp_path)] == [True, True]
    before = AutoModel.from_pretrained(model_folder).get_input_embeddings().weight
    after = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out").get_input_embeddings().weight
    assert torch.allclose(before, after, atol=1e-3) and not torch.equal(before, after)


@pytest.fixture
def photos(tmp_path):
    for name, mode in (("white", "L"), ("red", "RGBA")):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for size in range(9, 19):
            PIL.Image.new(mode, (size, 12), name).save(tmp_path / "photos" / name / f"{size}.PNG")
    return tmp_path / "photos"


def test_images_are_learned_and_classes_keep_their_numbers(run, photos, tmp_path, caplog):
    vit = save_tiny("vit", tmp_path / "vit")
    ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(vit)
    (photos / "red" / "notes.txt").write_text("Not an image.")
    results = run(run_image_classification, vit, f"--train_dir {photos} --max_steps 10 --learning_rate 3e-3")
    assert (results["eval_accuracy"], results["eval_samples"]) == (1, 3)
    assert "21 rows give 20 images; 1 skipped" in caplog.text

    (photos / "red").rename(tmp_path / "red")
    results = run(run_image_classification, tmp_path / "out", f"--validation_dir {photos}", train=False)
    assert (results["eval_accuracy"], results["eval_samples"]) == (1, 10)


def test_a_broken_image_is_named_before_the_model_loads(run, photos):
    (photos / "red" / "9.PNG").write_bytes(b"broken")
    with pytest.raises(SystemExit, match=r"9\.PNG cannot be read"):
        run(run_image_classification, "no-such-model", f"--train_dir {photos}")


def test_hub_images_get_class_names_and_unlabelled_ones_are_dropped(photos):
    columns = {"img": [str(photos / "red" / "9.PNG")] * 3, "label": [1, -1, 0]}
    rows = Dataset.from_dict(columns, Features(img=Image(), label=ClassLabel(names=["white", "red"])))
    images = read_hub_split(rows, ImageArguments(dataset_name="-", image_column_name="img"), "train")
    assert list(images["labels"]) == ["red", "white"]
    assert images[0]["pixel_values"].size == (9, 12)
