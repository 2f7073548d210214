"""The manual's code runs, its links lead somewhere, and its figures are those of the result files."""

import pathlib
import re
import textwrap
import warnings

import pytest

import jax_cluster
from benchmarks import report

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and "writing" not in p.name], ids=lambda p: p.name
)
def test_the_code_runs(page):
    names = {}
    with warnings.catch_warnings():
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("writing-*.md")), ids=lambda page: page.name)
def test_tutorials_quote_their_tested_sources(page):
    sources = [
        path.read_text() for path in (ROOT / "examples/tutorials").rglob("*") if path.suffix in (".py", ".cu")
    ]
    quoted = blocks(page, "(?:python|cuda)")
    assert quoted
    for block in quoted:
        assert any(
            textwrap.indent(block, " " * depth) in source for source in sources for depth in (0, 4, 8)
        ), block


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(jax_cluster.__all__) <= set(listed)


def test_every_public_primitive_is_on_a_page():
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert set(jax_cluster.primitives.__all__) <= words


def test_the_figures_are_the_result_files():
    for page, content in report.pages().items():
        assert page.read_text() == content, "run python -m benchmarks.report"
