"""Zip archives, which npz and torch files are. `zipfile` reads them, and checks names and CRCs."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from isal import isal_zlib

_PIECE_BYTES = 1 << 18


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Around calls of `zipfile`, to say what is damaged."""
    try:
        yield
    except Exception as error:  # its own, a decompressor's, or that of a seek to a wrong place
        raise ValueError(f"{name} is damaged or cut short: {error}") from None


def opened(path: Path) -> zipfile.ZipFile:
    """No checksum covers the archive's directory, where damage could hide or rename a member."""
    with reading(path), contextlib.ExitStack() as unless_sound:
        archive = unless_sound.enter_context(zipfile.ZipFile(path))
        for member in archive.infolist():
            if b"PK\1\2" in member.comment + member.extra:
                raise zipfile.BadZipFile(f"the entry of {member.filename!r} covers the next")
            archive.open(member).close()
        unless_sound.pop_all()
        return archive


def stream_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """As `archive.open`, but ISA-L inflates the member, in half of zlib's time."""
    stream = archive.open(member)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        # zipfile has no option for this. Were the attribute renamed, only the speed would be lost.
        vars(stream)["_decompressor"] = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    return stream


def skip(stream: IO[bytes], count: int) -> None:
    """By reading, since a seek would turn off the check of the CRC at the member's end."""
    for start in range(0, count, _PIECE_BYTES):
        stream.read(min(_PIECE_BYTES, count - start))
