"""The same training under torchrun: torchrun --nproc-per-node gpu examples/with_torchrun.py"""

import os

import torch
import torch.distributed as dist
from common import build_store
from node_classification import train

import featstore as fs

local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

store = fs.share(build_store() if local_rank == 0 else None)  # one copy for each host
accuracy = train(fs.Worker(dist.get_rank(), dist.get_world_size(), device), store)
if dist.get_rank() == 0:
    print(f"accuracy {accuracy:.3f}")
dist.destroy_process_group()
