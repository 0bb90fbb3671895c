"""The common CIFAR-10 tutorial in plain PyTorch, on random pixels. Try `trainsweep watch` on it."""

import argparse

import torch
from PIL import Image
from torch import nn
from torchvision import transforms


class Images(torch.utils.data.Dataset):
    def __init__(self, count):
        self.pixels = torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8).numpy()
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50_000 if device == "cuda" else 2_000)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    loader = torch.utils.data.DataLoader(Images(options.samples), 64, shuffle=True, num_workers=4)
    features = [nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(32768, 256), nn.ReLU(), nn.Linear(256, 10)]
    model = nn.Sequential(*features, *head).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(options.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
