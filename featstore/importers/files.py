"""Tells a file of arrays by its content, and reads it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from featstore.columns import dialect, sources, values
from featstore.columns.frames import Frame, Reading
from featstore.columns.text import Text
from featstore.importers import arrays, pickles
from featstore.importers.arrays import Array
from featstore.importers.workshop import Workshop
from featstore.tensor.unified import UnifiedTensor

_PART = re.compile(r"(.*)_part_(\d+)_of_(\d+)")


def contents(path: Path, shop: Workshop, trusted: bool) -> Any:
    """What an npz, safetensors or torch file holds; None for any other file."""
    if sources.starts_with(path, pickles.PICKLE) or pickles.is_torch_archive(path):
        return (
            arrays.of_safetensors(path, shop)
            if arrays.is_safetensors(path)
            else pickles.load(path, trusted)
        )
    if sources.starts_with(path, (arrays.ZIP, b"PK\5\6")):
        return arrays.of_npz(path, shop) or None
    return arrays.of_safetensors(path, shop) if arrays.is_safetensors(path) else None


def array_of(given: Any, name: str, shop: Workshop, raw: str | None, trusted: bool) -> Array | None:
    """The one array that a user names, or None for what may be a frame."""
    if not sources.is_path(given):
        is_list = isinstance(given, list | tuple | range) and not (
            given and sources.is_path(given[0])
        )
        is_array = is_list or isinstance(given, np.ndarray | torch.Tensor | UnifiedTensor)
        return _ranked(arrays.of_memory(given, name)) if is_array else None
    path, key = Path(given).expanduser(), None
    if parts := _parts(path):
        return _of_parts(parts, raw, shop)
    if not path.exists() and (inner := Path(str(path).rpartition(":")[0])).is_file():
        path, key = inner, str(path).rpartition(":")[2]
    if not path.is_file():
        return None
    if sources.starts_with(path, arrays.NPY):
        return _ranked(arrays.of_npy(path, shop))
    if (found := contents(path, shop, trusted)) is None:
        headerless = path.suffix in (".npy", ".bin", ".raw")
        return _of_parts([path], raw, shop) if headerless else None
    if isinstance(found, Mapping):
        key = key or (name if name in found else next(iter(found)) if len(found) == 1 else None)
        if key not in found:
            raise ValueError(f"{path} has the arrays {list(found)}; name one, as in {path}:NAME")
        shop.left_out += [f"{path}:{other}" for other in found if other != key]
        found = found[key]
    if isinstance(found, Exception):
        raise found
    return _ranked(found if isinstance(found, Array) else arrays.of_memory(found, str(path)))


def _ranked(array: Array) -> Array:
    if not array.shape:
        raise ValueError(f"{array.name} is a single number, and has no rows")
    return array


def _parts(path: Path) -> list[Path]:
    """WholeGraph's files, from their prefix or any one of them."""
    named = _PART.fullmatch(path.name)
    if (path.exists() and not named) or not path.parent.is_dir():
        return []
    prefix = named[1] if named else path.name
    found = [own for other in path.parent.iterdir() if (own := _PART.fullmatch(other.name))]
    counts = {
        int(own[3]) for own in found if own[1] == prefix and (not named or own[3] == named[3])
    }
    if len(counts) > 1:
        raise ValueError(f"{path} has been saved in {sorted(counts)} parts; name a file of one set")
    parts = []
    for count in counts:
        for index in range(count):
            parts.append(path.with_name(f"{prefix}_part_{index}_of_{count}"))
            if not parts[-1].is_file():
                raise FileNotFoundError(f"the part {parts[-1]} is missing")
    return parts


def _of_parts(paths: list[Path], raw: str | None, shop: Workshop) -> Array:
    name, _, width = (raw or "").partition(":")
    dtype = vars(torch).get(name)
    if not (isinstance(dtype, torch.dtype) and width.isdecimal() and int(width)):
        raise ValueError(
            f"{paths[0]} has raw rows with no header. Give their type and width, as in "
            "--raw float32:128."
        )
    return arrays.of_raw(paths, dtype, (int(width),), shop)


def frame_of(given: Any, name: str, shop: Workshop, wanted: list[str]) -> Frame:
    """As `sources.frame_of`. A stream can be read only once, so it goes to a file first."""
    if not hasattr(given, "__arrow_c_stream__") or hasattr(given, "__len__"):
        return sources.frame_of(given, name, shop.reading, wanted)
    reader, (fd, path) = pa.RecordBatchReader.from_stream(given), shop.draft.new_file()
    plain = pa.schema(
        [
            own.with_type(own.type.value_type) if pa.types.is_dictionary(own.type) else own
            for own in reader.schema
        ]
    )
    with open(fd, "wb") as file, pa.ipc.new_file(file, plain) as writer:
        for batch in reader:
            writer.write_table(pa.table(batch).cast(plain))
    return sources.arrow_file(Path(path), name, shop.reading)


def matrix(path: Path, dtype: torch.dtype | None, shop: Workshop) -> Array:
    """Numbers between commas, with no header. Without a type, whole numbers give int64."""
    reading = Reading(shop.chunk_bytes, ",", False, ".", advance=shop.advance)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        frame = Text(path, reading)
    except dialect.NoRows:
        return arrays.of_memory(
            torch.empty(0, 2 if dtype == torch.int64 else 1, dtype=dtype), str(path)
        )
    if frame.notes:
        raise ValueError(f"{frame.notes[0]}, does not belong in this layout")
    exact, names = dtype == torch.int64, frame.names
    spool = shop.spool(str(path), dtype or torch.float64, (len(names),))
    with shop.step(path.name, path.stat().st_size):
        whole = dtype is None
        for chunk in frame.chunks(
            names, dict.fromkeys(names, pa.int64() if exact else pa.float64())
        ):
            if exact:
                rows = np.stack([values.integers(chunk, name) for name in names], 1)
            elif all(kind == pa.float64() for kind in chunk.table.schema.types):
                parts = [
                    own.to_tensor(null_to_nan=True).to_numpy() for own in chunk.table.to_batches()
                ]
                rows = np.concatenate(parts, dtype=str(dtype or torch.float64)[6:])
            else:
                rows = np.concatenate([values.numbers(chunk, name) for name in names], 1)
            whole = whole and bool((rows == np.round(rows)).all() and np.abs(rows).max() < 2**53)
            spool.add(rows)
    array = spool.array()
    if dtype is None:
        narrow = shop.spool(str(path), torch.int64 if whole else torch.float32, array.shape[1:])
        return narrow.extend(shop.slices(array)).array()
    return array
