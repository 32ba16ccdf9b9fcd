"""The vision-language script. The images are patches of colour that the tests make."""

import runpy
import sys

import numpy as np
import peft
import pytest
import run_image2text_lora as script
import torch
import transformers as hf
from common.image_text import Exchange, collate, read_exchange
from datasets import Dataset
from datasets import Image as EmbeddedImage
from PIL import Image
from safetensors.torch import load_file

from .launch import on_two_ranks, results, write_rows

pytestmark = pytest.mark.host
slow = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>\n{% endfor %}"
)
ROWS = [
    {"image": "pictures/red.png", "question": "Which colour?", "answer": "Red."},
    {"image": None, "question": "Two and two?", "answer": "4"},
    {"image": "pictures/blue.png", "question": "And this?", "answer": "It is blue."},
    {"image": "", "question": "Say hi.", "answer": "Hi."},
]


@pytest.fixture(scope="module")
def llava(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("llava")
    tokenizer = hf.AutoTokenizer.from_pretrained(model_folder, extra_special_tokens={"image_token": "<image>"})
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    tokens = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **tokens).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=hf.LlamaConfig(
            vocab_size=len(tokenizer), max_position_embeddings=80, initializer_range=0.2, **sizes
        ),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return folder


@pytest.fixture
def table(tmp_path):
    (tmp_path / "data" / "pictures").mkdir(parents=True)
    for colour in ("red", "blue"):
        Image.new("RGB", (12, 9), colour).save(tmp_path / "data" / "pictures" / f"{colour}.png")
    return write_rows(tmp_path / "data" / "train.jsonl", ROWS)


@pytest.fixture
def flags(llava, table, tmp_path):
    flags = ["--model_name_or_path", llava, "--train_file", table, "--output_dir", tmp_path / "out", "--do_train"]
    return [*flags, "--max_steps", 2, "--optim", "sgd", "--learning_rate", 0.1, "--lora_dropout", 0]


@pytest.fixture
def run(flags, tmp_path):
    def run(more=""):
        script.main([*map(str, flags), "--use_cpu", *more.split()])
        return results(tmp_path / "out")

    return run


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_the_adapter_and_the_losses_are_stocks(run, llava, table, tmp_path):
    found = run(f"--validation_file {table} --do_eval")

    processor = hf.AutoProcessor.from_pretrained(llava)
    processor.tokenizer.pad_token = "</s>"

    def by_hand(rows):
        prompts = [f"user: {'<image>' * bool(row['image'])}{row['question']}</s>\nassistant: " for row in rows]
        texts = [f"{prompt}{row['answer']}</s>\n" for prompt, row in zip(prompts, rows, strict=True)]
        images = [Image.open(table.parent / row["image"]) for row in rows if row["image"]]
        batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
        batch["labels"] = torch.full_like(batch.input_ids, -100)
        for at, row in enumerate(rows):
            end = batch.attention_mask[at].sum() - 1
            answer = slice(end - len(row["answer"]) - 1, end)  # a token for each letter
            batch["labels"][at, answer] = batch.input_ids[at, answer]
        return batch

    hf.set_seed(42)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules=".*language_model.*_proj")
    model = peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(llava), config)
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "remove_unused_columns": False}
    stock = hf.Trainer(model, hf.TrainingArguments(tmp_path / "stock", use_cpu=True, **options), by_hand, ROWS)
    assert found["train_loss"] == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert found["eval_loss"] == pytest.approx(stock.evaluate(ROWS)["eval_loss"], rel=1e-5)
    saved = peft.PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(llava), tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())
    assert hf.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("</s>\n", " ")], ids=["closed", "open-ended"])
def test_only_the_answer_and_its_end_are_labelled(llava, template):
    processor = hf.AutoProcessor.from_pretrained(llava, pad_token="</s>", padding_side="left")
    processor.chat_template, image = template, Image.new("RGB", (8, 8))
    rows = [Exchange([], "Olé", "Olé"), Exchange([image, image], "Which?", "Both"), Exchange([image], "", "Black")]
    labels = collate(rows, processor)["labels"]
    assert [processor.decode(row[row >= 0]) for row in labels] == ["Olé</s>", "Both</s>", "Black</s>"]


@pytest.mark.parametrize("kind", ["rotated", "transparent", "palette", "grey", "16 bits", "CMYK"])
def test_images_are_read_as_a_viewer_shows_them(tmp_path, kind):
    grey = np.array([[0, 60, 120], [180, 240, 255]], np.uint8)
    clean, exif = Image.fromarray(grey).convert("RGB"), Image.Exif()
    exif[274] = 6 if kind == "rotated" else 1
    hidden = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [np.where(grey == 255, 0, 255)]).astype(np.uint8)
    image = {
        "rotated": clean.rotate(90, expand=True),
        "transparent": Image.fromarray(hidden),
        "palette": clean.quantize(),
        "grey": clean.convert("L"),
        "16 bits": Image.fromarray(grey.astype(np.uint16) * 257),
        "CMYK": clean.convert("CMYK"),
    }[kind]
    image.save(tmp_path / "image", "TIFF" if kind == "CMYK" else "PNG", exif=exif)
    [read] = read_exchange(tmp_path, "An answer.", "image").images
    assert np.array_equal(read, clean)


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        ({"image": "gone.png"}, "", r"rows\.jsonl: row 1 \('Red\.', 'gone\.png', .*no file at .*data.gone\.png"),
        ({"image": "train.jsonl"}, "", "cannot be read as an image"),
        ({"image": "cut.png"}, "", "cut.png cannot be read as an image"),
        ({"answer": " "}, "", "the answer is empty"),
        ({"image": None, "question": None}, "", "neither an image nor a question"),
        ({"question": {"de": "Welche?"}}, "", "is not text"),
        ({"question": "<image> Which?"}, "", "the text holds <image>"),
        ({"image": None, "question": "<image> Which?"}, "", "the text holds <image>"),
        ({"answer": "x" * 50}, "", "make 88 tokens, and there is room for 80. Shorten"),
        ({}, "--max_seq_length 30", "make 42 tokens, and there is room for 30. Raise --max_seq_length"),
        ({}, "--max_seq_length 81", "Pass 1 to 80"),
        ({}, "--output_column_names reply", "no column `reply`"),
        ({}, "--do_image_splitting False", "no such setting"),
        ({}, "--lora_rank 0", "Pass 1 or more"),
    ],
)
def test_bad_input_stops_the_run_before_the_model_loads(run, table, monkeypatch, change, more, message):
    monkeypatch.setattr("common.models.from_pretrained", lambda *_, **__: pytest.fail("the model was loaded"))
    (table.parent / "cut.png").write_bytes((table.parent / ROWS[0]["image"]).read_bytes()[:45])
    with pytest.raises(SystemExit, match=message):
        run(f"--train_file {write_rows(table.parent / 'rows.jsonl', [ROWS[0] | change])} {more}")


def test_a_text_model_is_refused(run, model_folder):
    with pytest.raises(SystemExit, match="lacks an image processor or a chat template"):
        run(f"--model_name_or_path {model_folder}")


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SystemExit, match=r'peft.*pip install "\.\[examples\]"'):
        runpy.run_path(script.__file__)


def test_layers_are_chosen_by_name_or_by_a_regular_expression(llava):
    model = hf.AutoModelForImageTextToText.from_pretrained(llava)
    assert script.lora_targets(model, ["q_proj", "fc1"]) == ["q_proj", "fc1"]
    assert script.lora_targets(model, [".*projector.*1"]) == ["model.multi_modal_projector.linear_1"]
    for target, message in {"qproj": "Choose from", "q_.*": "matches no linear", "*_proj": "not a regular"}.items():
        with pytest.raises(SystemExit, match=message):
            script.lora_targets(model, [target])


@slow
def test_other_tables_give_the_same_loss(run, table):
    wanted = run()["train_loss"]
    lines = [f"{row['answer']};{row['question']};{row['image'] or ''}".replace("/", "\\") for row in ROWS]
    table.with_suffix(".csv").write_text("\r\n".join(["Reply;Asked;Photo", *lines]), encoding="utf-8-sig")
    names = "--input_column_names photo asked --output_column_names reply"
    assert run(f"--train_file {table.with_suffix('.csv')} {names}")["train_loss"] == wanted

    images = [{"bytes": (table.parent / row["image"]).read_bytes()} if row["image"] else None for row in ROWS]
    columns = {
        "query": [{"en": row["question"]} for row in ROWS],
        "answers": [[row["answer"], "Other."] for row in ROWS],
    }
    rows = Dataset.from_dict({"image": images, **columns}).cast_column("image", EmbeddedImage())
    rows.to_parquet(table.with_suffix(".parquet"))
    assert run(f"--train_file {table.with_suffix('.parquet')} --dataloader_num_workers 1")["train_loss"] == wanted


@slow
@pytest.mark.parametrize("layout", ["False", "True"], ids=["ddp", "fsdp"])
def test_two_ranks_learn_what_one_does_when_one_has_no_image(run, flags, table, tmp_path, layout):
    more = f"--train_file {write_rows(table, ROWS[:2])} --lora_target_modules all-linear --max_steps 3"
    run(more)
    more += f" --fsdp {layout} --per_device_train_batch_size 1 --output_dir {tmp_path / 'two'}"
    code, output = on_two_ranks(script, *flags, *more.split(), timeout=200)
    assert code == 0, output
    torch.testing.assert_close(adapter(tmp_path / "two"), adapter(tmp_path / "out"))
