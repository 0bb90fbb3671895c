"""Real frameworks' scripts: `train` leaves them as they are, and the printed edits do the same."""

import importlib.util
import json
import re
import sys

import pytest

from tests.support.commands import spawn
from tests.support.frameworks import SCRIPTS
from tests.support.needs import require
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.tuning.edits import edit_lines

pytestmark = pytest.mark.slow
CHANGES = {"num_workers": 0, "fused_optimizer": True, "compile": True}
SETTINGS = '[baseline]\ndata_on = "device"\nchannels_last = true\nfused_optimizer = true'


def edited(text, edits):
    """The script after a user has followed the edits to the letter."""
    lines = text.split("\n")
    for title, *code in map(str.splitlines, re.split(r"\n(?=# )", "\n".join(edits))):
        at = int(re.search(r"train.py:(\d+)", title)[1]) - 1
        if title.startswith("# Before"):
            lines[at] = "\n".join([*code, lines[at]])
        else:
            lines[at] = f"{lines[at].partition(' = ')[0]} = {code[0]}"
    return "\n".join(lines)


def ending(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout[done.stdout.rindex('{"optimizer"') :].splitlines()[0])


@pytest.mark.parametrize("framework", SCRIPTS)
def test_train_and_the_printed_edits_keep_the_training(framework, tmp_path, monkeypatch):
    require(importlib.util.find_spec(framework), f"needs {framework}")
    monkeypatch.chdir(tmp_path)
    cpu, command = {"CUDA_VISIBLE_DEVICES": ""}, ["train.py", "3"]
    (script := tmp_path / "train.py").write_text(SCRIPTS[framework])
    (tmp_path / "s.toml").write_text(SETTINGS)
    plain = ending(spawn(*command, cwd=tmp_path, command=[sys.executable], **cpu))
    weights = pytest.approx(plain["weights"], abs=2e-3 if framework == "lightning" else 1e-5)

    done = spawn("train", "--settings=s.toml", "--", sys.executable, *command, cwd=tmp_path, **cpu)
    assert ending(done) == plain | {"fused": ending(done)["fused"], "weights": weights}
    assert "warning: " not in "".join(re.findall("trainsweep: .*", done.stderr))
    assert all(name in done.stderr for name in ("data_on", "channels_last", "fused_optimizer"))

    with Runner(Request(command=[sys.executable, "train.py", "1000"], device="cpu")) as runner:
        (target,) = runner.plan.targets.values()
    assert target.facts.baseline["batch_size"] == 8
    script.write_text(edited(SCRIPTS[framework], edit_lines(CHANGES, target.observed)))
    done = spawn(*command, cwd=tmp_path, command=[sys.executable], TORCHDYNAMO_DISABLE="1", **cpu)
    assert ending(done) == plain | {
        "workers": 0,
        "fused": True,
        "compiled": True,
        "weights": weights,
    }
