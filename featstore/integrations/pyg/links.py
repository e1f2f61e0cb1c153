"""The stand-in for PyG's `LinkNeighborLoader`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch_geometric.sampler import NegativeSampling

from featstore.graph import as_pyg, checks, types
from featstore.graph.batch import Batch
from featstore.graph.checks import Array
from featstore.graph.types import EdgeType
from featstore.integrations.pyg import arguments
from featstore.integrations.pyg.loader import Loader
from featstore.loading import link_loader
from featstore.loading.link_loader import Links, Negatives, Pairs


class _Drawn(Negatives):
    """PyG's negatives: any share of the positives, by weight, and in binary mode at both ends."""

    def __init__(self, sampling: Any, nodes: list[int]) -> None:
        super().__init__(sampling.amount)
        self._binary = sampling.is_binary()
        self._sums = [
            _sums(getattr(sampling, name), name, count)
            for name, count in zip(("src_weight", "dst_weight"), nodes, strict=True)
        ]

    def draw(self, positives: Array, nodes: list[int], random: np.random.RandomState) -> Array:
        size = self.count(positives.shape[1])
        ends = [
            random.randint(count, size=size)
            if sums is None
            else sums.searchsorted(random.random_sample(size) * sums[-1], "right")
            for sums, count in zip(self._sums, nodes, strict=True)
        ]
        return np.stack([ends[0] if self._binary else np.resize(positives[0], size), ends[1]])


def _sums(weights: Any, name: str, nodes: int) -> Array | None:
    if weights is None:
        return None
    values = checks.on_host(weights)
    if values.shape != (nodes,) or not (values.min() >= 0 and 0 < values.sum() < math.inf):
        raise ValueError(
            f"neg_sampling's {name} needs a finite weight for each of the {nodes:,} nodes, none "
            "negative and not all zero"
        )
    return values.cumsum(dtype=np.float64)


class LinkNeighborLoader(Loader):
    """As `NeighborLoader`, for ``torch_geometric.loader.LinkNeighborLoader``.

    Example:
        >>> from torch_geometric.data import Data
        >>> data = Data(x=torch.rand(4, 8), edge_index=torch.tensor([[1, 2, 3], [0, 0, 1]]))
        >>> batch = next(iter(LinkNeighborLoader(data, [2], batch_size=2, neg_sampling="binary")))
        >>> batch.n_id[batch.edge_label_index[:, :2]].tolist(), batch.edge_label.tolist()
        ([[1, 2], [0, 0]], [1.0, 1.0, 0.0, 0.0])
    """

    _REPLACED = ("edge_label_index", "edge_label")

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: None = None,
        replace: bool = False,
        *,
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(data, transform, {"edge_label_time": edge_label_time, **options})
        if neg_sampling_ratio:
            neg_sampling = NegativeSampling("binary", neg_sampling_ratio)
        sampling = self.neg_sampling = NegativeSampling.cast(neg_sampling)
        self.edge_label_index, self._labelled = edge_label_index, edge_label is not None
        graph, (kind, edges) = self._source.graph, _edges(data, edge_label_index)
        pairs = link_loader.read_pairs(graph, types.outward({kind: edges}))
        labels = None
        if edge_label is not None:
            if sampling and sampling.is_triplet():
                raise ValueError("edge_label cannot go with triplet sampling, which has no labels")
            labels = link_loader.read_labels(types.outward({kind: edge_label}), pairs)[kind]
            if sampling and labels.size and labels.min() == 0:  # 0 is to mean a negative
                labels = labels + 1
        schedule = arguments.schedule(pairs[kind].shape[1], self._options)
        sampler = self._sampler(num_neighbors, schedule.seed, replace, weight_attr)
        nodes = [graph._nodes[end] for end in types.ends(kind)]
        negatives = _Drawn(sampling, nodes) if sampling else Negatives(0)
        seeding = Pairs(sampler, {kind: Links(pairs[kind], labels, ())}, negatives, schedule)
        self._start(seeding, kind, self._options["input_id"])

    def _finish(self, out: Any, batch: Batch) -> Any:
        kind, sampling = self._kind, self.neg_sampling
        own, pairs = as_pyg.part(out, kind), types.inward(batch.pairs)[kind]
        if sampling and sampling.is_triplet():
            rounds = pairs.view(2, 1 + sampling.amount, -1)
            source, target = (as_pyg.part(out, end) for end in types.ends(kind))
            source["src_index"], target["dst_pos_index"] = rounds[:, 0]
            target["dst_neg_index"] = rounds[1, 1:].T.squeeze(-1).contiguous()
            del own["edge_label_index"], own["edge_label"]
        else:
            own["edge_label_index"] = pairs
            labelled = self._labelled or sampling
            own["edge_label"] = types.inward(batch.labels)[kind] if labelled else None
        return out


def _edges(data: Any, given: Any) -> tuple[EdgeType, Any]:
    if data.edge_stores[0]._key is None:
        return None, data.edge_index if given is None else given
    if not (isinstance(given, tuple | list) and len(given) > 1):
        given = ((), None)
    named, edges = (given, None) if isinstance(given[0], str) else given
    named = [named] if isinstance(named, str) else named
    kind = data._to_canonical(*named) if isinstance(named, tuple | list) and named else None
    if not (isinstance(kind, tuple) and len(kind) == 3):
        raise TypeError(
            "edge_label_index of a HeteroData must be an edge type, or (edge_type, pairs)"
        )
    if edges is None and kind not in data.edge_types:
        raise ValueError(f"edge_label_index: {kind!r} is none of the types {data.edge_types}")
    return kind, data[kind].edge_index if edges is None else edges
