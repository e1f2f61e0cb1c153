"""Runs the manual's ``python`` blocks. Fragments that need more around them are marked ``py``."""

import re

import pytest

from tests.support import ROOT, run_python

BLOCKS = [
    pytest.param(code, id=f"{path.name}-{index}")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text()))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_example_runs_without_a_warning(tmp_path, code):
    script = tmp_path / "example.py"
    script.write_text(code)
    assert "FeatstoreWarning" not in run_python(script).stderr
