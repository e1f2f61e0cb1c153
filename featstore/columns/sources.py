"""Makes a frame of whatever a user gives: paths, patterns, folders of parts, and data frames."""

import functools
import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from featstore.columns.frames import Batches, Frame, Parts, Reading
from featstore.columns.text import Text

_USUAL = Reading()


def is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def paths_of(given: Any) -> list[Path]:
    """The files of a path, a folder, a pattern or a list of those, in order of number."""
    if not is_path(given):
        return [path for own in given for path in paths_of(own)]
    path = Path(given).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        inside = (own.relative_to(path) for own in path.rglob("*") if own.is_file())
        found = [path / own for own in inside if not any(p[0] in "._" for p in own.parts)]
    elif path.exists():
        raise ValueError(
            f"{path} is not a regular file, which is needed as it is read several times"
        )
    else:
        found = [Path(own) for own in glob.glob(str(path)) if os.path.isfile(own)]
    if not found:
        raise FileNotFoundError(
            f"{path} has no files" if path.is_dir() else f"there is no file {path}"
        )
    return sorted(found, key=lambda own: re.sub(r"\d+", lambda n: n[0].zfill(20), str(own)))


def starts_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith(magic)


def frame_of(
    given: Any, name: str, reading: Reading = _USUAL, wanted: Collection[str] = ()
) -> Frame:
    """`name` is for data that has no path. `wanted` helps to recognise a header."""
    if is_path(given) or (isinstance(given, list | tuple) and given and all(map(is_path, given))):
        parts = [functools.partial(_file, path, reading, wanted) for path in paths_of(given)]
        return (
            parts[0]() if len(parts) == 1 else Parts(str(given) if is_path(given) else name, parts)
        )
    if not (
        isinstance(given, Mapping) or hasattr(given, "__arrow_c_stream__") or hasattr(given, "iloc")
    ):
        raise TypeError(f"{name} must be a path or a data frame, not {type(given).__name__}")
    try:
        table = pa.table(given)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"Arrow cannot read {name}: {'; '.join(map(str, error.args))}") from None
    return Batches(name, table.schema, lambda _: iter(table.to_batches()), reading)


def _file(path: Path, reading: Reading, wanted: Collection[str]) -> Frame:
    if starts_with(path, b"PK\3\4"):
        raise ValueError(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV")
    if not starts_with(path, (b"PAR1", b"ARROW1")):
        return Text(path, reading, wanted)
    try:
        return (
            _parquet(path, reading)
            if starts_with(path, b"PAR1")
            else arrow_file(path, str(path), reading)
        )
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


def arrow_file(path: Path, name: str, reading: Reading) -> Frame:
    file = pa.ipc.open_file(pa.memory_map(str(path)))
    return Batches(
        name, file.schema, lambda _: map(file.get_batch, range(file.num_record_batches)), reading
    )


def _parquet(path: Path, reading: Reading) -> Frame:
    def opened() -> Any:
        return parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        # In batches, as the offsets of a list column overflow at 2**31 values.
        with opened() as file:
            if (first := next(file.iter_batches(64, columns=names), None)) is not None:
                rows = reading.chunk_bytes * len(first) // max(1, first.nbytes)
                yield from file.iter_batches(max(1, min(rows, 1 << 20)), columns=names)

    with opened() as file:
        return Batches(str(path), file.schema_arrow, read, reading)
