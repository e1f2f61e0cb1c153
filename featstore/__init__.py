"""A multi-GPU feature store for graph neural networks.

The names in ``__all__`` are the interface. Everything else is private.
"""

from featstore import memory
from featstore.distributed.launch import WorkerError, launch
from featstore.distributed.share import share
from featstore.distributed.worker import Worker
from featstore.runtime.gpu_memory import MemoryInfo, memory_info
from featstore.runtime.messages import FeatstoreWarning
from featstore.runtime.trace import trace
from featstore.store.feature_store import FeatureStore
from featstore.tensor.stats import Stats
from featstore.tensor.unified import UnifiedTensor

__version__ = "0.1.0"

__all__ = [
    "FeatstoreWarning",
    "FeatureStore",
    "MemoryInfo",
    "Stats",
    "UnifiedTensor",
    "Worker",
    "WorkerError",
    "launch",
    "memory",
    "memory_info",
    "share",
    "trace",
]
