"""Reads, checks and writes a store's manifest. docs/format.md specifies it."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash

from featstore.columns import transforms
from featstore.graph import csc, id_map, schemas, types
from featstore.graph.schemas import EDGE_TYPE, NODE_TYPE, TEXT
from featstore.memory.mapped import open_regular
from featstore.runtime.messages import format_size
from featstore.tensor.table import STORED_DTYPES, is_plain_type

NAME, DATA = "manifest.json", "featstore-data"
FORMAT, VERSION = "featstore", 1
MOST_BYTES = 64 << 20
FILE_NAME = re.compile(r"[A-Za-z0-9_]*-([0-9a-f]{32})\.npy")

Manifest = dict[str, Any]

_ARRAY = {
    "file": TEXT,
    "dtype": TEXT,
    "shape": [int],
    "storage": (None, *STORED_DTYPES),
    "checksum": re.compile("[0-9a-f]{32}"),
}
_RELATION = {"type": EDGE_TYPE, "reverse_of": EDGE_TYPE, **csc.schema(_ARRAY)}
_SCHEMA = {
    "version": VERSION,
    "tables": [{"type": (*NODE_TYPE, *EDGE_TYPE), "name": TEXT, "array": _ARRAY}],
    "graph": (None, {"nodes": [{"type": NODE_TYPE, "count": int}], "edges": [_RELATION]}),
    "ids": [{"type": NODE_TYPE, **id_map.schema(_ARRAY)}],
    "class_names": [{"type": NODE_TYPE, "names": [str]}],
    "transforms": (None, transforms.schema(_ARRAY)),
    "import": (None, {}),
    "checksum": TEXT,
}


def type_of(entry: dict[str, Any], field: str = "type") -> Any:
    return tuple(entry[field]) if isinstance(entry[field], list) else entry[field]


def key_of(entry: dict[str, Any]) -> Any:
    return entry["name"] if entry["type"] is None else (type_of(entry), entry["name"])


def arrays(manifest: Manifest) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Where each array stands, as a dict and its field, with the name that messages give it."""
    places = [(entry, "array", repr(key_of(entry))) for entry in manifest["tables"]]
    for entry in manifest["graph"]["edges"] if manifest["graph"] else ():
        for field, name in (
            ("indptr", "offsets"),
            ("indices", "sources"),
            ("edge_ids", "edge ids"),
        ):
            places.append((entry, field, f"the graph's {name}{types.of(type_of(entry))}"))
    maps = [(entry, types.of(entry["type"])) for entry in manifest["ids"]]
    if fitted := manifest["transforms"]:
        places += [(own, "values", f"the totals of {own['name']!r}") for own in fitted["numbers"]]
        places += [(own, "codes", f"the codes of {own['column']!r}") for own in fitted["groups"]]
        maps += [(own["ids"], f" of the column {own['column']!r}") for own in fitted["groups"]]
    for entry, owner in maps:
        places += [(entry, name, f"the id map's {name}{owner}") for name in ("values", "offsets")]
    return (place for place in places if place[0][place[1]] is not None)


def dtype_of(entry: dict[str, Any]) -> torch.dtype:
    dtype = vars(torch).get(entry["dtype"])
    if not is_plain_type(dtype):
        raise ValueError(f"has the type {entry['dtype']!r}, which torch {torch.__version__} lacks")
    return dtype


def _check_array(entry: dict[str, Any]) -> None:
    folder, _, name = entry["file"].partition("/")
    found = FILE_NAME.fullmatch(name)
    if folder != DATA or "/" in name:
        raise ValueError(f"has the path {entry['file']!r}, which leaves the folder {DATA}")
    if not found or found[1] != entry["checksum"]:
        raise ValueError(f"has the file {name!r}, whose name does not end with its checksum")
    dtype, shape = dtype_of(entry), entry["shape"]
    if not 0 < len(shape) <= 64 or math.prod(size or 1 for size in shape) >= 2**58:
        raise ValueError(f"cannot have the shape {str(shape)[:60]}")
    if entry["storage"] and entry["dtype"] not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"cannot store {dtype} as {entry['storage']}")


def checksum(manifest: Manifest) -> str:
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_128_hexdigest(
        json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()
    )


def dump(contents: Manifest) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    text = json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1, allow_nan=False) + "\n"
    if len(text) > MOST_BYTES:
        raise ValueError(_too_large("the manifest", len(text)))
    return text.encode()


def _too_large(what: object, size: int) -> str:
    return f"{what} has {format_size(size)}, and a manifest may have {format_size(MOST_BYTES)}"


class Unknown(ValueError):
    """A manifest is not damaged, and not ours to replace."""


def read_bytes(folder: Path) -> bytes:
    if not folder.is_dir():
        if not folder.exists():
            raise FileNotFoundError(f"there is no store at {folder}")
        raise ValueError(
            f"{folder} is a file, and a store is a folder; `featstore import` makes one"
        )
    if not os.path.lexists(folder / NAME):
        cause = "its first save did not finish" if (folder / DATA).exists() else f"it has no {NAME}"
        raise ValueError(f"{folder} is not a store: {cause}. `featstore import` makes one.")
    with open_regular(str(folder / NAME), "the manifest") as file:
        if (size := os.fstat(file.fd).st_size) > MOST_BYTES:
            raise ValueError(_too_large(folder / NAME, size))
        with open(file.fd, "rb", closefd=False) as reader:
            return reader.read(MOST_BYTES)


def parse(text: bytes, folder: Path, whole: bool = True) -> Manifest:
    """Unless it must be `whole`, a wrong checksum is no error, and is given as None."""
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"it is truncated, or not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Unknown(f"{folder} is not a store: its {NAME} is another program's")
    if type(version := manifest.get("version")) is int and version > VERSION:
        raise Unknown(
            f"{folder} has format version {version}, and this featstore reads up to {VERSION}; "
            "upgrade featstore"
        )
    label = ""
    try:
        schemas.check(manifest, _SCHEMA)
        for holder, field, label in arrays(manifest):  # noqa: B007
            _check_array(holder[field])
        label = ""
        if checksum(manifest) != manifest["checksum"]:
            if whole:
                raise ValueError("it does not have the checksum that it was saved with")
            manifest["checksum"] = None
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{label} {error}".strip()) from None
    return manifest


def damaged(folder: Path, cause: object) -> ValueError:
    return ValueError(f"{folder / NAME} is damaged: {cause}")
