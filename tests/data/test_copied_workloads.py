"""A user can copy a built-in workload, edit it, and keep it working."""

import ast
import importlib
import json
import subprocess
import sys

import pytest

from trainsweep import inputs, suite

REVERSED = """
class Reversed:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index].flip(0)

    def __getattr__(self, name):
        return getattr(self.inner, name)
"""


@pytest.mark.parametrize("name", suite.workloads())
def test_a_built_in_workload_imports_only_public_names(name):
    for node in ast.walk(ast.parse(suite.workloads()[name].read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("trainsweep") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("trainsweep"):
            assert node.module in ("trainsweep", "trainsweep.inputs")
            public = importlib.import_module(node.module).__all__
            assert {alias.name for alias in node.names} <= set(public)


def test_every_public_input_is_in_the_manual():
    manual = (suite.ROOT / "docs" / "workloads.md").read_text()
    assert [name for name in inputs.__all__ if f"`{name}(" not in manual] == []


def test_edited_copies_run_from_another_folder_and_report_their_own_data(tmp_path):
    source = suite.workloads()["transformer"].read_text().replace("lr=6e-4", "lr=1e-3")
    wrapped = source.replace("dataset=train", "dataset=Reversed(train)") + REVERSED
    (tmp_path / "edited.py").write_text(source)
    (tmp_path / "wrapped.py").write_text(wrapped)
    (tmp_path / "s.toml").write_text(
        'workload = ["edited.py", "wrapped.py"]\nrepeats = 1\nmin_time = 0.05\n'
        "[baseline]\nargs = { layers = 1, heads = 1, context = 8 }\n"
    )
    command = ["-m", "trainsweep", "run", "s.toml", "--device", "cpu", "--out", "r.json"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    result = json.loads((tmp_path / "r.json").read_text())
    assert len(result["benchmarks"]) == 2
    edited, wrapped = (result["trainsweep"]["data"][name] for name in ("edited", "wrapped"))
    assert (edited["kind"], wrapped["kind"]) == ("generated", "workload")
    assert edited["fingerprint"] == inputs.load_text(None, 8)[0].source.fingerprint()
    assert wrapped["fingerprint"] not in (None, edited["fingerprint"])
