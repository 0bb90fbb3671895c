"""A data set that depends on all that a script could change, and the changes."""

import functools
import itertools
import os
import random
import types
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset, default_collate

SIZE = 96
level, config = 0, types.SimpleNamespace(inner={"level": 0})


class Slotted:
    __slots__ = ("level",)


def helper(offset=0):
    return level + offset


def closure():
    hidden = 0

    def change(new):
        nonlocal hidden
        hidden = new

    return lambda: hidden, change


class Data(Dataset):
    level = 0

    def __init__(self, folder):
        global level
        level = config.inner["level"] = Data.level = 0
        helper.__defaults__ = (0,)
        os.environ["CHANGING_LEVEL"] = "0"
        self.folder, self.slotted, self.share, self.count = folder, Slotted(), 0.0, None
        self.frame = pd.DataFrame({"y": [0] * SIZE, "name": ["a"] * SIZE})
        self.rows, self.labels = [{"y": 0} for _ in range(SIZE)], [0] * SIZE
        self.tokens, self.order = [[0, 0] for _ in range(SIZE)], list(range(SIZE))
        self.array, self.tensor = np.zeros(SIZE), torch.zeros(SIZE)
        self.large = np.zeros((SIZE, 6000))
        self.get, self.change = closure()
        self.partial, self.own = functools.partial(max, [0]), None
        self.slotted.level = 0
        for number in range(SIZE):
            Path(folder, f"{number}.txt").write_text("0")
            Path(folder, f"{number}.extra").unlink(missing_ok=True)

    def __len__(self):
        return len(self.order)

    def __getitem__(self, place):
        n = self.order[place]
        with Path(self.folder, f"{n}.txt").open() as file:
            values = [n, int(file.read()), Path(self.folder, f"{n}.extra").exists()]
        values += [helper(), config.inner["level"], self.level, self.slotted.level, self.get()]
        values += [self.frame.y.iat[n], len(self.frame.name.iat[n]), self.rows[n]["y"]]
        values += [self.labels[n], self.tokens[n][1], self.array[n], self.tensor[n]]
        values += [self.large[n, 5], self.partial(), int(os.environ["CHANGING_LEVEL"])]
        values += [self.share > 0 and random.random() < self.share]
        values += [self.own is not None and self.own.random() < 0.02, self.counted()]
        return torch.tensor([float(value) for value in values])

    def counted(self):
        if self.count is not None:
            self.count += 1
        return self.count or 0


def other_collate(samples):
    return default_collate(samples) + 1


def set_global(value):
    global level
    level = value


def swap(items, n):
    items[n], items[n - 1] = items[n - 1], items[n]


# Each is given the data set, a row and a value that no earlier change had.
CHANGES = {
    "global": lambda d, n, v: set_global(v),
    "config": lambda d, n, v: config.inner.update(level=v),
    "class attribute": lambda d, n, v: setattr(Data, "level", v),
    "attribute": lambda d, n, v: setattr(d, "level", v),
    "slot": lambda d, n, v: setattr(d.slotted, "level", v),
    "closure": lambda d, n, v: d.change(v),
    "default": lambda d, n, v: setattr(helper, "__defaults__", (v,)),
    "partial": lambda d, n, v: d.partial.args[0].append(v),
    "variable": lambda d, n, v: os.environ.update(CHANGING_LEVEL=str(v)),
    "frame": lambda d, n, v: d.frame.loc.__setitem__((n, "y"), v),
    "text in a frame": lambda d, n, v: d.frame.loc.__setitem__((n, "name"), "a" * (v + 1)),
    "dict in a list": lambda d, n, v: d.rows[n].update(y=v),
    "list": lambda d, n, v: d.labels.__setitem__(n, v),
    "list in a list": lambda d, n, v: d.tokens[n].__setitem__(1, v),
    "order": lambda d, n, v: swap(d.order, n % len(d)),
    "array": lambda d, n, v: d.array.__setitem__(n, v),
    "large array": lambda d, n, v: d.large.__setitem__((n, 5), v),
    "tensor": lambda d, n, v: d.tensor.__setitem__(n, v),
    "tensor's data": lambda d, n, v: d.tensor.data.__setitem__(n, v),
    "tensor's array": lambda d, n, v: d.tensor.numpy().__setitem__(n, v),
    "file": lambda d, n, v: Path(d.folder, f"{n}.txt").write_text(str(v)),
    "new file": lambda d, n, v: Path(d.folder, f"{n}.extra").touch(),
    "fewer samples": lambda d, n, v: d.order.pop(),
    "late augmentation": lambda d, n, v: setattr(d, "share", 0.1),
    "own generator": lambda d, n, v: setattr(d, "own", np.random.default_rng(v)),
    "counter": lambda d, n, v: setattr(d, "count", 0),
}
AT_ONCE = ("global", "config", "class attribute", "attribute", "slot", "closure", "array", "tensor")
"""Those that are seen within an epoch, at the next batch."""


def plan(seed, epochs, names=tuple(CHANGES)):
    """For each epoch, its changes. The first is always the seed's own, so that each is tried."""
    rng, values = random.Random(seed), itertools.count(1)
    found = [[] for _ in range(epochs)]
    for name in [names[seed % len(names)], *rng.sample(names, 2 * (seed >= len(names)))]:
        found[rng.randrange(1, epochs)].append((CHANGES[name], rng.randrange(SIZE), next(values)))
    return found
