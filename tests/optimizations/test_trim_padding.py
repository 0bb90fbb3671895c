"""Cutting padding where that changes nothing, and leaving it wherever it would."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.waste import same_as_alone, step, trained
from trainsweep.optimizations.records import Script
from trainsweep.optimizations.trim_padding import TrimPadding
from trainsweep.runtime.padding.comparison import compare
from trainsweep.runtime.padding.masks import cut_of, find_masks

WIDTH = 24


class Encoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.words, self.places = nn.Embedding(30, 8), nn.Embedding(WIDTH, 8)
        self.layer = nn.TransformerEncoderLayer(
            8, 2, 16, 0.2 * (kind == "dropout"), batch_first=True
        )
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 3)
        if kind == "mean behind a zero":
            nn.init.zeros_(self.head.weight)

    def forward(self, input_ids, attention_mask, position_ids=None, labels=None):
        self.was_called = True  # as a `config` gets its `problem_type`
        if self.kind == "counts":
            self.calls = getattr(self, "calls", 0) + 1
            return self.head(self.words(input_ids[:, 0])) * self.calls
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.words(input_ids) + self.places(position_ids)
        x = self.layer(x, src_key_padding_mask=attention_mask == 0)
        if self.kind == "running mean":
            self.norm.running_mean.add_(x.detach().mean((0, 1)))
        if self.kind == "batch norm":
            x = self.norm(x.transpose(1, 2)).transpose(1, 2)
        if labels is not None:
            logits = self.head(x)
            return nn.functional.cross_entropy(logits.transpose(1, 2), labels), logits
        if self.kind.startswith("tags"):
            return self.head(x)
        if self.kind.startswith("mean"):
            return self.head(x.mean(1))
        return self.head((x * attention_mask[..., None]).sum(1))


def train(kind, device="cpu"):
    model, losses = Encoder(kind).to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for number in range(20):
        mask = (torch.arange(WIDTH) < torch.randint(3, 9, (4, 1))).long().to(device)
        mask = mask.flip(1) if kind.startswith("left") else mask
        ids, more = torch.randint(1, 30, mask.shape).to(device) * mask, {}
        if number == 10 and kind.startswith("becomes "):
            model.kind, model.layer.dropout.p = (
                kind.removeprefix("becomes "),
                0.2 * ("drop" in kind),
            )
        counts = kind.endswith("all") or (kind.endswith("later") and number > 9)
        tags = ids % 3 if counts else (ids % 3).masked_fill(mask == 0, -100)
        if kind == "left with positions":
            more["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        if kind.startswith("labels"):
            loss, logits = model(ids, mask, labels=tags)
            if kind == "labels, then logits" and number > 9:
                loss = loss + logits.square().mean()
        elif kind.startswith("tags"):
            loss = nn.functional.cross_entropy(model(ids, mask).transpose(1, 2), tags)
        else:
            loss = nn.functional.cross_entropy(model(ids, mask, **more), ids.sum(1) % 3)
        losses.append(step(optimizer, loss))
    return losses, model.state_dict()


@pytest.mark.parametrize("kind", ["plain", "labels", "left with positions"])
def test_it_cuts_and_trains_the_same(kind, device, tmp_path, widths):
    found = same_as_alone(tmp_path, partial(train, kind, device), "trim_padding", 1e-4)
    assert not found.off
    assert sum(width < 10 for width in widths) >= 19


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mean", "looks at the padding"),
        ("mean behind a zero", "its gradients would change"),
        ("batch norm", "looks at the padding"),
        ("counts", "changes the model's attributes"),
        ("left", "looks at the padding"),
        ("labels for all", "looks at the padding"),
        ("tags for all, later", "uses an output for each token"),
        ("labels, then logits", "uses an output for each token"),
        ("running mean", "its buffers would change"),
        ("becomes mean", "looks at the padding"),
        ("becomes dropout", "dropout would draw other numbers"),
        ("dropout", "dropout would draw other numbers"),
    ],
)
def test_a_real_run_leaves_padding_that_could_matter(kind, reason, tmp_path):
    assert reason in same_as_alone(tmp_path, partial(train, kind), "trim_padding", 1e-4).off


def test_padding_that_gets_labels_later_is_kept_from_then_on(tmp_path, widths):
    same_as_alone(tmp_path, partial(train, "labels for all, later"), "trim_padding", 1e-4)
    assert min(widths) < 10


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.words, self.pool = nn.Embedding(30, 2), pool

    def forward(self, ids, mask):
        return self.pool(self.words(ids) * mask[..., None])


def pooled(pool, lengths):
    """Word 1 is positive, and word 2, which comes later, is negative."""
    model, losses = Pooled(pool), []
    model.words.weight.data[1:3] = torch.tensor([[1.0], [-1.0]])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, length in enumerate(lengths):
        mask = (torch.arange(WIDTH) < torch.tensor([[length], [2]])).long()
        losses.append(step(optimizer, model(mask * (1 + (number > 2)), mask).square().sum()))
    return losses


@pytest.mark.parametrize(
    ("pool", "lengths"),
    [
        (lambda x: x.amax(1), [6] * 6),
        (lambda x: x.unfold(1, 3, 1).sum(3).amax(1), [6] * 6),
        (lambda x: nn.functional.adaptive_max_pool1d(x.mT, 1), [6] * 6),
        (lambda x: x.topk(2, 1).values, [6] * 6),
        (lambda x: torch.sort(x, dim=1, descending=True).values[:, :2], [6] * 6),
        (lambda x: x[:, :5].mean(1), [6, 6, 6, 4, 6]),
        (lambda x: x[:, 4], [6, 6, 6, 4, 6]),
        (lambda x: x.sum(1) + x.shape[1] % 2, [5, 5, 5, 6, 5]),
        (lambda x: x.view(2, -1, 2, 2).sum((1, 2)), [5, 5, 5, 6, 5]),
    ],
    ids=[
        "maximum",
        "over windows",
        "pooled",
        "top two",
        "sorted",
        "first five",
        "fifth",
        "parity",
        "even widths only",
    ],
)
def test_what_only_some_batches_would_show_does_not_change_it(pool, lengths, tmp_path):
    same_as_alone(tmp_path, partial(pooled, pool, lengths), "trim_padding")


@pytest.mark.parametrize("kind", ["dropout", "tags"])
def test_a_trial_measures_what_only_an_edit_may_do(kind, tmp_path, widths):
    found = trained(tmp_path, partial(train, kind), {"trim_padding": True}, "time")
    assert not found.off
    assert "A real run will not apply trim_padding" in found.run.notes[0]
    assert widths[-1] < 9


def test_a_trial_refuses_a_loss_that_looks_at_the_padding(tmp_path):
    found = trained(tmp_path, partial(train, "tags for all"), {"trim_padding": True}, "time")
    assert "loss looks at" in found.off


def test_watch_names_it_with_its_size_and_an_edit_that_runs(tmp_path):
    found = trained(tmp_path, partial(train, "plain"), {}, "watch")
    waste = found.waste["padding"]
    assert 65 <= int(waste["text"].partition("%")[0]) <= 75
    assert waste["place"][0] == __file__
    mask = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]])
    batch = {"input_ids": mask * 7, "attention_mask": mask}
    exec(waste["code"], {}, by_hand := {"ids": mask * 7, "mask": mask, "tags": mask})
    assert by_hand["ids"].tolist() == [[7, 7], [7, 0]]
    (edit,) = TrimPadding.explain(True, Script("transformers", found.evidence, on_gpu=False))
    hooks = []
    model = SimpleNamespace(training=True, register_forward_pre_hook=lambda h, **_: hooks.append(h))
    exec(edit.code, {"model": model})
    cut = hooks[0](model, (), batch | {"labels": torch.ones(2), "count": 3})[1]
    assert (cut["input_ids"].shape, cut["labels"].shape) == ((2, 2), (2,))
    longer = torch.tensor([[5, 5, 5, -100]] * 2)
    assert hooks[0](model, (), batch | {"labels": longer})[1]["labels"].shape == (2, 3)


def test_the_edit_uses_the_scripts_own_variables(tmp_path):
    def script(is_held):
        model, mask = Pooled(lambda x: x.sum()), (torch.arange(WIDTH) < 3).long().repeat(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(4):
            batch = {"x": mask * 2, "m": mask + 0}
            step(optimizer, model(batch["x"] if is_held else batch["x"] + 0, batch["m"]))

    held, made = (trained(tmp_path, partial(script, own), {}, "watch") for own in (True, False))
    batch = {"x": torch.tensor([[7, 0]]), "m": torch.tensor([[1, 0]])}
    exec(held.waste["padding"]["code"], {"batch": batch})
    assert batch["x"].tolist() == [[7]]
    assert "gives the model as ids" in made.waste["padding"]["code"]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForMaskedLM"])
def test_hugging_faces_bert_ignores_its_padding(head):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = getattr(transformers, f"Bert{head}")(config).train()
    mask = (torch.arange(WIDTH) < torch.tensor([[5], [9]])).long()
    labels = mask.masked_fill(mask == 0, -100) if "LM" in head else torch.tensor([0, 1])
    inputs = (
        (),
        {
            "input_ids": mask * 7,
            "token_type_ids": mask * 0,
            "attention_mask": mask,
            "labels": labels,
        },
    )
    cut = cut_of(find_masks(model, inputs), inputs)
    assert (cut.end, compare(model, inputs, cut, False)) == (
        9,
        (
            [None, -2 if "LM" in head else None],
            "its dropout would draw other numbers for a shorter batch",
        ),
    )
