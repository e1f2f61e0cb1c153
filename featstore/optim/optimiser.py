"""What the optimisers have in common: torch's interface, over tables that all ranks share."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from featstore.distributed import groups, hosts
from featstore.distributed.share import share
from featstore.kernels.steps import Numbers
from featstore.nn.embedding import Embedding
from featstore.optim import gradients, update
from featstore.optim.mail import Mail
from featstore.runtime import forks
from featstore.tensor.table import Table


class _Member(NamedTuple):
    embedding: Embedding
    state: list[Table]
    mail: Mail | None  # None with one rank


def _ranks() -> int:
    return 1 if groups.is_alone("an optimiser") else dist.get_world_size()


class Optimiser(torch.optim.Optimizer):
    """With several ranks, making one and `step` are collective."""

    _STATE: ClassVar[tuple[str, ...]] = ()

    def __init__(self, embeddings: Iterable[Any], defaults: dict[str, Any]) -> None:
        self._members: dict[torch.Tensor, _Member] = {}
        self._size = _ranks()
        if isinstance(embeddings, Embedding) or not isinstance(embeddings, Iterable):
            raise TypeError(f"an optimiser takes a list of Embeddings, not {embeddings!r}")
        given = list(embeddings)
        grouped = all(isinstance(own, dict) for own in given)
        super().__init__(given if grouped else [{"params": given}], defaults)

    def _numbers(self, group: Mapping[str, Any], step: int) -> Numbers:
        """For the step with this number, from 1. Raise for a setting that is out of range."""
        raise NotImplementedError

    def _start(self, group: Mapping[str, Any]) -> float:
        """What the state is filled with."""
        return 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        with groups.together("making an optimiser", self._size > 1):
            embeddings = self._check_group(group)
            first = self._size == 1 or dist.get_rank() == 0
            states = [self._allocate(own, group) for own in embeddings] if first else None
        if self._size > 1:
            _check_shared([own.table._open() for own in embeddings])
            states = share(states)
        assert states is not None
        weights = [own.weight for own in embeddings]
        super().add_param_group(group | {"params": weights})
        for weight, embedding, state in zip(weights, embeddings, states, strict=True):
            self._members[weight] = _Member(embedding, state, Mail() if self._size > 1 else None)
            tensors = [own for table in state for own in table.tensor(table.open()).unbind(1)]
            self.state[weight] = {"step": 0, **dict(zip(self._STATE, tensors, strict=True))}
            embedding._optimisers.add(self)

    def _check_group(self, group: Mapping[str, Any]) -> list[Embedding]:
        given = group.get("params", ())
        embeddings = list(given) if isinstance(given, Iterable) else [given]
        for own in embeddings:
            if not isinstance(own, Embedding):
                raise TypeError(
                    f"this optimiser takes featstore.nn.Embedding modules, not a "
                    f"{type(own).__name__}; give parameters to one of torch's"
                )
        every = [*embeddings, *(member.embedding for member in self._members.values())]
        places = [own.weight.data_ptr() for own in every if own.table.nbytes]
        if len(set(places)) < len(places):
            raise ValueError("an optimiser has a table twice; use one Embedding in both places")
        for name in ("momentum", "weight_decay", "maximize", "amsgrad"):
            if group.get(name):
                raise NotImplementedError(f"`{name}` is not supported")
        self._numbers(group, 1), self._start(group)
        return embeddings

    def _allocate(self, embedding: Embedding, group: Mapping[str, Any]) -> list[Table]:
        """A table with each row's moments side by side, if there are any."""
        if not self._STATE:
            return []
        rows, *rest = embedding.table.shape
        label = f"the optimiser's state for {embedding.table._table.label}"
        table = Table.allocate((rows, len(self._STATE), *rest), torch.float32, label)
        if self._start(group):
            with forks.torch_ops():
                table.tensor(table.open()).fill_(self._start(group))
        return [table]

    def _each(self) -> Iterator[tuple[dict[str, Any], _Member, dict[str, Any]]]:
        for group in self.param_groups:
            for weight in group["params"]:
                yield group, self._members[weight], self.state[weight]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self._members.values():
            member.embedding.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients of all ranks, and drop them. On return every rank sees the result."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if _ranks() != self._size:
            raise RuntimeError(
                f"this optimiser was made for {self._size} rank(s), and there are now {_ranks()}; "
                "make it in each worker, after the process group"
            )
        for group, member, state in self._each():
            with torch.no_grad(), forks.torch_ops():
                self._step(group, member, state)
        return loss

    def _step(self, group: Mapping[str, Any], member: _Member, state: dict[str, Any]) -> None:
        embedding, mail = member.embedding, member.mail
        numbers = self._numbers(group, state["step"] + 1)
        numbers = numbers._replace(scale=1 / self._size if group["average"] else 1)
        tables, threads = [embedding.table._open(), *member.state], embedding.table.cpu_threads
        own = gradients.total(embedding._gradients)
        if mail is not None:
            terms = zlib.crc32(repr((numbers, state["step"], tables[0].shape)).encode())
            own = gradients.total(mail.exchange(own, terms, tables[0], embedding.table.device))
        if own is not None:
            update.apply(tables, own, numbers, threads)
            state["step"] += 1
        embedding.zero_grad()
        if mail is not None:
            mail.finish()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy the state into the shared tables. Every rank calls this, with the same values."""
        saved = state_dict["param_groups"]
        if [len(own["params"]) for own in saved] != [
            len(own["params"]) for own in self.param_groups
        ]:
            raise ValueError("the state has other groups, or other numbers of embeddings in them")
        states = [state_dict["state"].get(index, {}) for own in saved for index in own["params"]]
        for given, (_, member, _) in zip(states, self._each(), strict=True):
            for name in self._STATE:
                if (
                    found := getattr(given.get(name), "shape", None)
                ) != member.embedding.table.shape:
                    raise ValueError(
                        f"{type(self).__name__} needs {name!r} of {member.embedding.table.shape}, "
                        f"and the state has {found or 'none'}"
                    )
        for given, (_, _, state) in zip(states, self._each(), strict=True):
            state["step"] = int(given.get("step", 0))
            for name in self._STATE:
                with forks.torch_ops():
                    state[name].copy_(given[name])
        for group, own in zip(self.param_groups, saved, strict=True):
            group.update(own | {"params": group["params"]})

    def __reduce__(self) -> Any:
        raise TypeError(
            "an optimiser cannot be sent or pickled: make one in each worker, and save its "
            "state_dict()"
        )


def _check_shared(tables: list[Table]) -> None:
    """Collective."""
    everyone = groups.from_all((hosts.identity(), [hosts.bytes_of(table) for table in tables]))
    for rank, (host, places) in enumerate(everyone):
        if host != everyone[0][0]:
            raise ValueError(
                f"an Embedding is trained in one host's memory, and ranks 0 and {rank} are on two"
            )
        if places != everyone[0][1]:
            raise ValueError(
                f"ranks 0 and {rank} do not share their Embeddings' tables, which would drift "
                "apart. Put them in one store, and pass it to featstore.launch or featstore.share."
            )
