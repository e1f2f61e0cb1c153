"""Stores from Ray Data, and one copy and a loader for the workers of Ray Train."""

from featstore.integrations.ray.datasets import from_dataset
from featstore.integrations.ray.loader import NeighborLoader
from featstore.integrations.ray.sharing import shared_store

__all__ = ["NeighborLoader", "from_dataset", "shared_store"]
