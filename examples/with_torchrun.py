"""The same training under torchrun: torchrun --nproc-per-node gpu examples/with_torchrun.py"""

import os

import torch.distributed as dist
from common import build_store, join_torchrun
from node_classification import train

import featstore as fs

worker = join_torchrun()
store = fs.share(build_store() if os.environ["LOCAL_RANK"] == "0" else None)  # one for each host
accuracy = train(worker, store)
if worker.rank == 0:
    print(f"accuracy {accuracy:.3f}")
dist.destroy_process_group()
