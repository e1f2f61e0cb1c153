import pytest


@pytest.fixture(autouse=True)
def no_waits_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", int)
    monkeypatch.setattr("featstore.store.array_files.start_writing", int)
