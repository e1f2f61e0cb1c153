"""The demo's data: a generated graph, a store, or a dataset that can be imported."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featstore.graph.graph import Graph
from featstore.importers.api import import_data
from featstore.store import manifest, opening
from featstore.store.feature_store import FeatureStore, Key

SPLITS = ("train_ids", "valid_ids", "test_ids")
_MOST_CLASSES = 100_000


def generate() -> FeatureStore:
    """Most edges join nodes of one class, and a node's own features tell little of it."""
    nodes, edges, classes, width = 1 << 19, 1 << 23, 16, 128
    random, store = np.random.default_rng(0), FeatureStore()
    labels = np.arange(nodes) % classes
    features = random.standard_normal((nodes, width), dtype=np.float32)
    features[np.arange(nodes), labels] += 1.5
    targets = random.integers(nodes, size=edges)
    sources = (nodes * random.random(edges) ** 3).astype(np.int64)  # a few nodes have most edges
    sources += np.where(random.random(edges) < 0.7, labels[targets] - labels[sources], 0)
    splits = np.split(random.permutation(nodes)[:28_000], [20_000, 24_000])
    store["feat"], store["label"] = features, labels
    for name, ids in zip(SPLITS, splits, strict=True):
        store[name] = ids
    store.graph = Graph.from_edge_index(np.stack([sources, targets]), nodes)
    return store


@contextlib.contextmanager
def opened(path: Path | None) -> Iterator[FeatureStore]:
    if path is None or (path / manifest.NAME).exists():
        yield generate() if path is None else opening.open(path)
    else:
        with tempfile.TemporaryDirectory(prefix="featstore-") as folder:
            yield import_data(path, out=folder, quiet=True)


def features_of(store: FeatureStore) -> Key:
    for key in store:
        if (key if isinstance(key, str) else key[1]) == "feat" and store[key].nbytes:
            return key
    raise ValueError(f"the demo needs a table 'feat' with rows, and the data has {list(store)}")


def obstacle(store: FeatureStore) -> str | None:
    """Why there is nothing that the demo can train."""
    if store.graph is None or isinstance(store.graph.num_nodes, dict):
        return "training needs edges" + " without types" * (store.graph is not None)
    labels = store.get("label")
    if labels is None or labels.ndim != 1 or labels.dtype != torch.int64:
        return "training needs a table 'label' with one class for each node"
    if not 0 <= np.asarray(labels).max(initial=-1) < _MOST_CLASSES:
        return f"training needs classes from 0 to {_MOST_CLASSES - 1:,}"
    for name, ids in _splits(store).items():
        if not len(ids) or labels[ids].min() < 0:
            return f"training needs {name} with at least one node, and a label for each"
    return None


def _splits(store: FeatureStore) -> dict[str, Any]:
    """The data's own, or else a random one of its labelled nodes."""
    if any(name in store for name in SPLITS):
        return {name: store[name][:] if name in store else [] for name in SPLITS}
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.asarray(store["label"]) >= 0))
    parts = np.split(order, [len(order) * 6 // 10, len(order) * 8 // 10])
    return dict(zip(SPLITS, parts, strict=True))


def prepare(store: FeatureStore) -> str:
    """Give the store a split if it has none. Return a line that describes the task."""
    labels, missing = np.asarray(store["label"]), SPLITS[0] not in store
    if missing:
        for name, ids in _splits(store).items():
            store[name] = ids
    assert store.graph is not None
    sizes = " / ".join(f"{len(store[name]):,}" for name in SPLITS)
    return (
        f"{store.graph.num_edges:,} edges, {labels.max() + 1} classes, {sizes} nodes to "
        f"train / validate / test{' (a random split)' * missing}"
    )
