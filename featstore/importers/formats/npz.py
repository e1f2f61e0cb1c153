"""Streams the arrays of an npz file. NumPy cannot map them, and would read each whole."""

import contextlib
import io
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np

from featstore.importers import arrays
from featstore.importers.arrays import Array, NotNumbers
from featstore.importers.formats import archives, npy, raw, sparse
from featstore.importers.formats.sparse import Sparse
from featstore.importers.workspace import Workspace

ZIP = b"PK\3\4"


def read(path: Path, work: Workspace) -> dict[str, Array | Sparse | NotNumbers]:
    """A matrix that SciPy's `save_npz` wrote is called ``adj``."""
    archive = work.open_files.enter_context(archives.opened(path))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    found: dict[str, Array | Sparse | NotNumbers] = {
        key: _array(archive, member, f"{path}:{key}", work) for key, member in members.items()
    }
    if "format" in found and "shape" in found and members["format"].file_size < 1024:
        with archives.reading(f"{path}:format"):
            layout = np.load(io.BytesIO(archive.read(members["format"]))).astype(str).item()
        parts = {key: array for key, array in found.items() if isinstance(array, Array)}
        matrix = sparse.from_scipy(layout, parts, str(path))
        # The values of coordinates are a table by edge, as those of any `row` and `col` are.
        return {"adj": matrix, "data": parts["data"]} if layout == "coo" else {"adj": matrix}
    return found


def _in_place(data: bytes) -> raw.Bytes:
    """Without a copy. It is marked as writable only because torch warns of any other array."""
    interface = np.frombuffer(data, np.uint8).__array_interface__
    interface["data"] = interface["data"][0], False
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=data))


class _Member:
    """A member's bytes from any offset. It is fastest in order."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> None:
        self._archive, self._member, self._name = archive, member, name
        self._stream: IO[bytes] | None = None

    def fetch(self, start: int, size: int) -> raw.Bytes:
        with archives.reading(self._name):
            if self._stream is None or self._stream.tell() > start:
                self.close()
                self._stream = archives.stream_of(self._archive, self._member)
            archives.skip(self._stream, start - self._stream.tell())
            if len(data := self._stream.read(size)) < size:
                raise EOFError("it ends early")
        return _in_place(data)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


def _array(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, work: Workspace
) -> Array | NotNumbers:
    with archives.reading(name), archive.open(member) as stream:
        start = stream.read(npy.MOST_HEADER_BYTES)
    try:
        shape, by_column, dtype, offset = npy.header(start, name, member.file_size)
    except NotNumbers as error:
        with archives.reading(name), archive.open(member) as stream:
            archives.skip(stream, member.file_size)  # or damage to its type would only leave it out
        return error
    source = work.open_files.enter_context(contextlib.closing(_Member(archive, member, name)))
    array = raw.of_bytes(
        name,
        shape[::-1] if by_column else shape or (1,),
        arrays.torch_type(dtype, name),
        lambda at, size: source.fetch(offset + at, size),
        work,
        swapped=not dtype.isnative,
    )
    if not shape:
        return arrays.of_memory(array[:].reshape(()), name)
    return arrays.of_memory(array.whole().T, name) if by_column else array
