"""Ctrl-C at each place where Python can raise it, after which the process carries on."""

import inspect
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import featstore as fs
from featstore.loading.background import Background
from featstore.memory import pins, stamps
from featstore.memory.region import Region
from featstore.runtime.driver import CudaError
from tests.memory.test_pins import Owner, StandIn
from tests.support import wait_until


@pytest.fixture
def everywhere(monkeypatch):
    """Calls an action again and again, interrupted at a new place in those files each time.

    It yields the error, whose frames stay alive until then, as in a notebook.
    """
    monkeypatch.setattr(sys, "unraisablehook", lambda report: None)  # of interrupted finalisers

    def repeat(action, *files, prepare=tuple):
        seen = set()

        def interrupt(frame, event, _):
            place = frame.f_code, frame.f_lasti, event
            wanted = event in ("call", "c_return") and any(f in place[0].co_filename for f in files)
            resumed = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
            if wanted and not resumed and place not in seen:
                seen.add(place)
                raise KeyboardInterrupt

        while True:
            count, arguments, errors = len(seen), prepare(), []
            try:
                sys.setprofile(interrupt)
                action(*arguments)
            except KeyboardInterrupt as error:
                errors.append(error)
            finally:
                sys.setprofile(None)
            if len(seen) == count:
                assert count > 3
                return
            yield errors

    return repeat


def test_caches_hear_of_whatever_a_write_has_changed(everywhere, device):
    tables, ids = [], torch.tensor([3, 70], device=device)

    def prepare():
        tables.append(fs.FeatureStore().empty("x", (100, 4)))
        return ids, torch.ones(2, 4, device=device)

    def write(key, rows):
        tables[-1][key] = rows

    for _ in everywhere(write, "scatter.py", "stamps.py", prepare=prepare):
        u = tables[-1]
        stamp = int(u._table.open().array(0, u._table.open().nbytes)[-8192:].view("i8")[0])
        assert stamp or not u[:].any()
        u[0] = 2
        assert stamps.of(u._table.open()).whole() != stamp
        tables.clear()


class Repeatable(StandIn):
    """Only after Ctrl-C may the registry undo a pin that is not there."""

    def unregister(self, device, address):
        try:
            super().unregister(device, address)
        except KeyError:
            raise CudaError("not registered") from None


def test_no_memory_is_freed_while_pinned_and_no_pin_is_left(everywhere, monkeypatch):
    driver, freed_while_pinned = Repeatable(), []
    monkeypatch.setattr(pins, "registry", pins.Registry(lambda: driver))

    class Memory(Owner):
        def __del__(self):
            freed_while_pinned.extend(driver.ranges)

    def pin_and_drop():
        memory = Memory()
        first, second = Region(100, 50, memory), Region(120, 50, memory)
        first.pin(0), second.pin(0)
        first.unpin()
        del first, second

    for errors in everywhere(pin_and_drop, "featstore/memory", "weakref.py", "test_pins.py"):
        errors.clear()
        assert not pins.registry._lock.locked()
        pins.registry.flush()
        assert not driver.ranges and not freed_while_pinned


def test_saving_and_opening_leak_nothing(everywhere, tmp_path, monkeypatch):
    def held():
        maps = Path("/proc/self/maps").read_text()
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return [(maps + "".join(links)).count(mark) for mark in (str(tmp_path), "memfd:featstore")]

    def save_and_open():
        store["x"][0] += 1
        store.save(tmp_path)
        fs.open(tmp_path, writable=True)

    monkeypatch.setattr(os, "fsync", int)  # which would take most of the time
    store = fs.FeatureStore()
    store["x"] = torch.zeros(3)
    before = held()
    files = "saving.py", "mapped.py", "segment.py", "memfd.py", "descriptor.py", "weakref.py"
    for errors in everywhere(save_and_open, *files):
        errors.clear()
        assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_a_start_leaves_no_thread_waiting(everywhere):
    before = set(threading.enumerate())
    files = "background.py", "threads.py", "threading.py"
    for _ in everywhere(Background.start, *files, prepare=lambda: [Background(tuple, tuple)]):
        wait_until(lambda: set(threading.enumerate()) <= before, 10)


def test_a_stop_that_has_begun_ends_the_thread_and_cleans_up(everywhere):
    made, cleaned = [], []

    def prepare():
        def produce():
            while len(made) % 2:  # every other one has ended by itself
                background.send(background.await_slot() or 1)

        made.append(background := Background(produce, lambda: cleaned.append(background)))
        background.start()
        background.receive(None)
        return (background,)

    for _ in everywhere(Background.stop, "background.py", prepare=prepare):
        if made[-1]._stopped:
            assert made[-1] in cleaned and made[-1]._thread not in threading.enumerate()
        made[-1].stop()


def test_leaving_a_loop_ends_its_thread(everywhere):
    store, before = fs.FeatureStore(), set(threading.enumerate())
    store["x"] = torch.zeros(3)

    def prepare():
        next(batches := fs.fetch(store, [fs.Batch([1])] * 30, features="x", device="cpu"))
        return (batches,)

    for _ in everywhere(lambda own: own.close(), "iteration.py", "background.py", prepare=prepare):
        wait_until(lambda: set(threading.enumerate()) <= before, 10)
