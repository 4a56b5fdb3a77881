"""The manual against the product."""

import re

import pytest

import a2a_actors
import a2a_actors.testing
from a2a_actors.cli.serve.command import serve
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "bench" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def quoted(text):
    return set(re.findall(r"[\w.-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere_and_examples_are_their_files(path):
    text = path.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (path.parent / target).exists(), target
    for target, code in re.findall(r"\]\((\S+\.py)\):\n\n```python\n(.*?)```", text, re.DOTALL):
        assert code in (path.parent / target).read_text(), target


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [path.name for path in (ROOT / "docs" / "examples").glob("*.py") if path.stem not in tests] == []


def test_every_guarantee_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", page("guarantees.md"))
    assert len(named) > 30
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_every_limit_and_option_of_serve_is_described():
    limits = set(a2a_actors.HandlerLimits.__struct_fields__)
    assert limits <= quoted(page("limits.md"))
    described = quoted(page("command-line.md"))
    options = [p for p in serve.params if p.name not in limits and p.opts[0].startswith("-")]
    assert [p.opts for p in options if not described & {*p.opts, *p.secondary_opts}] == []


def test_the_reference_lists_exactly_the_public_names():
    listed = quoted(" ".join(re.findall(r"^\| (`.*?) \|", page("reference.md"), re.MULTILINE)))
    public = {*a2a_actors.__all__, *a2a_actors.testing.__all__}
    assert public - listed == set()
    assert {name for name in listed if name[0].isupper() and "." not in name} - public == set()
    assert all(hasattr(a2a_actors, name) for name in a2a_actors.__all__)
