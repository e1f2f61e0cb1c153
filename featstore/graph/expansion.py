"""Expands the seeds of several batches, hop by hop, with the passes of csrc/sample.h.

The same steps run on either processor. Each hop draws edges for its frontier, then numbers their
sources, and waits twice: to learn how many edges there are, and how many new nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from featstore.graph import types
from featstore.graph.arrays import Place
from featstore.graph.batch import Batch
from featstore.graph.checks import Array
from featstore.graph.types import EdgeType, NodeType
from featstore.kernels import passes
from featstore.kernels.passes import Lists, Numbers, Runner


class Relation(NamedTuple):
    """An edge type as one processor samples it."""

    indptr: Place
    indices: Place
    edge_ids: Place
    sums: Place
    eligible: Place
    fanouts: Sequence[int]
    replace: bool
    id_type: torch.dtype | None  # of edge ids; None if they are not wanted

    def draw(self, hop: int) -> tuple[int, int, int]:
        """`Draw` in csrc/draw.h."""
        return self.fanouts[hop], self.replace, self.sums.address


class Job(NamedTuple):
    """One batch to sample."""

    seeds: Mapping[NodeType, Array]  # valid ids
    step: int
    # Edges into seeds that the batch must not have: the graph's ids of sources, over local ids.
    left_out: Mapping[EdgeType, Array] = {}


class _Edges(NamedTuple):
    """What one hop has drawn of one edge type."""

    offsets: Lists  # for each node of the frontier, and one more
    places: Lists
    targets: Lists


class _Sources(NamedTuple):
    """The local id of edge i's source is ``ranks[firsts[start + i]]``."""

    ranks: Lists
    firsts: Lists
    start: Numbers


class Expansion:
    def __init__(
        self,
        runner: Runner,
        node_counts: Mapping[NodeType, int],
        relations: Mapping[EdgeType, Relation],
        jobs: Sequence[Job],
        keys: Mapping[EdgeType, Numbers],
    ) -> None:
        self._runner, self._relations, self._jobs, self._keys = runner, relations, jobs, keys
        self._id_types = {kind: passes.id_type(count) for kind, count in node_counts.items()}
        nothing = np.empty(0, np.int64)
        self._nodes = {
            kind: Lists.of([job.seeds.get(kind, nothing) for job in jobs], dtype, runner.device)
            for kind, dtype in self._id_types.items()
        }
        # Hop h's frontier has the local ids from reached[h] up to reached[h + 1].
        self._reached = {kind: [0 * own.lengths, own.lengths] for kind, own in self._nodes.items()}
        self._edges: list[dict[EdgeType, _Edges]] = []
        self._sources: list[dict[EdgeType, _Sources]] = []

    def hop(self) -> None:
        edges = self._draw(len(self._edges))
        if not self._edges:  # only this hop draws edges into seeds
            for kind in {kind for job in self._jobs for kind in job.left_out}:
                edges[kind] = self._leave_out(kind, edges[kind])
        self._sources.append(self._number(edges))
        self._edges.append(edges)

    def _frontier(self, kind: EdgeType) -> tuple[Numbers, Numbers, passes.Ids]:
        target = types.ends(kind)[1]
        first, last = self._reached[target][-2:]
        return first, last - first, self._nodes[target].ids(first)

    def _draw(self, hop: int) -> dict[EdgeType, _Edges]:
        runner, rows, offsets, drawn = self._runner, {}, {}, {}
        for kind, relation in self._relations.items():
            _, count, nodes = self._frontier(kind)
            rows[kind] = runner.lists(2 * count, torch.int64)
            offsets[kind] = runner.lists(count + 1)
            runner.run(
                "Count",
                count,
                relation.indptr.on_host,
                nodes=nodes,
                indptr=relation.indptr.address,
                eligible=relation.eligible.address,
                draw=relation.draw(hop),
                rows=rows[kind].at(),
                sizes=offsets[kind].at(),
            )
        totals = runner.scan(list(offsets.values()))
        _check_size(np.sum([*totals, *(nodes.lengths for nodes in self._nodes.values())], 0))
        for (kind, relation), total in zip(self._relations.items(), totals, strict=True):
            first, count, nodes = self._frontier(kind)
            drawn[kind] = _Edges(
                offsets[kind], runner.lists(total, torch.int64), runner.lists(total)
            )
            runner.run(
                "Pick",
                count,
                relation.sums.on_host,
                nodes=nodes,
                rows=rows[kind].at(),
                offsets=offsets[kind].at(),
                draw=relation.draw(hop),
                key=self._keys[kind],
                first_local=first,
                places=drawn[kind].places.at(),
                targets=drawn[kind].targets.at(),
            )
        return drawn

    def _leave_out(self, kind: EdgeType, edges: _Edges) -> _Edges:
        runner, count, indices = self._runner, edges.places.lengths, self._relations[kind].indices
        pairs = [job.left_out.get(kind, np.empty((2, 0), np.int64)) for job in self._jobs]
        pairs = [own[:, np.lexsort(own)] for own in pairs]
        sources, targets = (
            Lists.of([own[side] for own in pairs], torch.int64, runner.device) for side in (0, 1)
        )
        ranks = runner.lists(count + 1)
        runner.run(
            "Spare",
            count,
            indices.on_host,
            indices=indices.ids,
            places=edges.places.at(),
            targets=edges.targets.at(),
            pair_count=targets.lengths,
            pair_targets=targets.at(),
            pair_sources=sources.at(),
            flags=ranks.at(),
        )
        (total,) = runner.scan([ranks])
        offsets = edges.offsets
        kept = _Edges(offsets, runner.lists(total, torch.int64), runner.lists(total))
        for before, after in zip(edges[1:], kept[1:], strict=True):
            runner.run("Compact", count, source=before.ids(), ranks=ranks.at(), to=after.ids())
        runner.run(
            "Take", offsets.lengths, source=ranks.ids(), index=offsets.ids(), to=offsets.ids()
        )
        return kept

    def _number(self, edges: Mapping[EdgeType, _Edges]) -> dict[EdgeType, _Sources]:
        """Give new sources the next local ids, in order of first occurrence."""
        runner, lists, ranks = self._runner, {}, {}
        sources: dict[EdgeType, _Sources] = {}
        for node_type, known in self._nodes.items():
            starts, count = {}, known.lengths
            for kind, drawn in edges.items():
                if types.ends(kind)[0] == node_type and drawn.places.lengths.any():
                    starts[kind], count = count, count + drawn.places.lengths
            if not starts:
                continue
            ids = lists[node_type] = runner.lists(count, self._id_types[node_type])
            runner.run("Copy", known.lengths, source=known.ids(), to=ids.ids(), add=0)
            for kind, start in starts.items():
                self._look_up(self._relations[kind].indices, edges[kind].places, ids.ids(start))
            table, firsts, flags = (runner.lists(n) for n in (2 * count, count, count + 1))
            runner.run("Fill", 2 * count, to=table.at(), value=-1)
            runner.run("Insert", count, ids=ids.ids(), table=table.at(), slots=firsts.at())
            runner.run(
                "Flag",
                count,
                table=table.at(),
                known=known.lengths,
                slots=firsts.at(),
                flags=flags.at(),
            )
            del table
            ranks[node_type] = flags
            sources |= {kind: _Sources(flags, firsts, start) for kind, start in starts.items()}
        totals = runner.scan(list(ranks.values())) if ranks else []
        for (node_type, ids), total in zip(lists.items(), totals, strict=True):
            nodes = self._nodes[node_type] = runner.lists(total, self._id_types[node_type])
            runner.run(
                "Compact",
                ids.lengths,
                source=ids.ids(),
                ranks=ranks[node_type].at(),
                to=nodes.ids(),
            )
        for node_type, nodes in self._nodes.items():
            self._reached[node_type].append(nodes.lengths)
        return sources

    def _look_up(self, array: Place, places: Lists, to: passes.Ids) -> None:
        run, count = self._runner.run, places.lengths
        if array.address:
            run("Take", count, array.on_host, source=array.ids, index=places.ids(), to=to)
        else:
            run("Copy", count, source=places.ids(), to=to, add=0)

    def batches(self, compact: bool) -> list[Batch]:
        """Batches get int64 tensors of their own; if `compact`, narrow parts of shared ones."""
        nodes = {kind: self._final_nodes(own, compact) for kind, own in self._nodes.items()}
        edge_index, indptr, edge_ids, ends = {}, {}, {}, {}
        for kind in self._relations:
            counts = np.array(
                [0 * self._keys[kind], *(e[kind].places.lengths for e in self._edges)]
            )
            bounds = counts.cumsum(0)
            _check_size(bounds[-1])
            edge_index[kind], indptr[kind], ids = self._final_edges(kind, bounds, compact)
            ends[kind] = bounds[1:].T.tolist()
            if ids is not None:
                edge_ids[kind] = ids
        reached = {kind: np.array(own[1:]).T.tolist() for kind, own in self._reached.items()}
        hops, made = len(self._edges), []
        for index in range(len(self._jobs)):
            own = {kind: lists[index] for kind, lists in nodes.items()}
            batch = Batch(types.outward(own), types.outward(_counts(reached, index, 0)))
            batch.edge_index = types.outward(
                {kind: lists[index].view(2, -1) for kind, lists in edge_index.items()}
            )
            batch._indptr = types.outward({kind: lists[index] for kind, lists in indptr.items()})
            if edge_ids:
                batch.edge_ids = types.outward({k: lists[index] for k, lists in edge_ids.items()})
            batch._nodes_by_hop = [_counts(reached, index, hop) for hop in range(hops + 1)]
            batch._edges_by_hop = [_counts(ends, index, hop) for hop in range(hops)]
            made.append(batch)
        return made

    def _output(self, lengths: Numbers, narrow: torch.dtype, compact: bool) -> Lists:
        return Lists(lengths, narrow if compact else torch.int64, self._runner.device, not compact)

    def _final_nodes(self, nodes: Lists, compact: bool) -> Sequence[torch.Tensor]:
        if compact:
            return nodes.tensors()
        wide = self._output(nodes.lengths, torch.int64, compact)
        self._runner.run("Copy", nodes.lengths, source=nodes.ids(), to=wide.ids(), add=0)
        return wide.tensors()

    def _final_edges(
        self, kind: EdgeType, bounds: Numbers, compact: bool
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor], Sequence[torch.Tensor] | None]:
        """Join the hops, whose edges start at `bounds`, into edge_index, indptr and edge ids."""
        run, relation, total = self._runner.run, self._relations[kind], bounds[-1]
        reached = self._reached[types.ends(kind)[1]]
        edge_index = self._output(2 * total, torch.int32, compact)
        indptr = self._output(reached[-2] + 1 if self._edges else 0 * total, torch.int32, compact)
        edge_ids = relation.id_type and self._output(total, relation.id_type, compact)
        for hop, start in enumerate(bounds[:-1]):
            offsets, places, targets = self._edges[hop][kind]
            run(
                "Copy",
                offsets.lengths,
                source=offsets.ids(),
                to=indptr.ids(reached[hop]),
                add=start,
            )
            if kind not in self._sources[hop]:
                continue
            ranks, firsts, first = self._sources[hop][kind]
            count = places.lengths
            run(
                "Take", count, source=ranks.ids(), index=firsts.ids(first), to=edge_index.ids(start)
            )
            run("Copy", count, source=targets.ids(), to=edge_index.ids(total + start), add=0)
            if edge_ids:
                self._look_up(relation.edge_ids, places, edge_ids.ids(start))
        return edge_index.tensors(), indptr.tensors(), edge_ids.tensors() if edge_ids else None


def _counts(by_type: Mapping[Any, list[list[int]]], batch: int, hop: int) -> dict[Any, int]:
    return {kind: counts[batch][hop] for kind, counts in by_type.items()}


def _check_size(items: Numbers) -> None:
    if items.max() > passes.MOST_ITEMS:
        raise ValueError(
            f"a batch would have more than {passes.MOST_ITEMS:,} edges; use fewer seeds or lower "
            "fanouts"
        )
