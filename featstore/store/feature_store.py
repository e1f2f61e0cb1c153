"""`FeatureStore`: named tables in shared host memory."""

import copy
from collections.abc import Iterable, Iterator, MutableMapping
from multiprocessing import reduction
from typing import Any

import torch

from featstore.graph.graph import Graph
from featstore.runtime.messages import format_size
from featstore.tensor import binding, inputs, subclasses
from featstore.tensor import storage as compact
from featstore.tensor.binding import Binding
from featstore.tensor.table import Table
from featstore.tensor.unified import UnifiedTensor, check_threads

Key = str | tuple[str, str] | tuple[tuple[str, str, str], str]


def _check_key(key: object) -> None:
    names: tuple[object, ...] = (key,)
    if isinstance(key, tuple) and len(key) == 2:
        names = (*key[0], key[1]) if isinstance(key[0], tuple) and len(key[0]) == 3 else key
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(
            f"{key!r} is not a key. Use a name, (node_type, name) or "
            "((source_type, relation, destination_type), name), all non-empty strings."
        )


class FeatureStore(MutableMapping[Key, UnifiedTensor]):
    """A mapping from keys to tables that every worker on the host reads from one copy.

    A key is ``"feat"``, ``("paper", "feat")`` or ``(("author", "writes", "paper"), "weight")``.
    Through multiprocessing a store goes as a handle; `pickle` and `copy.deepcopy` take its values.

    Args:
        cpu_threads: What each new table's `UnifiedTensor.cpu_threads` starts as.

    Example:
        >>> with FeatureStore() as store:
        ...     store["feat"] = torch.eye(3)
        ...     store["feat"][1].tolist()
        [0.0, 1.0, 0.0]
    """

    def __init__(self, *, cpu_threads: int | None = None) -> None:
        self._cpu_threads = check_threads(cpu_threads)
        self._views: dict[Key, UnifiedTensor] | None = {}
        self._graph: Graph | None = None
        self._cards: Any = None  # what its loaders share; see loading/cards.py

    @property
    def graph(self) -> Graph | None:
        """The graph that loaders sample. It can be set, and travels with the store."""
        self._open()
        return self._graph

    @graph.setter
    def graph(self, graph: Graph | None) -> None:
        self._open()
        if graph is not None and not isinstance(graph, Graph):
            raise TypeError(
                f"store.graph must be a Graph, not {type(graph).__name__}; make one with "
                "Graph.from_edge_index"
            )
        self._graph = graph

    def add(
        self, key: Key, data: inputs.Data | UnifiedTensor, storage: str | None = None
    ) -> UnifiedTensor:
        """Copy `data` into shared memory, once, as ``store[key] = data`` does.

        Args:
            key: Its name.
            data: A tensor on any device, an array, or a view, whose storage type carries over.
            storage: ``"float16"``, ``"bfloat16"`` or ``"int8"`` to keep floats in fewer bytes, with
                some error. Reads still give `data`'s dtype.

        Example:
            >>> feat = FeatureStore().add("feat", torch.rand(100, 64), storage="int8")
            >>> feat.dtype, feat.nbytes // feat.stored_bytes
            (torch.float32, 4)
        """
        self._check_new(key)
        if not isinstance(data, UnifiedTensor):
            dtype = inputs.element_type(data)
            if compact.is_needed(storage, dtype):
                return self._put(key, compact.encode(data, dtype, repr(key), storage))
            return self._put(key, inputs.copy(data, repr(key)))
        if storage is None or storage == data.storage:
            return self._put(key, data._open().clone(repr(key)))
        storage = storage if compact.is_needed(storage, data.dtype) else None
        return self._put(key, compact.encode(data.to("cpu"), data.dtype, repr(key), storage))

    def empty(
        self, key: Key, shape: int | Iterable[int], dtype: torch.dtype = torch.float32
    ) -> UnifiedTensor:
        """Add a zeroed table to fill in place, so that a large one never exists twice.

        Example:
            >>> feat = FeatureStore().empty("feat", (1000, 16), torch.float16)
            >>> feat[:500] = torch.rand(500, 16)
        """
        self._check_new(key)
        return self._put(key, Table.allocate(shape, dtype, repr(key)))

    def close(self) -> None:
        """Wait for queued GPU work, and release this process's share of the tables.

        Their views raise from then on. Other processes, and tensors from `UnifiedTensor.host` or
        `UnifiedTensor.as_cuda`, keep the memory that they use.
        """
        if self._cards is not None:
            self._cards.close()
        views, self._views = self._views, None
        self._graph = self._cards = None
        for view in (views or {}).values():
            view._table.close()

    def __enter__(self) -> "FeatureStore":
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, key: Key) -> UnifiedTensor:
        views = self._open()
        if key not in views:
            raise KeyError(f"no table {key!r}; the store has {list(views) or 'none'}")
        return views[key]

    def __setitem__(self, key: Key, data: inputs.Data | UnifiedTensor) -> None:
        self.add(key, data)

    def __delitem__(self, key: Key) -> None:
        self[key]
        del self._open()[key]

    def setdefault(self, key: Key, default: Any = None) -> UnifiedTensor:
        return self[key] if key in self else self.add(key, default)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self._open())

    def __repr__(self) -> str:
        if self._views is None:
            return "FeatureStore(closed)"
        tables = (f"{key!r}: {tuple(u.shape)} {u.dtype}" for key, u in self._views.items())
        size = format_size(sum(view.stored_bytes for view in self._views.values()))
        graph = "" if self._graph is None else f", {self._graph}"
        return f"FeatureStore({{{', '.join(tables)}}}, {size}{graph})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(by_handle=False)

    def __copy__(self) -> "FeatureStore":
        return self._with([view._open().alias() for view in self.values()], self._graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FeatureStore":
        tables = [copy.deepcopy(view._open(), memo) for view in self.values()]
        return self._with(tables, copy.deepcopy(self._graph, memo))

    def _with(self, tables: list[Table], graph: Graph | None) -> "FeatureStore":
        store = FeatureStore(cpu_threads=self._cpu_threads)
        store.graph = graph
        for (key, view), table in zip(self.items(), tables, strict=True):
            store._open()[key] = UnifiedTensor._of(table, view._binding, view.cpu_threads)
        return store

    def _reduce(self, by_handle: bool) -> tuple[Any, ...]:
        record = Binding.for_handle if by_handle else Binding.for_pickle
        tables = [(key, u._open(), record(u._binding), u.cpu_threads) for key, u in self.items()]
        recipe = (
            _load,
            ({"tables": tables, "cpu_threads": self._cpu_threads, "graph": self._graph},),
        )
        return subclasses.keep(
            recipe, self, FeatureStore, ("_views", "_cpu_threads", "_graph", "_cards")
        )

    def __init_subclass__(cls) -> None:
        reduction.register(cls, _by_handle)

    def _open(self) -> dict[Key, UnifiedTensor]:
        if self._views is None:
            raise ValueError("the store is closed")
        return self._views

    def _check_new(self, key: Key) -> None:
        self._open()
        _check_key(key)

    def _put(self, key: Key, table: Table) -> UnifiedTensor:
        view = self._open()[key] = UnifiedTensor._of(table, Binding(), self._cpu_threads)
        return view


def _load(state: dict[str, Any]) -> FeatureStore:
    """Stored pickles name this function: keep its place, and every field that it reads."""
    store = FeatureStore(cpu_threads=state["cpu_threads"])
    store.graph = state.get("graph")
    bindings = binding.restore(device for _, _, device, _ in state["tables"])
    for (key, table, _, threads), bound in zip(state["tables"], bindings, strict=True):
        store._open()[key] = UnifiedTensor._of(table, bound, threads)
    return store


def _by_handle(store: FeatureStore) -> tuple[Any, ...]:
    return store._reduce(by_handle=True)


reduction.register(FeatureStore, _by_handle)
