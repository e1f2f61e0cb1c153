"""Which of the arguments of PyG's loaders we follow, pass over and refuse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.sampler import NumNeighbors

from featstore.graph.graph import Graph
from featstore.loading.schedule import Schedule

_BY_TIME = "featstore does not sample by time"
_ORDER = "choose the order with `shuffle`, and split seeds among ranks with `shard`"
# Each with the value that asks for nothing, and why no other will do.
_REFUSED: dict[str, tuple[object, str]] = {
    "input_time": (None, _BY_TIME),
    "edge_label_time": (None, _BY_TIME),
    "time_attr": (None, _BY_TIME),
    "temporal_strategy": ("uniform", _BY_TIME),
    "subgraph_type": ("directional", "a batch has only the edges that were sampled"),
    "directed": (True, "a batch has only the edges that were sampled"),
    "disjoint": (False, "the seeds of a batch share their neighbours"),
    "transform_sampler_output": (None, "use `transform`"),
    "neighbor_sampler": (None, "loaders over the same data share its graph by themselves"),
    "custom_cls": (None, "a batch has the class of `data`"),
    "sampler": (None, _ORDER),
    "batch_sampler": (None, _ORDER),
    "collate_fn": (None, "use `transform`"),
    "worker_init_fn": (None, "there are no worker processes"),
}
# These only say how batches are to be made fast.
_NEEDLESS = {"is_sorted", "filter_per_worker", "num_workers", "persistent_workers", "timeout"}
_NEEDLESS |= {"prefetch_factor", "pin_memory", "pin_memory_device", "multiprocessing_context"}
_NEEDLESS |= {"in_order"}
_DEFAULTS: dict[str, Any] = {"batch_size": 1, "shuffle": False, "drop_last": False}
_DEFAULTS |= {"generator": None, "input_id": None, "seed": None}
_DEFAULTS |= {"shard": None, "rank": None, "world_size": None}
_DEFAULTS |= {
    "device": None,
    "gpu_memory": "auto",
    "window": None,
    "pooled": False,
    "edge_ids": True,
}


def read(owner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that we follow, with their defaults."""
    for name, value in given.items():
        if name in _REFUSED:
            usual, reason = _REFUSED[name]
            plain = getattr(value, "value", value)  # of an enum
            if plain is not usual and not (isinstance(plain, str | int) and plain == usual):
                raise NotImplementedError(f"{owner} does not support `{name}`: {reason}")
        elif name not in _NEEDLESS and name not in _DEFAULTS:
            raise TypeError(f"{owner} has no argument `{name}`")
    return {name: given.get(name, default) for name, default in _DEFAULTS.items()}


def schedule(count: int, options: Mapping[str, Any]) -> Schedule:
    seed = options["seed"]
    if seed is None:  # ranks that split the seeds must shuffle them alike
        seed = (
            0 if options["shard"] and options["generator"] is None else draw(options["generator"])
        )
    names = "batch_size", "shuffle", "drop_last", "rank", "world_size"
    own = {name: options[name] for name in names}
    return Schedule(count, seed=seed, shard=options["shard"] or False, **own)


def draw(generator: torch.Generator | None = None) -> int:
    """A number that `torch.manual_seed` decides, as it decides PyG's draws."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def fanouts(num_neighbors: Any, graph: Graph) -> Any:
    if not isinstance(num_neighbors, NumNeighbors | Mapping):
        return num_neighbors
    if not isinstance(num_neighbors, NumNeighbors):
        num_neighbors = NumNeighbors(dict(num_neighbors))
    return num_neighbors.get_values(None if None in graph._edges else list(graph._edges))
