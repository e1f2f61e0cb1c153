"""Adds further tables to a store whose nodes are known: by their ids, or row by row."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from featstore.columns import applying, dialect, fitting, values
from featstore.columns.frames import Chunk, Frame
from featstore.graph import raw_ids
from featstore.importers import dataset, targets
from featstore.importers.arrays import Array
from featstore.importers.edges import Edges
from featstore.importers.nodes import Faults, Nodes, Pieces
from featstore.importers.options import Options
from featstore.importers.workshop import Workshop
from featstore.store.feature_store import FeatureStore


class Tables:
    def __init__(self, store: FeatureStore, nodes: Nodes, options: Options, shop: Workshop) -> None:
        self._store, self._nodes, self._options, self._shop = store, nodes, options, shop

    def put(self, name: str, array: Array) -> None:
        self._check_new(name)
        if name == "label":
            self._store._put(name, dataset.labels(array, repr(name), self._shop))
        else:
            self._store._put(name, dataset.table(array, name, self._options.storage, self._shop))

    def _check_new(self, name: str) -> None:
        if name in self._store:
            raise ValueError(
                f"{name!r} comes from a list's columns, so no table can have that name"
            )

    def read(self, name: str, given: Array | Frame, edges: Edges | None) -> None:
        nodes, shop = self._nodes, self._shop
        self._check_new(name)
        with shop.step(name):
            if name in dataset.SPLITS:
                spool = shop.spool(repr(name), torch.int64).extend(self._ids(name, given))
                self._store._put(name, spool.finish())
            elif isinstance(given, Frame):
                self._join(name, given)
            elif len(given) == nodes.listed and nodes.index is not None:
                pieces = nodes.in_order(shop.slices(given), with_duplicates=True)
                none = -1 if name == "label" else None
                self.put(name, nodes.place(name, given.dtype, given.shape[1:], pieces, none))
            else:
                self._check_length(name, given, None if name in ("feat", "label") else edges)
                self.put(name, given)
        shop.read.append(f"{name!r} from {given.name}")
        shop.left_out += given.notes if isinstance(given, Frame) else []

    def _check_length(self, name: str, array: Array, edges: Edges | None) -> None:
        listed, count = self._nodes.listed, edges and edges.pairs.shape[1] + edges.dropped
        if len(array) == listed or self._nodes.count is None:
            return
        if len(array) != count:
            nodes = f"{listed:,} nodes are listed" if listed else "no list gives the nodes an order"
            also = "" if count is None else f", and there are {count:,} edges"
            raise ValueError(
                f"{array.name} has {len(array):,} rows for {name!r}, but {nodes}{also}"
            )
        if edges and edges.dropped:
            raise ValueError(f"{array.name} has rows for dropped edges; use --edge-features")

    def _unknown(self, name: str) -> Faults:
        words = f"row of {name!r} names an unknown node", f"rows of {name!r} name unknown nodes"
        return Faults(*words, "--drop-unknown", self._options.drop_unknown)

    def _ids(self, name: str, given: Array | Frame) -> Iterator[Any]:
        """The rows of raw ids, or those that a mask selects."""
        nodes, unknown = self._nodes, self._unknown(name)
        found: Iterator[tuple[raw_ids.Keys, Callable[[int], str]]]
        if isinstance(given, Frame):
            column = given.first_of([nodes.column or "id", *dialect.IDS]) or given.names[0]
            found = ((values.ids(own, column), own.place) for own in given.chunks([column]))
        elif given.shape[1:] not in ((), (1,)):
            raise ValueError(f"{given.name} must be ids or a mask, and has the shape {given.shape}")
        elif given.dtype == torch.bool:
            self._check_length(name, given, None)
            for rows, mask in nodes.in_order(self._shop.slices(given), with_duplicates=True):
                yield rows[mask.numpy().reshape(-1)]
            return
        else:
            found = ((keys, lambda _: given.name) for keys in raw_ids.read(given.whole())[1])
        for keys, place in found:
            rows = nodes.find(keys)
            unknown.add(rows < 0, place, keys.item)
            yield rows[rows >= 0]
        unknown.settle(self._shop)

    def _join(self, name: str, frame: Frame) -> None:
        """By id if the frame has the nodes' column of ids, and otherwise row by row."""
        nodes = self._nodes
        named = [own for own in (nodes.column, *dialect.IDS) if own and own not in frame.unnamed]
        column = frame.first_of(named)
        if frame is nodes.frame:
            column = nodes.column
        elif name == "label" and len(frame.unnamed) == len(frame.names) == 2:
            column = frame.names[0]
        also = [column] if column else []
        if column is None and (count := frame.count()) != nodes.listed:
            raise ValueError(
                f"{frame.name} has no column of ids, and {count:,} rows for {nodes.listed:,} "
                "listed nodes"
            )

        def pieces(made: Iterator[tuple[Chunk, Any]]) -> Pieces:
            if column is None:
                return nodes.in_order((piece for _, piece in made), with_duplicates=True)
            return self._by_id(made, column, name)

        if name == "label":
            others = [own for own in frame.names if own != column]
            source = frame.first_of(targets.COLUMNS) or (others[0] if len(others) == 1 else None)
            if source is None:
                raise ValueError(
                    f"{frame.name} must have one column of labels, or one called label"
                )
            chunks = frame.chunks([source, *also])
            labels = targets.Labels(frame, source, self._store, nodes, self._shop)
            return labels.put(pieces((own, labels.read(own)) for own in chunks), bool(column))
        fitted = fitting.fit(frame, fitting.Wishes(), also)
        if not (width := len(fitted.columns)):
            raise ValueError(f"{frame.name} has no columns of numbers for {name!r}")
        made = ((chunk, own["feat"]) for chunk, own in applying.pieces(fitted, frame, also))
        self.put(name, nodes.place(name, torch.float32, (width,), pieces(made), None, bool(column)))
        used = {*also, *(own.name for own in fitted._numbers)}
        unused = [own for own in frame.names if own not in used]
        self._shop.left_out += [f"the column {own!r} of {frame.name}" for own in unused]

    def _by_id(self, made: Iterator[tuple[Chunk, Any]], column: str, name: str) -> Pieces:
        words = f"row of {name!r} repeats an id", f"rows of {name!r} repeat an id"
        twice = Faults(*words, "--drop-duplicates", self._options.drop_duplicates)
        unknown, seen = self._unknown(name), self._shop.zeros((self._nodes.count or 0) + 1)
        for chunk, piece in made:
            keys = values.ids(chunk, column)
            rows, kept = self._nodes.find(keys), np.zeros(keys.length, bool)
            kept[np.unique(rows, return_index=True)[1]] = True
            kept &= (seen[rows] == 0) & (rows >= 0)
            seen[rows] = 1
            unknown.add(rows < 0, chunk.place, keys.item)
            twice.add(~kept & (rows >= 0), chunk.place, keys.item)
            yield rows[kept], piece[kept]
        unknown.settle(self._shop)
        twice.settle(self._shop)
