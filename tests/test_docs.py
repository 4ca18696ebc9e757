"""The examples of each page run, in order, and the pages' links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradwood.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples" / "README.md"])
# Its examples need optional packages, which tests/xgb/test_docs.py checks for.
TESTED_ELSEWHERE = ROOT / "docs" / "guide" / "from-xgboost.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language) and page != TESTED_ELSEWHERE]


def links(page):
    """Return the file and the anchor of each link within the project."""
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    return [
        ((page.parent / path).resolve() if path else page, anchor)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    ]


@pytest.fixture
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_the_examples")
@pytest.mark.parametrize("page", pages_with("python"), ids=name_of)
def test_python_examples_run_without_an_error(page):
    names = {"__name__": "example"}
    for example in blocks(page, "python"):
        exec(example, names)
    assert len(names) > 2


@pytest.mark.usefixtures("beside_the_examples")
@pytest.mark.parametrize("page", pages_with("console"), ids=name_of)
def test_commands_run_without_an_error(page):
    for line in "".join(blocks(page, "console")).splitlines():
        assert line.startswith("$ gradwood ")
        result = CliRunner().invoke(main, shlex.split(line)[2:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_heading(page):
    for target, anchor in links(page):
        assert target.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}

    assert {page.resolve() for page in PAGES if page != ROOT / "README.md"} <= linked
