import functools

import pytest

import featstore as fs


@pytest.fixture
def bring(tmp_path):
    """Imports with small chunks, and with indexes in files."""
    return functools.partial(fs.import_data, out=tmp_path / "out.fs", memory="32MiB")
