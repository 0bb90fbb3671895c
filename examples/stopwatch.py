"""A small CNN on generated images, which times its own epochs. Try `trainsweep tune` on it."""

import argparse
import time

import torch
from torch import nn


class Images(torch.utils.data.Dataset):
    """Noise in which one channel is brighter. That channel is the class."""

    def __init__(self, count):
        self.labels = torch.randint(3, (count,))
        self.pixels = torch.randint(192, (count, 3, 32, 32), dtype=torch.uint8)
        self.pixels[torch.arange(count), self.labels] += 16

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (self.pixels[index].float() / 255 - 0.5) / 0.25, self.labels[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=12_800)
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = torch.utils.data.DataLoader(Images(options.samples), 64, shuffle=True)
    features = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 8 * 8, 3)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(1, options.epochs + 1):
        began = time.perf_counter()
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        last = loss.item()  # waits for the GPU, so that the stopwatch counts all of its work
        rate = options.samples / (time.perf_counter() - began)
        print(f"epoch {epoch}: loss {last:.3f}, {rate:.0f} samples/s")


if __name__ == "__main__":
    main()
