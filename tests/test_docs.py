"""The code shown in the README and the docs runs, and their links lead somewhere."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import examples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The page's Python. A block that opens with "python needs=jax" counts only where that is."""
    blocks = re.findall(r"^```python(?: needs=(\w+))?\n(.*?)^```", page.read_text(), re.M | re.S)
    return "\n".join(code for needs, code in blocks if not needs or find_spec(needs))


def test_a_block_is_left_out_only_if_what_it_needs_is_missing(tmp_path):
    openings = {"a": "", "b": " needs=not_installed", "c": " needs=numpy"}
    page = tmp_path / "page.md"
    page.write_text("".join(f"```python{end}\n{code}\n```\n" for code, end in openings.items()))

    assert code_of(page).split() == ["a", "c"]


def output_of(code, folder):
    """Runs it as one script, which must end without an error or a warning."""
    (folder / "page.py").write_text(code)
    run = subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env=examples.strict_environment(),
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert run.returncode == 0, run.stderr
    examples.assert_untroubled(run.stderr)
    return run.stdout


@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_code_of_a_page_runs_as_one_script(page, tmp_path):
    output_of(code_of(page), tmp_path)


def test_the_return_of_the_readmes_program_rises(tmp_path):
    output = output_of(code_of(PAGES[0]), tmp_path)

    first, *later = map(int, re.findall(r"return +(\d+)", output))
    assert first < 50 and max(later) > 100  # Random play scores about 22.


def test_a_warning_in_a_collector_fails_its_page(tmp_path):
    code = """
import warnings
import shmreplay as sr
if __name__ == "__main__":
    with sr.Collectors(lambda collector: warnings.warn("amiss"), 1) as collectors:
        collectors.join()
"""
    with pytest.raises(AssertionError, match="UserWarning: amiss"):
        output_of(code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()

    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
