"""What the optimisers have in common: torch's interface, over tables that all ranks share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from featstore.distributed import groups, hosts
from featstore.distributed.share import share
from featstore.kernels.steps import Numbers
from featstore.nn.embedding import Embedding
from featstore.optim import gradients, mail, update
from featstore.optim.mail import Mail
from featstore.runtime import forks
from featstore.runtime.messages import warn
from featstore.tensor import trained
from featstore.tensor.table import Table

_MOST_SKIPS = 3  # in a row at one loss scale, before a warning


class _Member(NamedTuple):
    embedding: Embedding
    state: list[Table]
    mail: Mail | None  # None with one rank


def _ranks() -> int:
    return 1 if groups.is_alone("an optimiser") else dist.get_world_size()


class Optimiser(torch.optim.Optimizer):
    """With several ranks, making one and `step` are collective."""

    _STATE: ClassVar[tuple[str, ...]] = ()
    _step_supports_amp_scaling = True  # a GradScaler then sets `grad_scale`, and leaves it to us

    def __init__(self, embeddings: Iterable[Any], defaults: dict[str, Any]) -> None:
        self._members: dict[torch.Tensor, _Member] = {}
        self._size = _ranks()
        self._skips = 0.0, 0  # a loss scale, and the steps in a row that have overflowed at it
        if isinstance(embeddings, Embedding) or not isinstance(embeddings, Iterable):
            raise TypeError(f"an optimiser takes a list of Embeddings, not {embeddings!r}")
        if not (given := list(embeddings)):
            raise ValueError("an optimiser takes a list of Embeddings, and not their parameters()")
        grouped = all(isinstance(own, dict) for own in given)
        super().__init__(given if grouped else [{"params": given}], defaults)
        self.register_state_dict_post_hook(type(self)._add_moments)  # before the user's hooks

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
            states = (
                [self._allocate(own, group) for own in embeddings] if self._is_first() else None
            )
        if self._size > 1:
            _check_shared([own.table._open() for own in embeddings])
            states = share(states)
        assert states is not None
        weights = [own.weight for own in embeddings]
        super().add_param_group(group | {"params": weights})
        for weight, embedding, state in zip(weights, embeddings, states, strict=True):
            post = Mail(embedding.table._open()) if self._size > 1 else None
            self._members[weight] = _Member(embedding, state, post)
            self.state[weight] = {"step": 0}  # Lightning would move tensors in here to the GPU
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
        for one, other in itertools.combinations(every, 2):
            if trained.overlap(one.table._open(), other.table._open()):
                raise ValueError("an optimiser has a table twice; use one Embedding in both places")
        self._check_settings(group)
        return embeddings

    def _check_settings(self, group: Mapping[str, Any]) -> None:
        for name in ("momentum", "weight_decay", "maximize", "amsgrad"):
            if group.get(name):
                raise NotImplementedError(f"`{name}` is not supported")
        self._numbers(group, 1)
        self._start(group)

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
            member.embedding._gradients.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients of all ranks, and drop them. On return every rank sees the result."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if _ranks() != self._size:
            raise RuntimeError(
                f"this optimiser was made for {self._size} rank(s), and there are now {_ranks()}; "
                "make it in each worker, after the process group"
            )
        with torch.no_grad(), forks.torch_ops():
            with mail.telling_others(self._size > 1):
                scale = self._loss_scale()
                work = [
                    (member, state, self._plan(group, state, scale))
                    for group, member, state in self._each()
                ]
            if scale is not None and self._has_overflowed():
                self._skip(scale)
                return loss
            self._skips = 0.0, 0
            for member, state, numbers in work:
                self._step(member, state, numbers)
        return loss

    def _loss_scale(self) -> float | None:
        """Under ``scaler.step(optimiser)``."""
        if not hasattr(self, "found_inf"):
            return None
        if (scale := vars(self).get("grad_scale")) is None:
            raise RuntimeError(
                "unscale_ cannot reach an Embedding: call only scaler.step(optimiser)"
            )
        return float(scale)

    def _has_overflowed(self) -> bool:
        parts = [part for member in self._members.values() for part in member.embedding._gradients]
        found = not all(values.isfinite().all() for _, values in parts)
        return mail.anywhere(found) if self._size > 1 else found

    def _skip(self, scale: float) -> None:
        self.zero_grad()
        self._skips = scale, 1 + self._skips[1] * (scale >= self._skips[0])
        if self._skips[1] == _MOST_SKIPS:
            warn(
                "an Embedding does not learn: its gradients keep overflowing at the loss scale "
                f"{scale:g}, which a GradScaler lowers only for torch's parameters. Give the "
                "scaler a lower init_scale, or use bfloat16."
            )

    def _plan(
        self, group: Mapping[str, Any], state: Mapping[str, Any], scale: float | None
    ) -> Numbers:
        divisor = (scale or 1) * (self._size if group["average"] else 1)
        return self._numbers(group, state["step"] + 1)._replace(scale=1 / divisor)

    def _step(self, member: _Member, state: dict[str, Any], numbers: Numbers) -> None:
        embedding, post = member.embedding, member.mail
        with mail.telling_others(post is not None):
            tables = [embedding.table._open(), *member.state]
            own = gradients.total(embedding._gradients)
            if post is not None:
                post.post(own)
        parts = post.collect((numbers, state["step"])) if post else []
        with mail.telling_others(post is not None):
            if post is not None:
                own = gradients.total(post.bring(parts, embedding.table.device))
            if own is not None:
                update.apply(tables, own, numbers, embedding.table.cpu_threads)
                state["step"] += 1
            embedding._gradients.clear()
        if post is not None:
            post.finish()

    def _moments(self, member: _Member) -> dict[str, torch.Tensor]:
        tensors = [own for table in member.state for own in table.tensor(table.open()).unbind(1)]
        return dict(zip(self._STATE, tensors, strict=True))

    def _add_moments(self: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The tensors of a state dict are the shared tables themselves."""
        states = [state | self._moments(member) for _, member, state in self._each()]
        return state_dict | {"state": dict(enumerate(states))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Rank 0 copies the state into the shared tables."""
        with groups.together("load_state_dict", self._size > 1):
            state_dict = dict(state_dict)
            for before in self._optimizer_load_state_dict_pre_hooks.values():
                state_dict = before(self, state_dict) or state_dict
            states = self._check_state(state_dict)
        with groups.together("load_state_dict", self._size > 1), forks.torch_ops():
            for given, (_, member, state) in zip(states, self._each(), strict=True):
                state["step"] = int(given.get("step", 0))
                for name, own in self._moments(member).items() if self._is_first() else ():
                    own.copy_(given[name])
        for group, own in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(own | {"params": group["params"]})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _check_state(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        saved = state_dict["param_groups"]
        theirs, ours = ([len(own["params"]) for own in each] for each in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError("the state has other groups, or other numbers of embeddings in them")
        states = [state_dict["state"].get(index, {}) for own in saved for index in own["params"]]
        for given, (_, member, _) in zip(states, self._each(), strict=True):
            found = {k: tuple(v.shape) for k, v in given.items() if k != "step" and v is not None}
            if found != (needed := dict.fromkeys(self._STATE, tuple(member.embedding.table.shape))):
                raise ValueError(
                    f"{type(self).__name__} needs the state {needed}, and was given {found}"
                )
        for group, own in zip(self.param_groups, saved, strict=True):
            self._check_settings(group | own)
        return states

    def _is_first(self) -> bool:
        return self._size == 1 or dist.get_rank() == 0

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
