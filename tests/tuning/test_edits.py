"""A winner's settings as edits, in the words of the script's framework."""

from types import SimpleNamespace

import pytest

from trainsweep.tuning.edits import edit_lines

SCRIPT = """loader = DataLoader(data, batch_size=8,
                    num_workers=0)
optimizer = torch.optim.Adam(model.parameters())
arguments = TrainingArguments("out", bf16=False)
trainer = L.Trainer(max_epochs=3)
other = DataLoader(data, **options)
"""


@pytest.fixture
def edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "train.py").write_text(SCRIPT)

    def lines(frameworks, loader_line=1, **changes):
        places = {
            "loader": [[str(file), loader_line]],
            "model": [None],
            "optimizer": [[str(file), 3]],
        }
        seen = SimpleNamespace(
            files=[str(file)], frameworks=frameworks, places=places, uuids=[], evidence={}
        )
        return edit_lines(changes, seen)

    return lines


def test_plain_pytorch(edits):
    assert edits([], num_workers=4, fused_optimizer=True) == [
        "# train.py:1:",
        "DataLoader(data, batch_size=8, num_workers=4)",
        "# train.py:3:",
        "torch.optim.Adam(model.parameters(), fused=True)",
    ]


def test_a_call_whose_keywords_are_hidden_is_not_rewritten(edits):
    assert edits([], 6, num_workers=4) == ["# train.py:6: give DataLoader", "num_workers=4"]


def test_the_hugging_face_trainer(edits):
    assert edits(["transformers", "accelerate"], num_workers=4, amp="bf16") == [
        "# train.py:4:",
        "TrainingArguments('out', dataloader_num_workers=4, bf16=True)",
    ]


def test_lightning(edits):
    assert edits(["lightning"], amp="bf16") == [
        "# train.py:5:",
        "L.Trainer(max_epochs=3, precision='bf16-mixed')",
    ]
