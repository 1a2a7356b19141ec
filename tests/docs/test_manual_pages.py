"""The manual's reference is current, its links lead somewhere, and it builds into a site."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify

import sexton

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def run(*arguments):
    argv = [sys.executable, *arguments]
    done = subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("name", ["api.md", "commands.md"])
def test_the_generated_reference_is_current(name, tmp_path):
    run("scripts/make_reference.py", tmp_path)
    committed = (DOCS / "reference" / name).read_text("utf-8")
    assert committed == (tmp_path / name).read_text("utf-8"), "run `make docs`"


@pytest.mark.parametrize(
    ("method", "page"), [("options", "options.md"), ("add_pilot", "pilots.md")]
)
def test_the_reference_lists_every_keyword(method, page):
    annotation = inspect.signature(getattr(sexton.Pool, method)).parameters["given"].annotation
    (keywords,) = typing.get_args(annotation)
    text = (DOCS / "reference" / page).read_text("utf-8")
    assert [name for name in keywords.__optional_keys__ if f"`{name}`" not in text] == []


def test_the_flags_in_the_examples_exist():
    """Those in `sh` blocks are not run, as they need other programs or machines."""
    reference = (DOCS / "reference/commands.md").read_text("utf-8")
    sections = dict(re.findall(r"(?ms)^## `(.*?)`(.*?)(?=^## |\Z)", reference))
    call = re.compile(rf"({'|'.join(sections)})\b(.*?)(?: -- |#|;|&|$)", re.MULTILINE)
    found = [
        (page.name, command, flag)
        for page in [ROOT / "README.md", *DOCS.rglob("*.md")]
        for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text("utf-8"))
        for command, words in call.findall(block)
        for flag in re.findall(r"(?<!\S)--[a-z-]+", words)
    ]
    assert found
    assert [each for each in found if not re.search(rf"{each[2]}[ `]", sections[each[1]])] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_the_links_from_outside_the_site_lead_somewhere(name):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text("utf-8"))
    assert links
    for path, anchor in links:
        target = ROOT / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [slugify(heading, "-") for heading in headings], path


def test_the_front_page_lists_every_page():
    pages = re.findall(r"(?m)^ +- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"))
    front = (DOCS / "README.md").read_text("utf-8")
    assert pages
    assert [page for page in pages if f"]({page})" not in front] == []


def test_the_site_builds_with_sound_links_and_loads_nothing_from_outside(tmp_path):
    run("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert (tmp_path / "run/index.html").exists()
    for page in tmp_path.rglob("*.html"):
        html = page.read_text("utf-8")
        assert re.findall(r'(?:\bsrc|<link[^>]*\bhref)="(?:https?:)?//[^"]*', html) == [], page
        assert 'class="mermaid"' not in html, "the theme would fetch its script"
