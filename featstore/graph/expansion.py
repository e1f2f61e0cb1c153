"""Samples several batches in one call of csrc/expansion.cpp, and makes `Batch` objects of them."""

import struct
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
from featstore.kernels.native import library
from featstore.kernels.passes import Numbers, Runner
from featstore.runtime import devices, gpu_memory

_OUT_OF_SCRATCH, _TOO_LARGE, _OUT_OF_MEMORY = 1, 2, 3
_pack_request = struct.Struct("21q").pack
_NO_IDS, _NO_PAIRS = np.empty(0, np.int64), np.empty((2, 0), np.int64)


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


class Expansion:
    """One window. `keys` has the key of each relation's draw in each job."""

    def __init__(
        self,
        runner: Runner,
        node_counts: Mapping[NodeType, int],
        relations: Mapping[EdgeType, Relation],
        jobs: Sequence[Job],
        keys: Sequence[Sequence[int]],
    ) -> None:
        self._runner, self._relations, self._count = runner, relations, len(jobs)
        self._id_types = {kind: passes.id_type(count) for kind, count in node_counts.items()}
        self._node_types = list(node_counts)
        lists = [job.seeds.get(kind, _NO_IDS) for kind in node_counts for job in jobs]
        pairs = [job.left_out.get(kind, _NO_PAIRS) for kind in relations for job in jobs]
        pairs = [own[:, np.lexsort(own)] if own.size else own for own in pairs]
        lists += [own[side] for side in (1, 0) for own in pairs]
        lengths, on_gpu = list(map(len, lists)), runner.device.type == "cuda"
        self._length = sum(lengths)
        room = self._length + max(len(node_counts), len(relations)) * len(jobs)
        self._shared = torch.empty(room, dtype=torch.int64, device=devices.CPU, pin_memory=on_gpu)
        np.concatenate(lists, out=self._shared.numpy()[: self._length])
        widths = [dtype.itemsize for dtype in self._id_types.values()]
        packed = [self._pack(kind, relation) for kind, relation in relations.items()]
        fanouts = [relation.fanouts for relation in relations.values()]
        self._hops = len(fanouts[0])
        self._inputs = [np.array(own, np.int64) for own in (widths, packed, fanouts, keys, lengths)]
        self._nodes, self._edges = (
            np.empty((len(kinds), self._hops + 1, len(jobs)), np.int64)
            for kinds in (node_counts, relations)
        )

    def _pack(self, kind: EdgeType, relation: Relation) -> list[int]:
        arrays = [number for place in relation[:5] for number in place[:3]]
        return [*map(self._node_types.index, types.ends(kind)), *arrays, relation.replace]

    def run(self, scratch_bytes: int, compact: bool) -> tuple[list[Batch], int]:
        """Return the batches, and the scratch that they needed. A low guess costs only time.

        Batches get int64 tensors of their own; if `compact`, narrow parts of shared ones.
        """
        result = np.zeros(2, np.int64)  # the scratch used, and the expansion
        try:
            while True:
                scratch = torch.empty(
                    gpu_memory.reusable(scratch_bytes),
                    dtype=torch.uint8,
                    device=self._runner.device,
                )
                if self._check(self._expand(scratch, result)) != _OUT_OF_SCRATCH:
                    break
                scratch_bytes = int(result[0])
                del scratch
            outputs = self._outputs(compact)
            addresses = np.array([own.addresses for own in outputs])
            self._check(library().fs_write_expansion(int(result[1]), addresses.tobytes()))
        finally:
            library().fs_free_expansion(int(result[1]))
        return self._batches([own.tensors for own in outputs]), int(result[0])

    def _expand(self, scratch: torch.Tensor, result: Numbers) -> int:
        shared = self._shared.data_ptr()
        request = _pack_request(
            *self._runner.handles(),
            *(self._count, self._hops, len(self._node_types), len(self._relations)),
            *(array.ctypes.data for array in self._inputs),
            *(shared, shared + 8 * self._length, scratch.data_ptr(), scratch.numel()),
            *(array.ctypes.data for array in (self._nodes, self._edges, result, result[1:])),
        )
        outcome: int = library().fs_expand(request)
        return outcome

    def _check(self, outcome: int) -> int:
        if outcome == _TOO_LARGE:
            raise ValueError(
                f"a batch would have more than {passes.MOST_ITEMS:,} nodes and edges; use fewer "
                "seeds or lower fanouts"
            )
        if outcome == _OUT_OF_MEMORY:
            raise MemoryError("the host has no memory left for sampling")
        return passes.checked("sampling", outcome)

    def _outputs(self, compact: bool) -> list["_Output"]:
        """In the order of `write` in csrc/expansion.cpp."""
        wanted: list[tuple[Numbers, torch.dtype | None]]
        wanted = list(zip(self._nodes[:, -1], self._id_types.values(), strict=True))
        for (kind, relation), counts in zip(self._relations.items(), self._edges, strict=True):
            reached = self._nodes[self._node_types.index(types.ends(kind)[1])]
            offsets = reached[-2] + 1 if self._hops else 0 * reached[0]
            wanted += [(2 * counts[-1], torch.int32), (offsets, torch.int32)]
            wanted.append((counts[-1], relation.id_type))
        return [_output(lengths, dtype, self._runner.device, compact) for lengths, dtype in wanted]

    def _batches(self, outputs: Sequence[Sequence[torch.Tensor]]) -> list[Batch]:
        nodes, rest = outputs[: len(self._node_types)], outputs[len(self._node_types) :]
        edge_index = [[own.view(2, -1) for own in tensors] for tensors in rest[::3]]

        def by_batch(kinds: Any, by_kind: Sequence[Sequence[Any]]) -> list[Any]:
            if None in kinds:
                return list(by_kind[0])
            return [dict(zip(kinds, own, strict=True)) for own in zip(*by_kind, strict=True)]

        def by_hop(kinds: Any, counts: Numbers) -> list[list[Any]]:
            if None in kinds:
                return list(counts[0].T.tolist())
            return [
                [dict(zip(kinds, own, strict=True)) for own in hops] for hops in counts.T.tolist()
            ]

        fields = (
            by_batch(self._node_types, nodes),
            by_batch(self._relations, edge_index),
            by_batch(self._relations, rest[1::3]),
            by_batch(self._relations, rest[2::3]) or [None] * self._count,
            by_hop(self._node_types, self._nodes),
            by_hop(self._relations, self._edges[:, 1:]),
        )
        return list(map(Batch._sampled, *fields))


class _Output(NamedTuple):
    """An array for each batch."""

    tensors: Sequence[torch.Tensor]
    addresses: Sequence[tuple[int, int]]  # each with the bytes in an id


def _output(
    lengths: Numbers, narrow: torch.dtype | None, device: torch.device, compact: bool
) -> _Output:
    sizes: list[int] = lengths.tolist()
    if narrow is None:
        return _Output((), [(0, 0)] * len(sizes))
    tensors: Sequence[torch.Tensor]
    if compact:
        total = sum(sizes)
        spare = gpu_memory.reusable(total) - total
        block = torch.empty(total + spare, dtype=narrow, device=device)
        tensors = block.split_with_sizes([*sizes, spare])[:-1]
    else:
        tensors = [torch.empty(size, dtype=torch.int64, device=device) for size in sizes]
    return _Output(tensors, list(map(passes.ids_of, tensors)))
