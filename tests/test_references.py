"""Whatever the manual points to or names is there."""

import ast
import re
from functools import cache, reduce
from operator import getitem

import pytest
from manual import CHINESE, DOCS, PAGES, README, ROOT, Page

from tutelage.cli.commands import app

each_page = pytest.mark.parametrize("page", PAGES, ids=str)

SOURCE = ROOT / "src/tutelage"
OF_OTHER_PROGRAMS = {"--chart", "--ctx-size", "--node-rank"}


@cache
def files():
    folders = SOURCE, ROOT / "benchmarks", ROOT / "tests", ROOT / "examples"
    found = [*ROOT.iterdir(), *(path for folder in folders for path in folder.rglob("*"))]
    return [path for path in found if path.is_file() and "__pycache__" not in path.parts]


@cache
def code():
    return "".join(path.read_text("utf-8") for path in files() if path.suffix in (".py", ".toml"))


def defined_in(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield prefix + child.name
            yield from defined_in(child, f"{prefix}{child.name}.")


@cache
def flags_of(*names):
    """A command's, or those of all the commands in a group."""
    command = reduce(getitem, names, app)
    if not command.default_command:
        return {flag for name in command if not name.startswith("-") for flag in flags_of(*names, name)}
    return {flag for argument in command.assemble_argument_collection() for flag in argument.names}


@each_page
def test_links_lead_to_a_file_and_to_the_heading_or_definition_that_they_name(page):
    for link, label in page.links:
        if "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = page.path.parent / (name or page.path.name)
        assert target.exists()
        assert not anchor or anchor in Page(target).anchors, link
        if label and target.suffix == ".py" and not label.endswith(".py"):
            assert label in defined_in(ast.parse(target.read_text("utf-8"))), link


@each_page
def test_commands_and_flags_in_the_text_exist(page):
    for span in page.spans:
        words, names = span.split(), ()
        if words[0] == "tutelage":
            names = app.parse_commands([word for word in words[1:] if not word.startswith("-")])[0]
            assert names or not words[1:] or words[1].startswith("-"), span
        elif not span.startswith("--"):
            continue
        known = flags_of(*names) | {*app} | OF_OTHER_PROGRAMS
        assert set(re.findall(r"--[a-z][a-z-]*", span)) <= known, span


@each_page
def test_files_and_names_in_the_text_are_in_the_code(page):
    modules = {span for span in page.spans if re.fullmatch(r"[\w/]+\.py|src/\S+\.\w+", span)}
    assert not {span for span in modules if not any(path.match(span) for path in files())}
    names = {span for span in page.spans if re.fullmatch(r"\w*(_|[a-z][A-Z])\w*|[A-Z][a-z]+|tutelage\.\w+", span)}
    assert not {name for name in names if name.removeprefix("tutelage.") not in code()}


def test_the_messages_that_troubleshooting_quotes_are_printed():
    quotes = re.findall(
        r'"([^"]+)"', " ".join(token.content for token in Page(ROOT / "docs/troubleshooting.md").inline)
    )
    source = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    assert quotes
    assert not [quote for quote in quotes if quote not in source]


def test_the_readme_leads_to_every_page():
    assert {link for link, _ in README.links} >= {f"docs/{page}" for page in DOCS}


def test_the_two_readmes_have_the_same_commands_links_and_figures():
    def facts(page):
        rows = [line for line in page.path.read_text("utf-8").splitlines() if line.startswith("|")]
        return (
            [re.sub(r" *#.*", "", text) for _, text in page.blocks],
            [link for link, _ in page.links if not link.startswith("README")],
            [sorted(re.findall(r"\d+(?:[.,]\d+)*", row)) for row in rows],
        )

    assert facts(CHINESE) == facts(README)
