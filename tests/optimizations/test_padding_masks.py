"""However a script says what is padding, it is cut, and the printed edit trains alike."""

import runpy
import textwrap
from functools import partial

import pytest
import torch

from tests.support.waste import same_as_alone, trained

SCRIPT = """
import numpy, random, torch, types
from torch import nn

WIDTH, losses = 24, []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 8), nn.Linear(8, 3)
        self.words.weight.data.abs_()

    def attend(self, ids, mask):
        x = self.words(ids)[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x, mask)[:, 0])

    def forward(self, {parameters}):
        return {result}


model, causal = Model().to(DEVICE), torch.ones(WIDTH, WIDTH, device=DEVICE).tril().bool()
optimizer = torch.optim.SGD(model.parameters(), 0.02)
for number in range(12):
    n = torch.randint(3, 9, (4,))
    tokens = torch.arange(WIDTH) < n[:, None]
    ids = torch.randint(2, 30, tokens.shape).where(tokens, 1).to(DEVICE)
    n, tokens = n.to(DEVICE), tokens.to(DEVICE)
    {prepare}
    out = model({parameters})
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
OWN_MASK = "self.attend(ids, (ids != 1)[:, None, None])"


def text(parameters, result, prepare="", loss="out.square().mean()"):
    return SCRIPT.format(parameters=parameters, result=result, prepare=prepare, loss=loss)


def with_mask(mask, made):
    return text("ids, mask", f"self.attend(ids, {mask})[:, 0]", f"mask = {made}")


KINDS = {
    "added": with_mask("mask[:, None, None]", "torch.where(tokens, 0.0, -torch.inf)"),
    "added for each head": with_mask("mask", "(~tokens)[:, None, None] * -1e4"),
    "one query": with_mask("mask[:, None]", "tokens[:, None]"),
    "square": with_mask("mask[:, None]", "tokens[:, None] & causal"),
    "square, inverted": with_mask("~mask", "~(tokens[:, None] & causal)[:, None]"),
    "made by the model": text("ids", f"{OWN_MASK}[:, 0]"),
    "made by the model, on the left": text("ids", f"{OWN_MASK}[:, -1]", "ids = ids.flip(1)"),
    "a masked maximum": text("ids", f"{OWN_MASK}.where(ids[..., None] != 1, -1e9).amax(1)"),
    "columns first": text(
        "ids, tokens", "self.attend(ids.T, tokens[:, None, None])[:, 0]", "ids = ids.T"
    ),
    "longer labels": text(
        "ids, tokens, labels",
        "self.attend(ids, tokens[:, None, None])[:, 0] * (labels != -100).sum(1, True) / 9",
        "labels = torch.where(torch.arange(WIDTH, device=DEVICE) < 11 - n[:, None], 1, -100)",
    ),
    "two texts": text(
        "ids, other",
        f"{OWN_MASK}[:, 0] * {OWN_MASK.replace('ids', 'other')}[:, 0]",
        "other = torch.where(torch.arange(WIDTH, device=DEVICE) < 11 - n[:, None], 5, 1)",
    ),
}
LENGTHS = text(
    "ids, n",
    "self.attend(ids, torch.arange(ids.shape[1], device=DEVICE) < n[:, None, None, None])[:, 0]",
    "n[0] += 5 * (number == 9)",
)
TAGS = text(
    "ids",
    OWN_MASK,
    "tags = (ids % 3).where(tokens, -100)",
    "nn.functional.cross_entropy(out.mT, tags)",
)
CAUSAL = text("ids, causal", "self.attend(ids, causal)[:, 2]")


def script(folder, code, device="cpu"):
    (path := folder / f"script{hash(code)}.py").write_text(code)
    found = runpy.run_path(str(path), {"DEVICE": device})
    return found["losses"], found["model"].state_dict()


@pytest.mark.parametrize("code", [*KINDS.values(), LENGTHS, CAUSAL], ids=[*KINDS, "n", "causal"])
def test_a_real_run_cuts_it(code, device, tmp_path, widths):
    run = partial(script, tmp_path, code, device)
    assert not same_as_alone(tmp_path, run, "trim_padding").off
    assert sum(width < 14 for width in widths) >= 12


@pytest.mark.parametrize(
    ("weight", "made"),
    [
        ("aux", "torch.tensor(float(number > 6))"),
        ("aux[:, None].to(DEVICE)", "torch.full((4,), float(number > 6))"),
        ("(aux.item() > 6)", "torch.tensor(number)"),
        ("(aux == 1)[:, None]", "torch.tensor([0, 0, 0, number == 9]).long()"),
        ("float(aux)", "numpy.float32(number > 8)"),
        ("aux.weight", "types.SimpleNamespace(weight=float(number > 8))"),
        ("(random.random() < 0.4)", "None"),
        ("(1 if (aux == 7).any() else 0)", "torch.full((4,), number)"),
    ],
)
def test_a_term_that_reads_the_padding_only_at_times_changes_nothing(weight, made, tmp_path):
    result = f"{OWN_MASK}[:, 0] + {weight} * {OWN_MASK}.mean(1)"
    run = partial(script, tmp_path, text("ids, aux", result, f"aux = {made}"))
    assert same_as_alone(tmp_path, run, "trim_padding").off


@pytest.mark.parametrize("code", [*KINDS.values(), TAGS], ids=[*KINDS, "tags"])
def test_the_pasted_edit_trains_the_same(code, tmp_path, widths):
    found = trained(tmp_path, partial(script, tmp_path, code), {}, "watch")
    lines, waste = code.splitlines(), found.waste["padding"]
    lines.insert(waste["place"][1] - 1, textwrap.indent(waste["code"], "    "))
    edited = trained(tmp_path, partial(script, tmp_path, "\n".join(lines)))
    torch.testing.assert_close(edited.value, found.value)
    assert widths[-1] < 9 < widths[0]


def test_the_edit_leaves_a_constant_whole_for_the_next_batch(tmp_path):
    waste = trained(tmp_path, partial(script, tmp_path, CAUSAL), {}, "watch").waste
    assert "causal =" not in waste["padding"]["code"]
    assert "give the model causal[used][:, used]" in waste["padding"]["code"]


@pytest.mark.parametrize(
    "ids",
    ["torch.randint(30, ids.shape)", "ids % 5 + 2; ids[:, 0], ids[:, -9:] = 0, 9"],
    ids=["full rows", "constant features"],
)
def test_ids_without_padding_are_not_named(ids, tmp_path):
    code = text("ids", f"{OWN_MASK}[:, 0]", f"ids = {ids}")
    assert "padding" not in trained(tmp_path, partial(script, tmp_path, code), {}, "watch").waste
