"""The manual's links and paths lead somewhere, and it keeps up with the code."""

import re
import shlex
import tomllib

import pytest
from django.utils.text import slugify

from compiler.findings import Action, Code
from tests.support import ROOT
from tuneyard import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def headings(page):
    return [slugify(heading) for heading in re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_page_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / (name or page.name)
        assert linked.is_file() and (not anchor or anchor in headings(linked)), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_into_the_code_exists(page):
    paths = re.findall(r"`((?:benchmarks|compiler|examples|tasks|tests|tuneyard|webapp)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_only_the_readme_has_images():
    """The site serves the other pages, and no file beside them."""
    assert [page.name for page in PAGES[1:] if re.search(r"!\[.*\]\(", page.read_text())] == []


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in PAGES[1:]}


def test_the_readme_shows_what_its_check_prints(capsys, monkeypatch):
    command, shown = re.search(r"^\$ tuneyard (check .*)\n([^`]*)```", PAGES[0].read_text(), re.MULTILINE).groups()
    monkeypatch.chdir(ROOT)
    assert cli.main(shlex.split(command)) == 1
    assert capsys.readouterr().out == shown


def test_every_code_has_its_section_and_every_action_its_row():
    page = ROOT / "docs/findings.md"
    assert set(headings(page)) - {"findings", "fixes"} == set(Code)
    assert [action for action in Action if f"| `{action}` |" not in page.read_text()] == []


def test_the_architecture_lists_the_compiler_in_the_order_of_its_import_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract.get("containers") == ["compiler"]]
    listed = re.findall(r"^\|[ \d]+\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert listed == [part for layer in layers for part in layer.split(" | ")]
