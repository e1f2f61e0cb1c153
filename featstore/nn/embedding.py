"""`Embedding`: a host table that learns."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from featstore.distributed.parts import Part
from featstore.runtime import forks
from featstore.runtime.messages import warn
from featstore.tensor import inputs, keys, trained
from featstore.tensor.unified import UnifiedTensor

_LOCAL = ("_gradients", "_optimisers", "_warned")  # left out of pickles


class Embedding(torch.nn.Module):
    """Looks up rows of a float32 table in host memory, which `featstore.optim` trains in place.

    The table is no parameter, so torch's optimisers and DDP pass over it. It is the ``weight`` in
    `state_dict`. `to` sets where rows arrive and as which type, and never changes the table.

    Args:
        table: A view, with the starting values; or a tensor, which is wrapped where it lies.
            Several workers need the same table, as from one store.

    Example:
        >>> embedding = Embedding(FeatureStore().add("author", torch.zeros(100, 8)))
        >>> optimiser = fs.optim.SGD([embedding], lr=0.5)
        >>> embedding(torch.tensor([3, 3])).sum().backward()
        >>> optimiser.step()
        >>> embedding.weight[3, 0].item()
        -1.0
    """

    def __init__(self, table: UnifiedTensor | inputs.Data) -> None:
        super().__init__()
        view = table if isinstance(table, UnifiedTensor) else UnifiedTensor(table)
        _check(view)
        self._view = UnifiedTensor._of(view._open(), view._binding, view.cpu_threads)  # uncached
        self._learns, self._dtype = True, torch.float32
        self._start()

    def _start(self) -> None:
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []  # each after its rows' ids
        self._optimisers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._warned = False
        self._set_learning(self._learns)

    @property
    def table(self) -> UnifiedTensor:
        """An uncached view of the table. Its `cpu_threads` also limits an optimiser's threads."""
        return self._view

    @property
    def weight(self) -> torch.Tensor:
        """A CPU tensor over the table."""
        return self.table.host

    def forward(self, ids: Any) -> torch.Tensor:
        """The rows of ids of any shape, as they are now, on the table's device."""
        ids = keys.as_ids(self.table._open(), ids)
        if not (self._learns and torch.is_grad_enabled()):
            return self.table.gather(ids, dtype=self._dtype)
        anchor = torch.empty(0, device=self.table.device, requires_grad=True)
        return _Lookup.apply(anchor, self, ids)  # type: ignore[no-any-return,no-untyped-call]

    def requires_grad_(self, requires_grad: bool = True) -> "Embedding":
        """Freeze it, or let it learn again. Loaders accept the table while it is frozen."""
        self._set_learning(bool(requires_grad))
        return super().requires_grad_(requires_grad)

    def _set_learning(self, learns: bool) -> None:
        self._learns = learns
        trained.tables.pop(self, None)
        if learns:
            trained.tables[self] = self.table._table

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._gradients.clear()

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.table.shape))

    def _record(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._gradients and not self._optimisers:
            self._gradients.clear()
            if not self._warned:
                self._warned = True
                warn(
                    f"the Embedding over {self.table._table.label} has no optimiser, so it does "
                    "not learn. Give it one from featstore.optim, or call requires_grad_(False)."
                )
        self._gradients.append((ids, gradient))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = self.table.device
        moved = fn(torch.empty(0, dtype=self._dtype, device=device))
        self._dtype = moved.dtype
        if moved.device != device:
            self._view = self._view.to(moved.device)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name, shape = f"{prefix}weight", self.table.shape
        reports = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        unexpected_keys[:] = [key for key in unexpected_keys if key != name]
        if name not in state_dict:
            missing_keys.append(name)
        elif (found := getattr(state_dict[name], "shape", None)) != shape:
            error_msgs.append(f"size mismatch for {name}: it is {found}, and the table is {shape}")
        elif inputs.resolve(torch.as_tensor(state_dict[name])).data_ptr() != self.weight.data_ptr():
            self.table[:] = state_dict[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _LOCAL}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start()


def _check(view: UnifiedTensor) -> None:
    table = view._table
    if isinstance(table, Part):
        raise ValueError(f"an Embedding needs all its rows on this host, and {table.describe()}")
    if table.storage:
        raise ValueError(
            f"{table.label} is stored as {table.storage}, in which small steps would round to "
            "nothing; an Embedding needs plain float32"
        )
    if table.dtype != torch.float32:
        raise TypeError(f"an Embedding needs a float32 table, and {table.label} is {table.dtype}")
    table.require_writable("it cannot be trained")


class _Lookup(torch.autograd.Function):
    """`anchor` only makes autograd call `backward`."""

    @staticmethod
    def forward(
        context: Any, anchor: torch.Tensor, embedding: Embedding, ids: torch.Tensor
    ) -> torch.Tensor:
        rows = embedding.table.gather(ids, dtype=embedding._dtype)
        with forks.torch_ops():  # a copy, as the caller may use its tensor again
            context.ids = ids.view(-1).to(rows.device, torch.int64) % max(1, len(embedding.table))
        context.embedding = embedding
        return rows

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        width = context.embedding.table._table.row_bytes // 4
        # A copy, as autograd may make the same memory some parameter's `grad`.
        rows = gradient.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        context.embedding._record(context.ids, rows.view(len(context.ids), width))
        return None, None, None
