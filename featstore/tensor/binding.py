"""Which device a view is on, and what becomes of that when the view travels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from featstore.runtime import devices
from featstore.runtime.messages import warn


class Binding(NamedTuple):
    """An immutable record of a view's device."""

    device: torch.device | None = None  # None: not chosen yet
    named: bool = False  # by the user; otherwise each worker chooses its own
    wanted: str | None = None  # the missing GPU that `device` stands in for

    @classmethod
    def to(cls, device: devices.DeviceLike | None) -> "Binding":
        parsed = None if device is None else devices.parse(device)
        if parsed is None or (parsed.type == "cuda" and parsed.index is None):
            return cls()
        return cls(parsed, named=True)

    def for_pickle(self) -> tuple[str | None, bool]:
        """Stored pickles hold this pair."""
        if self.device is None or (self.device.type == "cpu" and not (self.named or self.wanted)):
            return None, False
        return self.wanted or str(self.device), self.named

    def for_handle(self) -> tuple[str | None, bool]:
        return self.for_pickle() if self.named else (None, False)


def restore(records: Iterable[tuple[str | None, bool]]) -> list[Binding]:
    """Bind to the GPUs that this host has, with one warning for all that it lacks."""
    bindings, moves = [], {}
    for name, named in records:
        device = None if name is None else torch.device(name)
        if device is None or device.type == "cpu" or device.index < devices.gpu_count():
            bindings.append(Binding(device, named))
            continue
        count = devices.gpu_count()
        moves[name] = torch.device("cuda", device.index % count) if count else devices.CPU
        bindings.append(Binding(moves[name], named, name))
    if moves:
        told = ", ".join(f"{name} (using {device})" for name, device in moves.items())
        warn(f"this was pickled for a GPU that is not here: {told}. Choose another with u.to().")
    return bindings
