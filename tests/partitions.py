"""A store to partition, and what every rank checks of it, under any launcher."""

import json
import re
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

import featstore as fs
from featstore.distributed import hosts
from tests.graphs import assert_same_batches, plain_store

NODES, WIDTH = 2001, 1024
OPTIONS = {"fanouts": [4, 3], "batch_size": 32, "shuffle": True, "shard": "exact", "window": 3}
OPTIONS |= {"features": ["feat", "small"], "edge_features": ["weight"], "labels": "label"}


def save_store(folder):
    store, edges = plain_store(NODES, width=WIDTH)
    store.add("small", torch.randn(NODES, 3, 7), storage="int8")
    store["weight"] = torch.randn(edges.shape[1], 1).half()
    store.save(Path(folder, "store.fs"))
    return str(Path(folder, "store.fs"))


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def spoil_other_rows(path, host, count):
    """Overwrite the rows of 'feat' that a host has no business with."""
    tables = json.loads(Path(path, "manifest.json").read_text())["tables"]
    (name,) = [table["array"]["file"] for table in tables if table["name"] == "feat"]
    Path(path, name).chmod(0o600)
    with open(Path(path, name), "r+b") as file:
        for first, end in ((0, NODES * host // count), (NODES * (host + 1) // count, NODES)):
            file.seek(4096 + first * WIDTH * 4)
            file.write(b"\xff" * (end - first) * WIDTH * 4)
    return Path(path, name)


def check_rank(path):
    """Collective. Return this rank's host, and the number of hosts."""
    ranks, rank = hosts.ranks(), dist.get_rank()
    (host,) = [index for index, own in enumerate(ranks) if rank in own]
    own_path, first = f"{path}.{host}", ranks[host][0] == rank
    if first:
        file = spoil_other_rows(shutil.copytree(path, own_path), host, len(ranks))
    dist.barrier()
    before = bytes_read()
    store = fs.open(own_path, partitioned=True)
    read, whole = bytes_read() - before, fs.open(path)
    share = whole["feat"].nbytes / len(ranks) * first
    assert 0.99 * share <= read <= share + 0.1 * whole["feat"].nbytes
    assert not first or str(file) not in Path("/proc/self/maps").read_text()
    loaders = [fs.NeighborLoader(own, range(513), **OPTIONS) for own in (store, whole)]
    for _ in range(2):
        assert_same_batches(*loaders)
    return host, len(ranks)
