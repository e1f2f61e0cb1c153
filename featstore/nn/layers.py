"""Calls a layer on one block, in the way of the library that it comes from."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from featstore.graph.batch import Batch

Layer = Callable[..., Any]  # of the rows, the batch, and the edges' rows if there are any


@contextlib.contextmanager
def in_eval_mode(*given: object) -> Iterator[None]:
    roots = [own for own in given if isinstance(own, torch.nn.Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def adapt(layer: Callable[..., Any]) -> Layer:
    pyg, libraries = sys.modules.get("torch_geometric.nn"), type(layer).__module__.split(".")
    for module in layer.modules() if isinstance(layer, torch.nn.Module) else ():
        if getattr(module, "flow", None) == "target_to_source":
            raise _inexact(module, "its messages run against the edges")
        if libraries[0] == "dgl" and getattr(module, "_norm", None) in ("both", "left"):
            raise _inexact(module, "it needs the degrees of a block's sources")
    if pyg is not None and isinstance(layer, pyg.MessagePassing | pyg.HeteroConv):
        return lambda *given: _from_pyg(pyg, layer, *given)
    if libraries[0] == "dgl":
        return lambda rows, batch, *edge_rows: layer(batch.to_dgl()[0], rows, *edge_rows)
    return lambda rows, batch, *edge_rows: layer(rows, batch.blocks[0], *edge_rows)


def _inexact(layer: object, reason: str) -> TypeError:
    return TypeError(
        f"{type(layer).__name__} cannot run on a part of the graph: {reason}. If it needs only "
        "each node's incoming edges, call it from a function of (rows, block)."
    )


def _from_pyg(pyg: Any, layer: Any, rows: Any, batch: Batch, *edge_rows: Any) -> Any:
    """Sources and destinations go in apart, which layers refuse that need the whole graph."""
    (block,) = batch.blocks
    edges, counts = block.edge_index, block.num_dst
    try:
        if isinstance(layer, pyg.HeteroConv):
            kinds = [kind for kind in edges if kind[0] in rows and kind[2] in rows]
            pairs = {k: (rows[k[0]], rows[k[2]][: counts[k[2]]]) for k in kinds}
            return layer(pairs, {kind: edges[kind] for kind in kinds}, *edge_rows)
        if isinstance(layer, pyg.GCNConv) and not layer.normalize:
            return layer(rows, edges, *edge_rows)[:counts]
        return layer((rows, rows[:counts]), edges, *edge_rows)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _inexact(
            layer, f"given sources and destinations apart, it raised {error!r}"
        ) from error
