import functools

import pytest

import featstore as fs
from tests.graphs import plain_store


@pytest.fixture
def store():
    with plain_store()[0] as made:
        yield made


@pytest.fixture
def loader(store, device):
    """Makes loaders of 32 batches; keywords change them."""
    options = {"seeds": range(1000), "fanouts": [4, 3], "batch_size": 32, "shuffle": True}
    options |= {"features": ["feat"], "labels": "label", "device": device}
    return functools.partial(fs.NeighborLoader, store, **options)
