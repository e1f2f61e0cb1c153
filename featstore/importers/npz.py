"""Streams the arrays of an npz file. NumPy cannot map them, and would read each whole."""

import io
import os
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, cast

from zlib_ng import zlib_ng

from featstore.importers import arrays
from featstore.importers.arrays import Array, NotNumbers
from featstore.importers.workshop import Workshop

ZIP = b"PK\3\4"
_PIECE_BYTES = 1 << 18
_ERRORS: Any = zipfile.BadZipFile, zlib_ng.error, EOFError, NotImplementedError, struct.error


class _Member(io.RawIOBase):
    """A member's bytes, in order. zipfile's own reader takes more than twice as long."""

    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        self._file, self._member, self._done, self._crc = path.open("rb", 0), member, 0, 0
        if (
            member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            or member.flag_bits & 1
        ):
            raise NotImplementedError("it is encrypted, or compressed as NumPy never does")
        lengths = struct.unpack("<26x2H", os.pread(self._file.fileno(), 30, member.header_offset))
        self._file.seek(member.header_offset + 30 + sum(lengths))
        self._inflater = zlib_ng.decompressobj(-15) if member.compress_type else None

    def readinto(self, buffer: Any) -> int:
        """Fill all of the buffer."""
        rest, inflater = memoryview(buffer), self._inflater
        while rest:
            part = rest[:_PIECE_BYTES]
            if inflater is None:
                count = packed = self._file.readinto(part)
            else:
                given = inflater.unconsumed_tail or self._file.read(_PIECE_BYTES // 2)
                data = inflater.decompress(given, len(part))
                count, packed = len(data), 0 if inflater.eof else len(given)
                part[:count] = data
            if not (count or packed):
                raise EOFError("it ends early")
            self._crc, rest = zlib_ng.crc32(part[:count], self._crc), rest[count:]
            self._done += count
        if self._done == self._member.file_size and self._crc != self._member.CRC:
            raise zipfile.BadZipFile("its CRC is wrong")
        return len(buffer)

    def tell(self) -> int:
        return self._done

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def read(path: Path, shop: Workshop) -> dict[str, Array | NotNumbers]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                own.filename[:-4]: own
                for own in archive.infolist()
                if own.filename.endswith(".npy")
            }
        return {key: _array(path, own, f"{path}:{key}", shop) for key, own in members.items()}
    except _ERRORS as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


def _array(path: Path, member: zipfile.ZipInfo, name: str, shop: Workshop) -> Array | NotNumbers:
    with _Member(path, member) as head:
        try:
            shape, by_column, dtype = arrays.npy_header(
                cast(IO[bytes], head), name, member.file_size
            )
        except NotNumbers as error:
            return error
        offset = head.tell()
    stream: _Member | None = None

    def fill(start: int, buffer: memoryview) -> None:
        nonlocal stream
        try:
            if stream is None or stream.tell() > offset + start:
                stream = _Member(path, member)
            while gap := offset + start - stream.tell():
                stream.read(min(gap, _PIECE_BYTES))
            stream.readinto(buffer)
            if stream.tell() == member.file_size:
                stream.close()
        except _ERRORS as error:
            raise ValueError(f"{name} is damaged or cut short: {error}") from None

    stored = shape[::-1] if by_column else shape or (1,)
    array = arrays.of_bytes(
        name, stored, arrays.torch_type(dtype, name), fill, shop, not dtype.isnative
    )
    if not shape:
        return arrays.of_memory(array[:].reshape(()), name)
    return arrays.of_memory(array.whole().T, name) if by_column else array
