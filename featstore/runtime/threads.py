"""Starts threads where Ctrl-C cannot reach."""

import _thread
import queue
import threading


def start(thread: threading.Thread) -> None:
    """As `thread.start()`. After Ctrl-C the thread may yet start, a moment later.

    `Thread.start` takes a lock in Python code. Interrupted there it keeps the lock, and the new
    thread waits for ever. Only the main thread is interrupted, so a bare one makes the call.
    """
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            thread.start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(run, ())
    if (failure := outcome.get()) is not None:
        raise failure
