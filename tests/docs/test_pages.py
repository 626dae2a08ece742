"""The manual names only what exists, and has no example that no test runs."""

import ast
import re

import pytest
import typer

from fp4serve_server import cli
from tests.support import manual
from tests.support.manual import ROOT, blocks

PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"]
PAGES += [f"docs/{path.name}" for path in ROOT.glob("docs/*.md")]
every_page = pytest.mark.parametrize("page", sorted([*PAGES, "benchmarks/README.md"]))


@pytest.fixture(scope="module")
def in_tests():
    found = []
    for path in ROOT.glob("tests/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("example", "examples"):
                page, what = map(ast.literal_eval, node.args)
                texts = getattr(manual, node.func.id)(page, what)
                found += [(page, text) for text in ([texts] if isinstance(texts, str) else texts)]
    return found


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@every_page
def test_every_example_is_in_a_test(page, in_tests):
    """A `text` block shows output or a diagram, so it is not an example."""
    runnable = [text for language, text in blocks(page) if language != "text"]
    assert [text for text in runnable if (page, text) not in in_tests] == []


@every_page
def test_every_link_leads_somewhere(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!http)([^)]+)\)", path.read_text()):
        file, _, anchor = link.partition("#")
        assert (target := path.parent / file if file else path).exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_every_source_file_and_make_target_exists(page):
    text = (ROOT / page).read_text()
    folders = ("benchmarks", "client", "deploy", "examples", "kernels", "proto", "server", "tests")
    files = "".join(f"{path}\n" for folder in folders for path in (ROOT / folder).rglob("*"))
    named = re.findall(r"`([\w/]+\.(?:py|cu|cuh|h))`", text)
    assert [name for name in named if f"/{name}\n" not in files] == []
    targets = " ".join(re.findall(r"`make ([a-z -]+)`", text)).split()
    known = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) <= set(known)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page}) |" not in readme] == []


def test_every_flag_is_described():
    text = (ROOT / "docs/cli.md").read_text()
    commands = typer.main.get_command(cli.app).commands
    flags = {option.opts[0] for command in commands.values() for option in command.params}
    assert {flag for flag in flags if f"`{flag}`" not in text} == {"address", "path"}
