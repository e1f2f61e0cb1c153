"""A multi-GPU feature store for graph neural networks.

The names in ``__all__`` are the interface. The subpackages are private.
"""

from featstore.distributed.launch import WorkerError, launch
from featstore.distributed.share import share
from featstore.distributed.worker import Worker
from featstore.runtime.messages import FeatstoreWarning
from featstore.store.feature_store import FeatureStore
from featstore.tensor.stats import Stats
from featstore.tensor.unified import UnifiedTensor

__version__ = "0.1.0"

__all__ = [
    "FeatstoreWarning",
    "FeatureStore",
    "Stats",
    "UnifiedTensor",
    "Worker",
    "WorkerError",
    "launch",
    "share",
]
