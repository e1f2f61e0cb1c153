"""Trainable host tables, and inference for a whole graph."""

from featstore.nn.embedding import Embedding
from featstore.nn.inference import infer_layerwise

__all__ = ["Embedding", "infer_layerwise"]
