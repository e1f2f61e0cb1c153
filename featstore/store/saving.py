"""Saves a store so that a kill at any moment leaves the old one or the new one.

Arrays are named by their checksums and never changed. They are made durable first, then one rename
replaces the manifest, and only then do the files that it no longer names go.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from featstore.memory.descriptor import Descriptor
from featstore.memory.mapped import MappedFile, open_regular
from featstore.runtime import threads
from featstore.store import array_files, manifest
from featstore.store.array_files import HEADER_BYTES
from featstore.store.manifest import DATA, Manifest
from featstore.tensor.table import Table, layout

_UNFINISHED = re.compile(r"[0-9a-f]{16}\.tmp")


class Draft:
    """The next version of the store in a folder. As a context manager, it locks the folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser().resolve()
        self._data = self.folder / DATA
        self._mode, self._group = 0o666, -1
        self._named: dict[str, str] | None = {}  # by the manifest: each array's file; None: unknown

    def __enter__(self) -> "Draft":
        self._made = [own for own in (self.folder, *self.folder.parents) if not own.exists()]
        if not self._made and not self.folder.is_dir():
            raise FileExistsError(f"{self.folder} is a file, and a store is a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = Descriptor.open(os.open, self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(self._lock.fd)
            self._read_old()
            self._data.mkdir(exist_ok=True)
            self._sweep()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):
                self._read_old()  # which is ours, if the rename was reached
                self._sweep()
                if not (self.folder / manifest.NAME).exists():
                    for folder in (self._data, *self._made):
                        folder.rmdir()
        finally:
            with self._lock:
                _lock(self._lock.fd, fcntl.LOCK_UN)  # a forked child may share the descriptor
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"{error.strerror}: {self.folder} was not saved, and is as it was"
            raise OSError(error.errno, message) from None

    def _read_old(self) -> None:
        if self._data.is_symlink():
            raise ValueError(f"{self._data} is a symbolic link, which may leave the store's folder")
        self._named = {}
        if not os.listdir(self.folder):
            return
        try:
            old = manifest.parse(manifest.read_bytes(self.folder), self.folder)
            self._named = {label: own[field]["file"] for own, field, label in manifest.arrays(old)}
        except manifest.Unknown:
            raise
        except ValueError:
            if not self._data.is_dir():
                raise FileExistsError(
                    f"{self.folder} is not a store and is not empty, so it is left as it is; "
                    "choose another path"
                ) from None
            if not (self.folder / manifest.NAME).exists():
                return
            self._named = None  # its files may be all that the user has left
        status = os.stat(self.folder / manifest.NAME)
        self._mode, self._group = status.st_mode & 0o666, status.st_gid

    def _sweep(self) -> None:
        """Remove what a killed save has left, and the arrays of earlier versions."""
        kept = {Path(file).name for file in (self._named or {}).values()}
        for name in set(os.listdir(self._data)) - kept:
            finished = self._named is not None and manifest.FILE_NAME.fullmatch(name)
            if finished or _UNFINISHED.fullmatch(name):
                _remove(str(self._data / name))

    def new_file(self) -> tuple[Descriptor, str]:
        """It is open to nobody whom the old manifest shut out."""
        path = str(self._data / f"{secrets.token_hex(8)}.tmp")
        file = Descriptor.open(os.open, path, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._mode)
        if self._group >= 0:
            _restrict(file.fd, self._mode, self._group, exactly=True)
        return file, path

    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, label: str, storage: str | None = None
    ) -> Table:
        """A zeroed table in a file here, which `commit` need not copy."""
        file, path = self.new_file()
        try:  # its blocks now, or a full disk would give a bus error
            os.posix_fallocate(file.fd, 0, HEADER_BYTES + layout(shape, dtype, storage)[2])
        except BaseException:
            file.close()  # or the traceback would keep the disk full
            raise
        return self.adopt(file, path, shape, dtype, label, storage)

    def adopt(
        self,
        file: Descriptor,
        path: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        label: str,
        storage: str | None = None,
    ) -> Table:
        """Likewise, from a `new_file` that holds its rows behind room for the header."""
        mapped = MappedFile(file, path, None)
        weakref.finalize(mapped, _remove, path).atexit = False
        table = Table(mapped, HEADER_BYTES, shape, dtype, label, storage)
        os.pwrite(file.fd, array_files.header_of(table), 0)
        return table

    def start_writing(self, tables: Iterable[Table]) -> None:
        """Let the disk work on those that are files here, while we do something else."""
        regions = [table.open() for table in tables]
        files = [own for own in regions if isinstance(own, MappedFile) and own.checksum is None]

        def write() -> None:
            for file in files:
                array_files.start_writing(file.fd)

        if files:
            threads.start(threading.Thread(target=write, name="featstore-write"))

    def commit(self, contents: Manifest) -> None:
        """`contents` has tables where the manifest's arrays stand."""
        entries: dict[Table, dict[str, Any]] = {}
        self.start_writing(holder[field] for holder, field, _ in manifest.arrays(contents))
        for holder, field, label in manifest.arrays(contents):
            table = holder[field]
            holder[field] = entries[table] = entries.get(table) or self._put(table, label)
        text = manifest.dump(contents)
        _sync(self._data)
        file, path = self.new_file()
        with file:
            array_files.write_all(file.fd, text)
            os.fsync(file.fd)
        os.replace(path, self.folder / manifest.NAME)
        for folder in (self.folder, *(own.parent for own in self._made)):
            _sync(folder)

    def _put(self, table: Table, label: str) -> dict[str, Any]:
        stem = "_".join(re.findall("[A-Za-z0-9]+", label.removeprefix("the ").replace("'s ", " ")))[
            :80
        ]
        checksum = self._reuse(table, stem) or self._write(table, stem, label)
        return {
            "file": f"{DATA}/{stem}-{checksum}.npy",
            "dtype": array_files.name_of(table.dtype),
            "shape": [int(size) for size in table.shape],
            "storage": table.storage,
            "checksum": checksum,
        }

    def _reuse(self, table: Table, stem: str) -> str | None:
        """Keep or link a file that already has the table, and return its checksum."""
        region = table.open()
        if isinstance(region, MappedFile):
            if region.checksum is None:
                return None
            source = f"/proc/self/fd/{region.fd}"  # whatever has become of its name
            return self._link(source, stem, region.checksum)
        known = [str(path) for path in self._data.glob(f"{stem}-*.npy")]
        known += [table.origin] if table.origin else []
        checksum = array_files.checksum_of_table(table) if known else ""
        for path in known:
            with contextlib.suppress(OSError, ValueError):
                if path.endswith(f"-{checksum}.npy"):
                    with open_regular(path, table.label) as file:
                        if array_files.checksum_of_file(file.fd) == checksum:
                            return self._link(path, stem, checksum)
        return None

    def _link(self, source: str, stem: str, checksum: str) -> str | None:
        target, temporary = self._data / f"{stem}-{checksum}.npy", f"{secrets.token_hex(8)}.tmp"
        if target.exists() and os.path.samefile(source, target):
            return checksum
        status = os.stat(source)
        if self._group >= 0 and (
            status.st_mode & 0o066 & ~self._mode or status.st_gid != self._group
        ):
            return None  # a link would be open to more people than this store is
        try:  # with a folder's descriptor Python calls linkat, which follows /proc's link
            os.link(source, f"{DATA}/{temporary}", dst_dir_fd=self._lock.fd, follow_symlinks=True)
        except OSError:
            return None  # as on another file system
        os.replace(self._data / temporary, target)
        return checksum

    def _write(self, table: Table, stem: str, label: str) -> str:
        region = table.open()
        mapped = region if isinstance(region, MappedFile) else None
        if mapped and mapped.checksum is None:
            file, path = Descriptor.open(os.dup, mapped.fd), mapped.path
        else:
            file, path = self.new_file()
        with file:
            fd = file.fd
            if mapped and mapped.checksum is None:
                checksum = array_files.checksum_of_file(fd)
            else:
                checksum = array_files.write(fd, table)
            if mapped and mapped.checksum not in (None, checksum):
                raise array_files.mismatch(label, mapped.path)
            before = (self._named or {}).get(label)
            for other in (before and self.folder / before, table.origin, mapped and mapped.path):
                with contextlib.suppress(FileNotFoundError):
                    if other:
                        status = os.stat(other)
                        _restrict(fd, status.st_mode, status.st_gid, exactly=False)
            os.fsync(fd)
        os.replace(path, self._data / f"{stem}-{checksum}.npy")
        return checksum


def _restrict(fd: int, mode: int, group: int, exactly: bool) -> None:
    """Give a file another's group, and its permissions or fewer."""
    own = os.fstat(fd)
    mode &= 0o666 if exactly else own.st_mode & 0o666
    if own.st_gid != group:
        try:
            os.fchown(fd, -1, group)
        except PermissionError:  # our own group gets what everyone does
            mode = mode & 0o606 | (mode & 0o006) << 3
    with contextlib.suppress(PermissionError):  # a file system without permissions
        os.fchmod(fd, mode)


def _lock(fd: int, operation: int = fcntl.LOCK_EX) -> None:
    try:
        fcntl.flock(fd, operation)
    except OSError as error:  # some network file systems have no locks
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF):
            raise


def _sync(folder: Path) -> None:
    with Descriptor.open(os.open, folder, os.O_RDONLY | os.O_DIRECTORY) as opened:
        os.fsync(opened.fd)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
