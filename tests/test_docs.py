"""The compatibility table against the tests."""

import re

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
