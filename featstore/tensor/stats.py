"""What a view has read."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One view's reads in this process. Filling a cache and replaying a CUDA graph do not count.

    Attributes:
        rows: Rows asked for.
        cache_hits: Rows served from GPU memory.
        host_bytes: Bytes read from host memory.
        remote_bytes: Those of them that other hosts sent, for a partitioned table.
        bytes_saved: Bytes that the cache, compact storage and folding kept from being read.
        path: What served the latest read: ``"kernel"``, ``"kernel+threads"``, ``"staged"`` or
            ``"cpu"``. None before the first.
        paths: Rows served by each path.
        cached_rows: Rows that the cache holds.
        cache_bytes: GPU memory that the cache holds, its index included.
    """

    rows: int = 0
    cache_hits: int = 0
    host_bytes: int = 0
    remote_bytes: int = 0
    bytes_saved: int = 0
    path: str | None = None
    paths: dict[str, int] = field(default_factory=dict)
    cached_rows: int = 0
    cache_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of rows that came from the cache."""
        return self.cache_hits / self.rows if self.rows else 0.0
