"""Adapters for DGL and GraphBolt. For the blocks of ``dgl.nn``, see `Batch.to_dgl`."""

from featstore.integrations.dgl.graphbolt import Feature, FeatureStore
from featstore.integrations.dgl.graphs import from_graph
from featstore.integrations.dgl.pinned import (
    gather_pinned_tensor_rows,
    pin_memory_inplace,
    scatter_pinned_tensor_rows,
)
from featstore.integrations.dgl.storage import FeatureStorage, attach
from featstore.tensor.unified import UnifiedTensor

__all__ = [
    "Feature",
    "FeatureStorage",
    "FeatureStore",
    "UnifiedTensor",
    "attach",
    "from_graph",
    "gather_pinned_tensor_rows",
    "pin_memory_inplace",
    "scatter_pinned_tensor_rows",
]
