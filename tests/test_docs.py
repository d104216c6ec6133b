"""The docs against the code and the tests."""

import dataclasses
import inspect
import re

import wansprint
from harness.environment import ROOT


def test_every_row_of_the_compatibility_table_names_a_test_that_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").glob("test_*.py"))
    known = {f"`{name}`" for name in re.findall(r"^def (test_\w+)", sources, re.MULTILINE)}
    lines = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8").splitlines()
    _, _, *named = (line.split("|")[-2].strip() for line in lines if line.startswith("|"))
    assert named[0] in known
    assert set(named) - known == {"the same"}


def test_the_profiling_pages_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python(.*?)```", (ROOT / "docs/profiling.md").read_text(encoding="utf-8"), re.DOTALL)[1], {})
    assert capsys.readouterr().out.count("all nodes") == 2


def test_the_diffusers_page_names_every_argument_and_field():
    page = (ROOT / "docs/diffusers.md").read_text(encoding="utf-8")
    _, *names = inspect.signature(wansprint.optimize).parameters
    names += [field.name for field in dataclasses.fields(wansprint.Report)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            broken += [] if target.exists() and heading in ("", *slugs) else [(page.name, file, heading)]
    assert broken == []


def test_no_class_name_is_used_twice():
    sources = [path for folder in ("nodes", "wansprint") for path in (ROOT / folder).rglob("*.py")]
    names = [name for path in sources for name in re.findall(r"(?m)^\s*class (\w+)", path.read_text(encoding="utf-8"))]
    assert len(names) > 100
    assert sorted(name for name in set(names) if names.count(name) > 1) == []
