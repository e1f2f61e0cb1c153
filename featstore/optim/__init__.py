"""Sparse optimisers for `featstore.nn.Embedding`, whose state is in shared host memory too."""

from featstore.optim.rules import SGD, Adagrad, Adam

__all__ = ["SGD", "Adagrad", "Adam"]
