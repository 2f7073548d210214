"""The manual's code and recipes run, its links and paths lead somewhere, and its figures are the result files'."""

import inspect
import pathlib
import re
import shutil
import subprocess
import sys
import textwrap
import warnings

import pytest

import jax_cluster
from benchmarks import report

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
RECIPES = dict(
    re.findall(r"(?ms)^### A new ([^\n]*)(.*?)(?=^##|\Z)", (ROOT / "docs/architecture.md").read_text())
)


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def has_examples(page):
    """Recipes and tutorials have tests of their own."""
    return blocks(page.read_text(), "python") and not page.name.startswith(("architecture", "writing"))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    names = {}
    with warnings.catch_warnings():
        for block in blocks(page.read_text(), "python"):
            exec(compile(block, str(page), "exec"), names)


def apply_diff(diff, root):
    """The manual's diffs have no line numbers, which would go stale. Each edit's old lines must be unique."""
    for mark, name, edits in re.findall(r"(?ms)^(---|\+\+\+) (\S+)\n(.*?)(?=^--- |^\+\+\+ |\Z)", diff):
        path = root / name
        assert path.exists() == (mark == "---"), name
        text = "\n" + (path.read_text() if path.exists() else "")
        for edit in edits.split("@@\n"):
            lines = edit.splitlines()
            old, new = ("\n" + "".join(f"{x[1:]}\n" for x in lines if x[:1] != other) for other in "+-")
            assert text.count(old) == 1, f"{name} must have these lines once, or the recipe is outdated:{old}"
            text = text.replace(old, new)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text[1:])


# An editable install has a finder that would lead back to the checkout, so the one for paths goes first.
IN_THE_COPY = f"""
import importlib.machinery, os, sys
sys.meta_path.insert(0, importlib.machinery.PathFinder)
sys.path.insert(1, {str(ROOT)!r})
import jax_cluster
assert os.path.samefile(jax_cluster.__path__[0], "jax_cluster")
"""


@pytest.mark.parametrize("name", ["activation", "epilogue step", "score step", "stream", "operation"])
def test_a_recipe_gives_a_working_feature(name, tmp_path):
    shutil.copytree(ROOT / "jax_cluster", tmp_path / "jax_cluster")
    for diff in blocks(RECIPES[name], "diff"):
        apply_diff(diff, tmp_path)
    (check,) = blocks(RECIPES[name], "python")
    subprocess.run([sys.executable, "-c", IN_THE_COPY + check], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("writing-*.md")), ids=lambda page: page.name)
def test_tutorials_quote_their_tested_sources(page):
    sources = [
        path.read_text() for path in (ROOT / "examples/tutorials").rglob("*") if path.suffix in (".py", ".cu")
    ]
    quoted = blocks(page.read_text(), "(?:python|cuda)")
    assert quoted
    for block in quoted:
        assert any(
            textwrap.indent(block, " " * depth) in source for source in sources for depth in (0, 4, 8)
        ), block


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@each_page
def test_named_files_exist(page):
    """A path starts at the root, or at the folder in its table's heading."""
    for paragraph in prose(page).split("\n\n"):
        paths = re.findall(r"`((?:jax_cluster|ffi|tests|benchmarks|examples|docs)/[\w./]*)`", paragraph)
        if folder := re.match(r"[^\n]*\| File in `(\S+)`", paragraph):
            paths += [
                folder[1] + x
                for x in re.findall(r"`([\w/]+(?:/|\.(?:py|h|cc|cuh?)))`", paragraph)
                if x not in paths
            ]
        assert not [
            path for path in paths if not (ROOT / path).exists() and not path.endswith("autotune.json")
        ]


def test_the_readme_links_to_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("attention", "dot_product_attention AttentionConfig"),
        ("matmul", "matmul gated_matmul MatmulConfig"),
        ("experts", "moe_mlp ragged_dot ragged_dot_general"),
        ("loss", "linear_cross_entropy"),
        ("decode", "decode_attention decode_step KVCache"),
        ("im2col", "im2col"),
    ],
)
def test_an_operations_page_names_every_argument(page, names):
    quoted = " ".join(re.findall(r"`([^`]*)`", prose(ROOT / f"docs/{page}.md")))
    for name in names.split():
        assert set(inspect.signature(getattr(jax_cluster, name)).parameters) <= set(
            re.findall(r"\w+", quoted)
        )


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(jax_cluster.__all__) <= set(listed)


def test_every_public_primitive_is_on_a_page():
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert set(jax_cluster.primitives.__all__) <= words


def test_the_figures_are_the_result_files():
    for page, content in report.pages().items():
        assert page.read_text() == content, "run python -m benchmarks.report"
