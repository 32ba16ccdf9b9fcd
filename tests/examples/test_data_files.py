import json
import logging
import random
import tracemalloc
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from common.arguments import DataArguments
from common.data import find_column, load_splits
from common.read_file import find_encoding, read_file
from datasets import ClassLabel, Dataset, IterableDataset

pytestmark = pytest.mark.host

TEXTS = ["Café “crème”, €3; naïve", "NA", "None", "007", 'two\nlines, "quoted"']
ROWS = [{"text": text, "label": str(index % 2)} for index, text in enumerate(TEXTS)]
CSV = 'text,label\n"Café “crème”, €3; naïve",0\nNA,1\nNone,0\n007,1\n"two\nlines, ""quoted""",0\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated(separator):
    return CSV.replace(",0", f"{separator}0").replace(",1", f"{separator}1").replace(",label", f"{separator}label")


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO, "examples")

    def read(name, content, encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(tmp_path / name, encoding)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    assert read("a.csv", saved(CSV)).to_list() == ROWS
    assert read("a.jsonl", saved(JSONL)).to_list() == ROWS
    assert read("a.txt", saved("\n".join(TEXTS[:4]))).to_dict() == {"text": TEXTS[:4]}


SAME = {
    "semicolons.csv": separated(";"),
    "declared.csv": "sep=|\n" + separated("|"),
    "tabs.TSV": separated("\t"),
    "title [1].csv": "Reviews as of today\n\n" + CSV,
    "padded title.csv": "Reviews,\n,\n" + CSV + ",\n\n",
    "details.csv": "Exported:,2024-01-01\n\n" + CSV,
    "spaces.csv": separated(", ").replace("text", " text ").replace("NA", "NA "),
    "joined.csv": CSV.replace("None", "\ufefftext,label\nNone"),
    "index.csv": ',text,label\n0,"Café “crème”, €3; naïve",0\n1,NA,1\n2,None,0\n3,007,1\n4,"two\nlines, ""quoted""",0',
    "accents.jsonl": JSONL.replace("é", "e\u0301"),
    "keys.jsonl": JSONL.replace('{"text": "NA"', '\n{" Text": "NA"'),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "data.json": json.dumps({"version": 1, "data": ROWS}),
    "indented data.json": json.dumps({"data": ROWS}, indent=2),
    "indented records.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_save_the_same_rows(read, name):
    assert read(name, SAME[name]).to_list() == ROWS


BROKEN = {
    "comma.csv": ("text,label\na,1\nb, c,0\nd,1\n", "line 3: the row has 3 cells"),
    "commas.csv": ("text,label\nWell, yes,good\nOh, no,bad\n", "line 2: the row has 3 cells"),
    "column.csv": ("text\nWell, yes\nOh, no\n", "line 2: the row has 2 cells"),
    "short.csv": ("text,label\na,1\nb\n", "line 3: the row has 1 cells"),
    "quote.csv": ('text,label\na,1\n"b,0\nc,1\n', "line 3: the quotes"),
    "no header.csv": ("good,1\nbad,0\n", "line 1: .* does not look like column names"),
    "twice.csv": ("text,Text\na,b\n", "line 1: two columns"),
    "units.csv": ("text,label\n,-\na,1\n", "line 2: .* units"),
    "two headers.csv": ("Details,Values\n" + CSV, "line 2: .* second header"),
    "groups.csv": ("In,,Out\na,b,label\n" + "x,y,1\n" * 3, "line 2: .* second header"),
    "header.csv": ("text,label\n", "is empty"),
    "excel.csv": (b"PK\x03\x04" + bytes(range(255)), "not text in UTF-8.*export it"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS pointer"),
    "rich.txt": ("{\\rtf1 words}", "rich text"),
    "japanese.txt": ("日本語、テキスト。".encode("shift_jis"), "Pass --encoding"),
    "cut.txt": ("one\ntwo".encode("utf-16")[:-1], "is not utf-16 text.*--encoding"),
    "cut.json": ('[\n{"a": 1},\n{"a": ', "line 3: this is not valid JSON"),
    "types.jsonl": ('{"a": 1}\n{"a": "x"}', "line 2: .*Field a has incompatible types"),
    "repeat.jsonl": ('{"a": 1}\n{"a": 1, "a": 2}', "line 2 on: the key `a` appears twice"),
    "repeat.json": ('[\n{"a": 1, "a": 2}]', "the key `a` appears twice in the object {'a': 2}"),
    "deep.jsonl": ('{"a": 1}\n{"b": ' + "[" * 5000 + "]" * 5000 + "}", "line 2"),
    "strings.json": ('["a"]', "record 1: 'a' is not an object"),
    "types.json": ('[{"a": 1}, {"a": "x"}]', "record 2: .*Field a has incompatible types"),
    "large.jsonl": ('{"a": 0.5}\n{"a": 9007199254740993}', "does not fit its column.*Write it as text"),
    "cases.jsonl": ('{"a": 1, "A": 2}', "differ only in case"),
    "blank.txt": ("\n \n", "is empty"),
    "text.parquet": ("a,b", "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(SystemExit, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "%s"), ("a.csv", "text\n%s"), ("a.json", '[{"text": "%s"}]')])
def test_a_row_over_the_limit_is_refused(read, monkeypatch, name, form):
    monkeypatch.setattr("common.read_file.ROW_LIMIT", 100)
    with pytest.raises(SystemExit, match="longer than 100 characters"):
        read(name, form % ("x" * 101))


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_spaces_stay_inside_quotes_and_go_outside(read, separator):
    lines = [["text", "label"], ['"    return x"', " 1 "], ['"say ""hi"" "', '" 0"'], ['"if x:\n    y\n"', "1"]]
    rows = read("a.csv", "\n".join(map(separator.join, lines)))
    assert rows.to_dict() == {"text": ["    return x", 'say "hi" ', "if x:\n    y\n"], "label": ["1", " 0", "1"]}


@pytest.mark.parametrize("word", ["Total", "Grand total:", "Sum"])
def test_a_last_row_that_begins_with_total_is_data(read, word):
    assert read("a.csv", f"text,label\na,0\n{word},1\n")[-1] == {"text": word, "label": "1"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Люди ищи", "cp1251"), ("日本語のテキスト", "shift_jis"), ("€3", "utf-8"), ("é", "utf-16-le")],
)
def test_a_named_encoding_is_used(read, text, encoding):
    assert read("a.jsonl", f'\n{{"text": "{text}"}}'.encode(encoding), encoding).to_list() == [{"text": text}]


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-8", r"caf\\xe9\\n' is not utf-8 text"), ("utf-9", "--encoding utf-9 is unknown")]
)
def test_a_wrong_encoding_is_named(read, encoding, message):
    with pytest.raises(SystemExit, match=message):
        read("a.txt", "é\n".encode() + "café\n".encode("cp1252"), encoding)


WESTERN = ["café", "Olé", "€3", "£5", "naïve", "Grüße", "¿Qué?", "ação", "Ærø", "50°C", "“Yes”", "…", "µm²", "NA"]
WORLD = ["Люди", "日本語", "안녕", "مرحبا", "שלום", "Γειά", "😀", "gęślą", "Việt", "→"]
ODD = ["Ã©tÃ©", "नमस्ते", "┌─┐", "é\x1b[0m", "é\x01", "\ufffd", "e\u0301", "+AGE-", '<meta charset="utf-16">']
FORMS = ["%s", "%s\n", '{"text": "%s"}', 'text,label\r\n"%s",1\r\n', "A plain line.\n" * 400 + "%s\n"]


@pytest.mark.parametrize(
    ("encoding", "words", "forms"),
    [
        ("utf-8", WESTERN + WORLD + ODD, FORMS),
        ("utf-8-sig", WESTERN + WORLD + ODD, FORMS),
        ("utf-16", WESTERN + WORLD + ODD, FORMS),
        ("cp1252", WESTERN, FORMS),
        # Without a byte-order mark, one bare word is too little to go by.
        ("utf-16-le", WESTERN + WORLD, FORMS[2:]),
        ("utf-16-be", WESTERN + WORLD, FORMS[2:]),
    ],
)
def test_short_texts_come_back_as_they_were_saved(tmp_path, encoding, words, forms):
    path, chance = tmp_path / "a.txt", random.Random(0)
    for _ in range(200):
        text = chance.choice(forms) % " ".join(chance.choices(words, k=chance.randint(1, 3)))
        path.write_bytes(text.encode(encoding))
        assert path.read_bytes().decode(find_encoding(path)) == text


@pytest.mark.parametrize("text", ['{"text": "€3"}', "Ã©tÃ©", "\x1b[1mé\x1b[0m", "ID3 gustar"])
def test_utf_8_is_read_without_a_warning(read, caplog, text):
    assert read("a.txt", text)[0] == {"text": text}
    assert "--encoding" not in caplog.text


def test_ascii_that_is_rich_in_control_characters_needs_the_flag(read):
    text = "\x1b[1mbold\x1b[0m"
    with pytest.raises(SystemExit, match="Pass --encoding"):
        read("a.txt", text)
    assert read("a.txt", text, "utf-8")[0] == {"text": text}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("before", [4096, 3_000_000])
def test_a_first_accent_is_found_wherever_it_is(read, encoding, before):
    assert read("a.txt", ("a" * (before - 4) + "\ncafé au lait").encode(encoding))[1] == {"text": "café au lait"}


@pytest.mark.parametrize(
    "content",
    [
        "The ferry to the café is late.\n".encode() + "Another café is open.\n".encode("cp1252"),
        "fine\nЛюди ищи".encode("cp1251"),
        "Zażółć gęślą".encode("cp1250"),
    ],
)
def test_mixed_and_other_encodings_are_not_read_in_silence(read, caplog, content):
    read("a.txt", content)
    assert "is read as cp1252. If that is wrong, pass --encoding." in caplog.text


def test_a_damaged_byte_is_refused_in_a_named_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\n".encode() * 100 + "café\n".encode("cp1252"))
    with pytest.raises(SystemExit, match=r"caf\\xe9\\n' is not utf-8 text.*--encoding"):
        read_file(tmp_path / "a.txt", "utf-8")


def test_nul_characters_are_reported(read, caplog):
    read("a.txt", "one".encode("utf-16-le"), "utf-8")
    assert "1 rows hold NUL characters (if the file is UTF-16, pass --encoding)" in caplog.text


def test_a_charset_that_the_data_quotes_is_not_the_files(read):
    text = '<meta charset="windows-1252"> The café is open.'
    assert read("a.txt", text)[0] == {"text": text}


def test_json_keeps_its_types_and_late_keys(read):
    rows = read("a.jsonl", '{"n": 1, "pair": {"en": "a"}, "list": []}\n{"n": 0.5, "pair": {"de": "b"}, "list": [1]}')
    assert rows[1] == {"n": 0.5, "pair": {"en": None, "de": "b"}, "list": [1]}


def test_text_with_offsets_is_left_as_it_is(read):
    row = {"context": " e\u0301 a", "answers": {"text": ["a"], "answer_start": [4]}}
    assert read("a.json", json.dumps({"data": [row]})).to_list() == [row]
    assert read("a.csv", "context,answer_start\n e\u0301 a ,4\n")[0]["context"] == " e\u0301 a "


def test_a_corpus_keeps_its_unpaired_quotes(read):
    assert read("a.tsv", 'text\tlabel\n"Yes\t1\nno"\t0\n').to_dict()["text"] == ['"Yes', 'no"']


def test_parquet_keeps_its_features(tmp_path):
    rows = Dataset.from_dict({"label": [0, 1]}).cast_column("label", ClassLabel(names=["no", "yes"]))
    rows.to_parquet(tmp_path / "a.Parquet")
    found = read_file(tmp_path / "a.Parquet")
    assert (found.features, found.to_list()) == (rows.features, rows.to_list())


def test_what_is_left_out_is_counted(read, caplog):
    read("a.csv", ("Title\n" + CSV + "\n,\n").encode("cp1252"))
    assert "5 rows; 1 rows above the header skipped; 2 blank rows dropped." in caplog.text
    assert "a.csv is read as cp1252. If that is wrong, pass --encoding." in caplog.text


def test_an_edited_file_is_read_again(read):
    assert [read("a.txt", text)[0]["text"] for text in "ab"] == ["a", "b"]


@pytest.mark.parametrize(("word", "encoding"), [("word", "utf-8"), ("café", "cp1252")])
def test_memory_does_not_grow_with_a_file_of_a_named_encoding(tmp_path, word, encoding):
    path, line = tmp_path / "a.jsonl", '{"text": "' + f"{word} " * 1000 + '"}\n'
    path.write_text(line, encoding)
    read_file(path, encoding)  # the first call imports more
    path.write_text(line * 1600, encoding)
    tracemalloc.start()
    try:
        assert len(read_file(path, encoding)) == 1600
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_columns_are_found_whatever_their_case():
    rows = Dataset.from_dict({" Label": [1], "A": [1], "a ": [1]})
    assert (find_column(rows, "label"), find_column(rows, "text", required=False)) == (" Label", None)
    with pytest.raises(SystemExit, match=r"no column `text`.*Label"):
        find_column(rows, "text")
    with pytest.raises(SystemExit, match="could each be"):
        find_column(rows, "a")


@dataclass
class MoreData(DataArguments):
    streaming: bool = False
    test_file: str | None = None


def test_a_stream_is_split_without_overlap_and_a_test_file_is_read(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text("\n".join(json.dumps({"n": n}) for n in range(8)))
    (tmp_path / "test.txt").write_text("last")
    data = MoreData("other", validation_split_percentage=25, streaming=True, test_file=str(tmp_path / "test.txt"))
    args = SimpleNamespace(do_train=True, do_eval=True, do_predict=True, seed=0)
    splits = load_splits(data, args, dataset_name=str(tmp_path / "set"))
    assert isinstance(splits["train"], IterableDataset)
    assert [[row["n"] for row in splits[name]] for name in ("train", "validation")] == [[1, 2, 3, 5, 6, 7], [0, 4]]
    assert splits["test"].to_list() == [{"text": "last"}]


def test_the_encoding_flag_reaches_text_files_and_says_when_there_is_none(tmp_path, caplog):
    args = SimpleNamespace(do_train=True, do_eval=False, do_predict=False)
    (tmp_path / "a.txt").write_text("Люди ищи", encoding="cp1251")
    rows = load_splits(DataArguments(train_file=str(tmp_path / "a.txt"), encoding="cp1251"), args)["train"]
    assert (rows[0]["text"], caplog.text.count("no effect")) == ("Люди ищи", 0)
    rows.to_parquet(tmp_path / "a.parquet")
    load_splits(DataArguments(train_file=str(tmp_path / "a.parquet"), encoding="cp1251"), args)
    assert "--encoding has no effect" in caplog.text


def test_a_script_that_does_not_predict_says_so(tmp_path, caplog):
    for split in ("train", "test"):
        (tmp_path / f"{split}.txt").write_text("one")
    args = SimpleNamespace(do_train=True, do_eval=False, do_predict=True)
    assert list(load_splits(DataArguments(str(tmp_path)), args)) == ["train"]
    assert "--do_predict has no effect" in caplog.text
