"""What the benchmarks share: tables, ids, timing, and a record of the machine."""

import datetime
import gc
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from report import show as show

GIB = 1 << 30
WARM_UPS = 2
TRIALS = 12  # the most calls that featstore takes to choose among its plans for a large call


def device() -> str:
    """Where random numbers are drawn."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def free_memory() -> int:
    """The GPU's free memory as the driver sees it, once torch has given back its idle blocks."""
    if not torch.cuda.is_available():
        return 0
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def peak_of(action: Callable[[], Any], free_at_start: int) -> int:
    """GPU memory in use, as the driver sees it, before torch gives back what `action` needed."""
    torch.cuda.empty_cache()
    action()
    return free_at_start - torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def generator(seed: int) -> torch.Generator:
    return torch.Generator(device()).manual_seed(seed)


def fill(table: torch.Tensor) -> None:
    """Fill a table with seeded random floats."""
    numbers = generator(0)
    for part in table.split(max(1, (1 << 26) // table[0].numel())):
        part.copy_(torch.rand(part.shape, generator=numbers, device=device()).to(part.dtype))


def draw_ids(rows: int, count: int, repeat: int) -> torch.Tensor:
    """Fresh ids for each repeat, and the same ones for every library."""
    return torch.randint(rows, (count,), generator=torch.Generator().manual_seed(count + repeat))


def summarise(seconds: list[float], nbytes: int) -> dict[str, float]:
    low, median, high = statistics.quantiles(seconds, n=4)
    return {
        "ms": median * 1e3,
        "gb_s": nbytes / median / 1e9,
        "gb_s_low": nbytes / high / 1e9,
        "gb_s_high": nbytes / low / 1e9,
    }


def time_gather(
    gather: Callable[[torch.Tensor], torch.Tensor],
    table: Any,
    count: int,
    repeats: int,
    ids_on: str = "cuda",
    seed: int = 0,
) -> dict[str, float]:
    """As `time_batches`, on uniformly random ids."""
    batches = [draw_ids(len(table), count, seed + i).to(ids_on) for i in range(WARM_UPS + repeats)]
    return time_batches(gather, table, batches)


def time_batches(
    gather: Callable[[torch.Tensor], torch.Tensor],
    table: Any,
    batches: list[torch.Tensor],
    warm_ups: int = WARM_UPS,
) -> dict[str, float]:
    """Wall time from the call until its rows have arrived, and the cores that it kept busy."""
    seconds, cores, rows = time_calls(gather, batches, warm_ups)
    check_every_row(table, batches[-1], rows)
    return summarise(seconds, rows.nbytes) | {"cores": cores}


def time_calls(
    gather: Callable[[torch.Tensor], torch.Tensor],
    batches: list[torch.Tensor],
    warm_ups: int = WARM_UPS,
) -> tuple[list[float], float, torch.Tensor]:
    """The seconds of each call after the warm-ups, the cores kept busy, and the last result."""
    seconds, cpu_seconds = [], 0.0
    for repeat, ids in enumerate(batches):
        rows = None  # freed outside the timed part
        if repeat == warm_ups:
            cpu_seconds, loop_start = -time.process_time(), time.perf_counter()
        start = time.perf_counter()
        rows = gather(ids)
        if rows.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    cores = (cpu_seconds + time.process_time()) / (time.perf_counter() - loop_start)
    return seconds[warm_ups:], cores, rows


def check_every_row(table: Any, ids: torch.Tensor, rows: torch.Tensor) -> None:
    if not torch.equal(rows.cpu(), table[ids.cpu()]):
        raise AssertionError("a gather returned wrong rows")


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": models[0] if models else None,
        "cores": len(os.sched_getaffinity(0)),
        "torch": torch.__version__,
    }


def write_report(path: Path, report: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1))
