"""What a view has read."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """One view's reads in this process.

    Attributes:
        rows: Rows asked for.
        cache_hits: Rows served from GPU memory.
        host_bytes: Bytes read from host memory.
        path: What served the latest read: ``"kernel"``, ``"kernel+threads"``, ``"staged"`` or
            ``"cpu"``. None before the first.
        paths: Rows served by each path.
    """

    rows: int = 0
    cache_hits: int = 0
    host_bytes: int = 0
    path: str | None = None
    paths: dict[str, int] = field(default_factory=dict)
