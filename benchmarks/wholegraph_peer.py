"""NVIDIA WholeGraph, set up for one GPU. It needs a process of its own: it sets torch's threads."""

import ctypes
import importlib.metadata
import importlib.util
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import torch


def version() -> str | None:
    if importlib.util.find_spec("pylibwholegraph") is None:
        return None
    return importlib.metadata.version(
        importlib.metadata.packages_distributions()["pylibwholegraph"][0]
    )


def run(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function(pylibwholegraph.torch, communicator, *args)`` in a process of its own."""
    return common.in_own_process(call, function, *args)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """As `run`, in this process."""
    module, communicator = start()
    try:
        return function(module, communicator, *args)
    finally:  # its host tables are System V segments, which would outlive the process
        module.finalize()


def start() -> tuple[Any, Any]:
    """The module and a communicator. End with the module's `finalize`."""
    for package, library in (("rapids_logger", "librapids_logger.so"), ("librmm", "librmm.so")):
        folder = Path(importlib.util.find_spec(package).origin).parent
        ctypes.CDLL(str(folder / "lib64" / library), ctypes.RTLD_GLOBAL)
    importlib.import_module("rmm")
    module = importlib.import_module("pylibwholegraph.torch")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NCCL_SOCKET_IFNAME="lo")
    threads = torch.get_num_threads()
    communicator, _ = module.init_torch_env_and_create_wm_comm(0, 1, 0, 1, wm_log_level="warn")
    torch.set_num_threads(threads)  # for the reference results; its gather runs on the GPU
    return module, communicator
