"""Stores for tests of files."""

import json

import torch

import featstore as fs
from featstore.graph import csc
from featstore.store import manifest
from tests.support import assert_same

WRITES = ("author", "writes", "paper")
PEOPLE = {"age": [20, None, 40, 40], "town": ["Oslo", "Lima", "Lima", None], "spent": [1, 2, 3, 4]}


def full_store():
    """With a part of every kind that the format has."""
    store = fs.FeatureStore()
    store["plain"] = torch.arange(12.0).view(4, 3)
    store["paper", "label"] = torch.tensor([1, -1, 0])
    store.add(("paper", "feat"), torch.tensor([[0, 5.0], [255, 5], [7, 5]]), "int8")
    store.add(("author", "feat"), torch.tensor([[0.5], [-2]]), "bfloat16")
    store[WRITES, "weight"] = torch.tensor([10, 20, 30], dtype=torch.float16)
    store["empty"] = torch.empty(0, 2, dtype=torch.bool)
    store.graph = fs.Graph.from_edge_index({WRITES: [[1, 0, 1], [2, 1, 0]]}, undirected=True)
    store.ids = {"paper": fs.IdMap.fit([2**64 - 1, 7, 0]), "author": fs.IdMap.fit(["Zoë", ""])}
    store.class_names = {"paper": ["physics", "生物"]}
    options = {"fill": "mean", "log": ["age"], "standardize": True, "sum": [("spent", "town")]}
    store.transforms = fs.Transforms.fit(PEOPLE, categorical=["town"], min_count=2, **options)
    return store


def assert_same_store(actual, expected):
    """In everything but the options of their imports."""
    found = [store._describe() | {"import": None} for store in (actual, expected)]
    places = [list(manifest.arrays(own)) for own in found]
    assert [label for _, _, label in places[0]] == [label for _, _, label in places[1]]
    for pair in zip(*places, strict=True):
        one, other = (holder.pop(field) for holder, field, _ in pair)
        assert (one.shape, one.dtype, one.storage) == (other.shape, other.dtype, other.storage)
        assert_same(*(torch.from_numpy(own.raw(own.open()).copy()) for own in (one, other)))
    assert found[0] == found[1]


def edges_of(graph, kind=None):
    """As [source, destination] pairs, in order of their ids."""
    own = graph._edges[kind]
    targets = torch.repeat_interleave(torch.tensor(csc.array(own.indptr)).diff()).tolist()
    found = zip(
        csc.array(own.edge_ids).tolist(), csc.array(own.indices).tolist(), targets, strict=True
    )
    return [pair for _, *pair in sorted(found)]


def files_of(folder):
    """Each array's file, by the name that messages give it."""
    found = json.loads((folder / manifest.NAME).read_text())
    return {label: folder / own[field]["file"] for own, field, label in manifest.arrays(found)}
