"""The pytest plugin of `make sanitize-cpu`."""

import collections
import ctypes
import mmap
import weakref

import pytest

from featstore.kernels import native
from featstore.memory import segment
from featstore.memory.mapped import MappedFile
from featstore.runtime import placement
from featstore.store.array_files import HEADER_BYTES

THREADS = 4
NEED_A_GPU = {"fs_scratch_bytes", "fs_run_gather", "fs_ring_bytes", "fs_create_ring"}
_process, _calls = ctypes.CDLL(None), collections.Counter()


def _forbid(region, start, end):
    span = ctypes.c_size_t(region.address + start), ctypes.c_size_t(end - start)
    _process.__asan_poison_memory_region(*span)
    weakref.finalize(region, _process.__asan_unpoison_memory_region, *span)


def guard_tables():
    """ASan knows only malloc's bounds, and tables are mapped. So tell it what lies around them."""
    create, attach = segment.Segment.create, MappedFile.__init__

    def created(nbytes, purpose):
        made = create(nbytes, purpose)
        _forbid(made, nbytes, made.nbytes - segment.TRAILER_BYTES)
        return made

    def attached(self, *args):
        attach(self, *args)
        _forbid(self, 0, HEADER_BYTES)
        _forbid(self, self.nbytes, self.nbytes + -self.nbytes % mmap.PAGESIZE)

    segment.Segment.create, MappedFile.__init__ = staticmethod(created), attached


def _counted(name, function):
    def call(*args):
        _calls[name] += 1
        return function(*args)

    return call


def pytest_configure():
    placement._bound_share = THREADS  # however few cores there are
    if hasattr(_process, "__asan_init"):
        guard_tables()
    library = native.library()
    for name in native._ARGUMENTS:
        setattr(library, name, _counted(name, getattr(library, name)))


def pytest_sessionfinish(session, exitstatus):
    missed = native._ARGUMENTS.keys() - _calls.keys() - NEED_A_GPU
    if missed and not exitstatus:
        pytest.exit(f"no test called {sorted(missed)}", pytest.ExitCode.TESTS_FAILED)
