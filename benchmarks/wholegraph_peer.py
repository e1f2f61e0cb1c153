"""NVIDIA WholeGraph, set up for one GPU. It needs a process of its own: it sets torch's threads."""

import ctypes
import importlib.metadata
import importlib.util
import os
import socket
from pathlib import Path
from typing import Any

import torch


def version() -> str | None:
    if importlib.util.find_spec("pylibwholegraph") is None:
        return None
    return importlib.metadata.version(
        importlib.metadata.packages_distributions()["pylibwholegraph"][0]
    )


def start() -> tuple[Any, Any]:
    """Return the ``pylibwholegraph.torch`` module and a communicator."""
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
