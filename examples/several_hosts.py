"""Training with the feature rows divided among hosts. On each of two, with one disk in common:

torchrun --nnodes 2 --nproc-per-node gpu --rdzv-endpoint FIRST_HOST examples/several_hosts.py PATH
"""

import sys

import torch.distributed as dist
from common import build_store, join_torchrun
from node_classification import train

import featstore as fs

worker = join_torchrun()
if worker.rank == 0:
    build_store().save(sys.argv[1])
dist.barrier()

store = fs.open(sys.argv[1], partitioned=True)  # the one line that changes
accuracy = train(worker, store)
share = store["feat"].stored_bytes / store["feat"].nbytes
print(f"rank {worker.rank} holds {share:.0%} of the rows; accuracy {accuracy:.3f}")
dist.destroy_process_group()
