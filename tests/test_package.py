"""The ways to install, each run outside the checkout."""

import doctest
import operator
import re
import shutil
import subprocess

import pytest
import torch

import featstore as fs
from tests.support import ROOT, run_python

CHECK = """
import pathlib, torch, featstore as fs
from featstore.kernels import nvrtc
assert pathlib.Path(fs.__file__).parents[1].name == "site"
assert "site" in nvrtc.source_folder().parts
assert nvrtc.build("order.cu", {}, 80)
assert fs.UnifiedTensor(torch.arange(5)).gather([3]).item() == 3
"""
SOURCES = ["featstore", "csrc", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]


@pytest.mark.parametrize("way", ["wheel from sdist", "git"])
def test_installs_and_runs_elsewhere(tmp_path, way):
    tree = tmp_path / "tree"
    tree.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so", "*.pyc")
            )
        else:
            shutil.copy(ROOT / name, tree)
    if way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            subprocess.run(["git", *command], cwd=tree, check=True)
        source = f"git+{tree.as_uri()}"
    else:
        run_python("-m", "build", "--no-isolation", "--skip-dependency-check", tree, cwd=tmp_path)
        (source,) = (tree / "dist").glob("featstore-*-py3-none-linux_*.whl")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    run_python("-m", "pip", "install", *options, source, cwd=tmp_path)
    shutil.rmtree(tree)
    env = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path)}
    run_python("-c", CHECK, cwd=tmp_path, env=env)
    version = run_python(tmp_path / "site/bin/featstore", "--version", cwd=tmp_path, env=env)
    assert version.stdout.strip() == f"featstore {fs.__version__}"


def test_nothing_installs_by_name():
    """The name on PyPI is another project's."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("featstore/**/*.py")]
    by_name = re.compile(r"pip install\s+(-\S+\s+)*['\"]?featstore(?![\w./-]|(\[\w+\])? @)")
    assert by_name.search("pip install -U 'featstore[cu12]'")
    assert [path for path in paths if by_name.search(path.read_text())] == []


INNER = [f"{module}.{name}" for module in ("nn", "optim") for name in getattr(fs, module).__all__]


@pytest.mark.parametrize("name", [*fs.__all__, *INNER])
def test_docstring_examples(name):
    names = {"torch": torch, "fs": fs, **{public: getattr(fs, public) for public in fs.__all__}}
    runner = doctest.DocTestRunner()
    names |= {public: getattr(fs.nn, public) for public in fs.nn.__all__}
    found = operator.attrgetter(name)(fs)
    assert found.__doc__
    for test in doctest.DocTestFinder().find(found, name, globs=names):
        assert runner.run(test).failed == 0
