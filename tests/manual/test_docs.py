import re
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import cascade_dagster as cd
from benchmarks import chart
from docs import reference

ROOT = Path(__file__).parents[2]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:])], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if page.name == "architecture.md":
        assert done.stdout == "".join(re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL))


def test_the_chart_shows_the_tables_figures():
    assert (ROOT / "docs/benchmarks.svg").read_text() == chart.draw()


def test_every_public_name_has_a_docstring():
    assert [name for name, _, doc in reference.entries() if not doc] == []


def test_a_dataclass_without_a_docstring_is_noticed():
    assert reference.own_doc(make_dataclass("Undocumented", ["x"], bases=(cd.Advice,), frozen=True)) == ""


def test_the_reference_is_that_of_the_docstrings():
    assert (ROOT / "docs/reference.md").read_text() == reference.page()


def test_dagster_and_pandas_are_imported_only_when_they_are_used():
    subprocess.run(
        [sys.executable, "-c", "import sys, cascade_dagster; assert not {'dagster', 'pandas'} & set(sys.modules)"],
        check=True,
    )
