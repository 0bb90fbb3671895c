"""A training script as people write one. Its flags make it untidy in one way or another."""

import argparse
import itertools
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--epochs", type=int, default=10**6)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--read-seconds", type=float, default=0.0)
parser.add_argument("--each-epoch", default="", help="Python to run after each epoch")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_num_threads(1)


class Images(Dataset):
    def __init__(self, size):
        self.images = torch.randn(size, 3, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        time.sleep(options.read_seconds)
        return self.images[index], index


model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.1), nn.Flatten(), nn.Linear(144, 2))
optimizer = torch.optim.Adam(model.to(device).parameters())
context = "fork" if options.workers else None
train = DataLoader(
    Images(options.samples),
    options.batch,
    shuffle=True,
    num_workers=options.workers,
    multiprocessing_context=context,
)
validation = DataLoader(Images(20), 10)
steps = itertools.count(1)
for epoch in range(options.epochs):
    model.train()
    seen = []
    for images, keys in train:
        loss = nn.functional.cross_entropy(model(images.to(device)), (keys % 2).to(device))
        loss.backward()
        if next(steps) % options.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        seen += keys.tolist()
        time.sleep(0.002)
    model.eval()
    with torch.no_grad():
        total = sum(model(images.to(device)).sum().item() for images, _ in validation)
    print(epoch, seen)
    exec(options.each_epoch)
