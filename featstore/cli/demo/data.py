"""The demo's data: a generated graph, or one from an npz file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from featstore.graph import checks
from featstore.graph.graph import Graph
from featstore.store.feature_store import FeatureStore

Array = npt.NDArray[Any]

SPLITS = ("train_ids", "valid_ids", "test_ids")
_SPELLINGS = {
    "feat": ("features", "node_features", "node_feat", "feat", "x"),
    "edges": ("edge_index", "edges"),
    "label": ("labels", "node_labels", "label", "y"),
    "train_ids": ("train_ids",),
    "valid_ids": ("valid_ids", "val_ids"),
    "test_ids": ("test_ids",),
}


class Task(NamedTuple):
    edges: Array
    labels: Array  # classes from 0; -1 for none
    splits: list[Array] | None


def generate() -> tuple[Array, Task]:
    """Most edges join nodes of one class, and a node's own features tell little of it."""
    nodes, edges, classes, width = 1 << 19, 1 << 23, 16, 128
    random = np.random.default_rng(0)
    labels = np.arange(nodes) % classes
    features = random.standard_normal((nodes, width), dtype=np.float32)
    features[np.arange(nodes), labels] += 1.5
    targets = random.integers(nodes, size=edges)
    sources = (nodes * random.random(edges) ** 3).astype(np.int64)  # a few nodes have most edges
    sources += np.where(random.random(edges) < 0.7, labels[targets] - labels[sources], 0)
    splits = np.split(random.permutation(nodes)[:28_000], [20_000, 24_000])
    return features, Task(np.stack([sources, targets]), labels, splits)


def read(path: Path) -> tuple[Array, Task | str]:
    """The features, and what to learn from them or why there is nothing."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an npz file, or is cut short")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = archive.files
            found = {
                role: np.asarray(archive[present[0]])
                for role, keys in _SPELLINGS.items()
                if (present := [key for key in keys if key in names])
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if "feat" not in found:
        raise ValueError(f"{path} has none of the arrays {list(_SPELLINGS['feat'])}, only {names}")
    features = found["feat"]
    if not features.ndim or not features.size:
        raise ValueError(f"the features in {path} have no rows: their shape is {features.shape}")
    for role in ("edges", "label"):
        if role not in found:
            return features, f"training needs an array called {' or '.join(_SPELLINGS[role])}"
    edges, labels = found["edges"], _classes(found["label"], len(features))
    if edges.ndim == 2 and len(edges) != 2 and edges.shape[1] == 2:
        edges = edges.T
    missing = [name for name in SPLITS if name not in found]
    if 0 < len(missing) < len(SPLITS):
        raise ValueError(f"{path} has a part of a split, and lacks {' and '.join(missing)}")
    return features, Task(edges, labels, None if missing else [found[name] for name in SPLITS])


def _classes(labels: Array, nodes: int) -> Array:
    if labels.shape not in ((nodes,), (nodes, 1)) or labels.dtype.kind not in "biuf":
        raise ValueError(
            f"the demo needs one numeric class for each of the {nodes:,} nodes, and the labels are "
            f"{labels.dtype} of shape {labels.shape}"
        )
    labels = labels.reshape(-1)
    known = labels >= 0  # and not NaN
    if (labels[known] % 1).any():
        raise ValueError("the demo needs classes, and the labels are not whole numbers")
    classes = np.full(nodes, -1)
    classes[known] = np.unique(labels[known], return_inverse=True)[1]
    return classes


def fill(store: FeatureStore, task: Task) -> str:
    """Add the graph, the labels and the splits. Return a line that describes them."""
    nodes, splits = len(task.labels), task.splits
    store.graph, store["label"] = Graph.from_edge_index(task.edges, nodes), task.labels
    if splits is None:
        order = np.random.default_rng(0).permutation(np.flatnonzero(task.labels >= 0))
        splits = np.split(order, [len(order) * 6 // 10, len(order) * 8 // 10])
    for name, given in zip(SPLITS, splits, strict=True):
        try:
            ids = checks.seeds(given, nodes, None)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
        if not len(ids) or (task.labels[ids] < 0).any():
            raise ValueError(f"{name} must have at least one node, and a label for each")
        store[name] = ids
    sizes = " / ".join(f"{len(store[name]):,}" for name in SPLITS)
    return (
        f"{store.graph.num_edges:,} edges, {task.labels.max() + 1} classes, {sizes} nodes to "
        f"train / validate / test{' (a random split)' * (task.splits is None)}"
    )
