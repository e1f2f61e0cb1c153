"""The memory and CPU limits that the kernel puts on this process, under cgroup v1 or v2."""

import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _counters(path: Path) -> dict[str, int]:
    fields = (line.split() for line in _read(path).splitlines())
    return {f[0].rstrip(":"): int(f[1]) for f in fields if len(f) > 1 and f[1].isdigit()}


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, as far as they are visible."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = ROOT / "sys/fs/cgroup" / controllers
            yield from (mount / part for part in (group, *group.parents))


def memory_available() -> tuple[int, str]:
    """Bytes that can still be allocated, and what sets that bound: the host or the cgroup."""
    kib = _counters(ROOT / "proc/meminfo").get("MemAvailable")
    bounds = [(2**63 if kib is None else kib * 1024, "the host")]
    for folder in _folders("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _number(folder / limit_file), _number(folder / usage_file)
            if limit is not None and usage is not None:
                stat = _counters(folder / "memory.stat")
                # Cached file pages count as used, yet the kernel drops them on demand.
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                bounds.append((max(0, limit - usage + cached), "this process's cgroup"))
    return min(bounds)


def cpu_quota() -> int | None:
    """How many cores' worth of time the cgroup allows; None for no limit."""
    quotas = []
    for folder in _folders("cpu"):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory, as near here as it counts."""
    for folder in _folders("memory"):
        for name in ("memory.events", "memory.oom_control"):
            if (count := _counters(folder / name).get("oom_kill")) is not None:
                return count
    return _counters(ROOT / "proc/vmstat").get("oom_kill", 0)
