"""The docs say what the code does: their snippets run, their links lead somewhere, their tables are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from .support.models import collate, examples

pytestmark = pytest.mark.host
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]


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


@pytest.mark.parametrize("code", blocks("bash"))
def test_shell_commands_name_real_targets_and_scripts(code):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    assert any(commands)
    for words in commands:
        if words[:1] == ["make"]:
            assert words[1] in targets
        for script in (word for word in words if re.fullmatch(r"(examples|benchmarks|tests)/.*\.py", word)):
            assert (ROOT / script).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_generated_tables_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text() == text, "run `make docs`"
