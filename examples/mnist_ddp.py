"""Trains a small network on several ranks that share one daemon, and survives being killed.

    torchrun --nproc-per-node 2 examples/mnist_ddp.py PATH

PATH is a database of 28x28 digits, such as Caffe's mnist_test_lmdb. Its last fifth is held out.
Run the same command again after an interruption: it ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch.distributed as dist
import torch.distributed.nn  # imported later, as the optimizer would, it keeps the group for good

import torch
from dataserver_client import Loader
from dataserver_client import transforms as T
from torch import nn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--checkpoint", type=Path, default=Path("mnist.pt"))
parser.add_argument("--save-every", type=int, default=50, help="steps")
args = parser.parse_args()

dist.init_process_group("gloo")
leads = dist.get_rank() == 0

# The loaders find their rank themselves, and the first to need a daemon starts it.
records = len(whole := Loader(args.path, world_size=1))
split = records * 4 // 5
normalize = T.Normalize([0.13], [0.31])
train = Loader(
    args.path,
    batch_size=32,
    shuffle=True,
    records=slice(split),
    transforms=[T.RandomCrop(28, padding=2), normalize],
    output="torch",
)
held_out = Loader(args.path, 250, records=slice(split, None), transforms=normalize, output="torch")

torch.manual_seed(0)
network = nn.Sequential(
    *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
)
optimizer = torch.optim.Adam(network.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train))
parts = {"network": network, "optimizer": optimizer, "scheduler": scheduler, "loader": train}

if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint).items():
        parts[name].load_state_dict(state)
    if leads:
        print(f"resuming after step {scheduler.last_epoch}", flush=True)
model = nn.parallel.DistributedDataParallel(network)

for _ in range(train.state_dict()["epoch"], args.epochs):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        scheduler.step()
        if leads and scheduler.last_epoch % args.save_every == 0:
            # One rank's loader state is that of all, on any number of ranks.
            partial = args.checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            os.replace(partial, args.checkpoint)
            print(f"saved step {scheduler.last_epoch} of {scheduler.total_steps}", flush=True)

counts = torch.zeros(2, dtype=torch.int64)
with torch.no_grad():
    for images, labels in held_out:
        counts += torch.tensor([(network(images).argmax(1) == labels).sum(), len(labels)])
dist.all_reduce(counts)
if leads:
    weights = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
    print(f"accuracy {counts[0] / counts[1]:.4f} on {counts[1]} held out")
    print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
del model  # so that gloo's threads end with the group; at Python's exit they can abort it
dist.barrier()
dist.destroy_process_group()
