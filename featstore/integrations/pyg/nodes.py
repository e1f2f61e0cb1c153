"""The stand-in for PyG's `NeighborLoader`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from featstore.graph import checks
from featstore.graph.checks import Array
from featstore.graph.graph import Graph
from featstore.graph.types import NodeType
from featstore.integrations.pyg import arguments
from featstore.integrations.pyg.loader import Loader
from featstore.loading.neighbor_loader import Nodes


class NeighborLoader(Loader):
    """Takes the arguments of ``torch_geometric.loader.NeighborLoader``, and gives its batches.

    They are sampled and fetched by `featstore.NeighborLoader`'s machinery, and arrive on the GPU.
    The data's tensors are read where they lie. An argument that is not supported raises.

    It also takes `device`, `gpu_memory`, `window`, `pooled`, `seed`, `shard`, `rank` and
    `world_size`. With ``edge_ids=False``, batches have no ``e_id`` and no edge attributes.

    Example:
        >>> from torch_geometric.data import Data
        >>> data = Data(x=torch.rand(4, 8), edge_index=torch.tensor([[1, 2, 3], [0, 0, 1]]))
        >>> batch = next(iter(NeighborLoader(data, [-1, -1], batch_size=1)))
        >>> batch.n_id.tolist(), batch.num_sampled_nodes
        ([0, 1, 2, 3], [1, 2, 1])
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: None = None,
        replace: bool = False,
        *,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(data, transform, {"input_time": input_time, **options})
        kind, seeds, masked = _seeds(self._source.graph, input_nodes)
        schedule = arguments.schedule(len(seeds), self._options)
        sampler = self._sampler(num_neighbors, schedule.seed, replace, weight_attr)
        input_id = self._options["input_id"]
        self.input_nodes = input_nodes
        # For a mask, PyG counts the positions in the mask itself.
        input_id = seeds if input_id is None and masked else input_id
        self._start(Nodes(sampler, {kind: seeds}, schedule), kind, input_id)


def _seeds(graph: Graph, given: Any) -> tuple[NodeType, Array, bool]:
    """Their type and ids, and whether they were given as a mask."""
    kind = None
    if None not in graph._nodes:
        pair = (given, None) if isinstance(given, str) else given
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError("input_nodes of a HeteroData must be a node type, or (node_type, ids)")
        kind, given = pair
        if kind not in graph._nodes:
            raise ValueError(f"input_nodes: {kind!r} is none of the types {list(graph._nodes)}")
    values = np.arange(graph._nodes[kind]) if given is None else checks.on_host(given)
    return kind, checks.seeds(values, graph._nodes[kind], kind), values.dtype == np.bool_
