"""The docs say what the code does: their snippets run, their links lead somewhere, their tables are current."""

import io
import pkgutil
import re
import runpy
import shlex
import sys
import tomllib
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest
from transformers import HfArgumentParser

from optimum_gaudi import GaudiTrainingArguments

from .support.models import collate, examples

pytestmark = pytest.mark.host
ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
OUR_SCRIPT = re.compile(r"(examples|benchmarks|docs)/.*\.py")
FLAG = re.compile(r"--[a-z][\w-]*")


def blocks(language):
    found = ((page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES)
    return [pytest.param(code, id=f"{page.stem}-{n}") for page, codes in found for n, code in enumerate(codes)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_snippets_run(job, tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    data = [
        {key: value[0] for key, value in collate([row | {"labels": row["input_ids"]}]).items()}
        for row in examples("causal", 1)
    ]
    exec(code.replace("HuggingFaceTB/SmolLM2-135M", job().folder), {"model": job().model(), "data": data})


@cache
def flags_of(program):
    """What `--help` lists for one of our commands or scripts."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        patch.setattr(sys, "argv", [program, "--help"])
        if program in COMMANDS:
            pkgutil.resolve_name(COMMANDS[program])()
        else:
            patch.syspath_prepend((ROOT / program).parent)
            runpy.run_path(str(ROOT / program), run_name="__main__")
    flags = set(FLAG.findall(text.getvalue()))
    return flags | training_flags() if "--model_name_or_path" in flags or program == "gaudi-plan" else flags


@cache
def training_flags():
    return set(FLAG.findall(HfArgumentParser(GaudiTrainingArguments).format_help()))


def unknown_words(command, pytestconfig):
    """The targets, scripts and flags of a command that do not exist. A flag belongs to the program before it."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    if command[:1] == ["make"]:
        return [word for word in command[1:] if word not in targets and "=" not in word]
    unknown, program = [], None
    for word in command:
        flag = FLAG.match(word)
        if word.startswith("tests/") or OUR_SCRIPT.fullmatch(word):
            if not (ROOT / word.partition("::")[0]).exists():
                return [*unknown, word]
            program = word if OUR_SCRIPT.fullmatch(word) else program
        elif word in (*COMMANDS, "pytest"):
            program = word
        elif word.endswith(".py") or word in ("|", "&&"):
            program = None  # the reader's own
        elif flag and program == "pytest":
            unknown += [word] * (pytestconfig.getoption(flag[0], "unknown") == "unknown")
        elif flag and program:
            unknown += [word] * (flag[0] not in flags_of(program))
    return unknown


@pytest.mark.parametrize("code", blocks("bash"))
def test_shell_commands_name_real_targets_scripts_and_flags(code, pytestconfig):
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    assert any(commands)
    if re.search(r"run_(sft_trl|dpo|grpo)\.py", code):
        pytest.importorskip("trl")
    assert [word for command in commands for word in unknown_words(command, pytestconfig)] == []


@pytest.mark.parametrize(
    ("command", "unknown"),
    [
        ("make tests", ["tests"]),
        ("python examples/run_nothing.py", ["examples/run_nothing.py"]),
        ("gaudi-spawn --fp8 examples/run_lora_clm.py --fp8 --world_size 2", ["--fp8", "--world_size"]),
        ("pytest tests/regression --device hpu --rebasing", ["--rebasing"]),
    ],
)
def test_a_wrong_command_would_be_noticed(command, unknown, pytestconfig):
    assert unknown_words(command.split(), pytestconfig) == unknown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_generated_tables_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text() == text, "run `make docs`"
