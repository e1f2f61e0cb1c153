"""Synthetic graphs with the published sizes of ogbn-products and ogbn-papers100M."""

from typing import NamedTuple

import common
import torch

import featstore as fs

FANOUTS, BATCH = [15, 10, 5], 1024


class Shape(NamedTuple):
    """In-degrees are log-normal, and an edge's source is drawn in proportion to its degree."""

    nodes: int
    edges: int
    width: int
    training_nodes: int
    classes: int
    sigma: float
    storage: str = "float32"  # float16 rows are read as they are, and int8 ones as float32

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.storage == "float16" else torch.float32

    def scaled(self, scale: float) -> "Shape":
        counts = ("nodes", "edges", "training_nodes")
        return self._replace(**{name: int(getattr(self, name) * scale) for name in counts})

    def weights(self) -> torch.Tensor:
        """Each node's degree, up to a factor."""
        empty = torch.empty(self.nodes, device=common.device())
        return empty.log_normal_(0, self.sigma, generator=common.generator(0))

    def indptr(self) -> torch.Tensor:
        # Integers, so that the sum is the same in every process.
        sums = self.weights().mul_(1024).long().cumsum(0).double()
        ends = sums.mul_(self.edges / sums[-1].item()).round_().long()
        return torch.cat([ends.new_zeros(1), ends])

    def fill_indices(self, indptr: torch.Tensor, indices: torch.Tensor) -> None:
        generator = common.generator(1)
        for part in indices.split(1 << 26):
            edges = torch.randint(self.edges, part.shape, generator=generator, device=indptr.device)
            part.copy_(torch.searchsorted(indptr[1:], edges, right=True, out_int32=True))

    def training_ids(self) -> torch.Tensor:
        order = torch.randperm(self.nodes, generator=common.generator(2), device=common.device())
        return order[: self.training_nodes].cpu()

    def csc(self) -> tuple[torch.Tensor, torch.Tensor]:
        indptr, indices = self.indptr(), torch.empty(self.edges, dtype=torch.int32)
        self.fill_indices(indptr, indices)
        return indptr.cpu(), indices

    def store(self, csc: tuple[torch.Tensor, torch.Tensor]) -> fs.FeatureStore:
        store = fs.FeatureStore()
        store.graph = fs.Graph.from_csc(*csc)
        if self.storage == "int8":  # encoded on the GPU, which is far quicker
            common.fill(floats := torch.empty(self.nodes, self.width, device=common.device()))
            store.add("feat", floats, storage="int8")
        else:
            common.fill(store.empty("feat", (self.nodes, self.width), self.dtype).host)
        store["label"] = torch.arange(self.nodes).remainder_(self.classes)
        store["train_ids"] = self.training_ids()
        return store


SHAPES = {
    "products": Shape(2_449_029, 123_718_280, 100, 196_615, 47, 1.2),
    "papers": Shape(111_059_956, 1_615_685_872, 128, 1_207_179, 172, 1.4),
    # The bytes of the papers shape's table, in a third as many rows.
    "wide": Shape(37_019_985, 538_561_957, 384, 402_393, 172, 1.4),
}
