"""Commands that cannot be measured, and how a command is told from a scenario."""

import sys

import pytest
import typer

from tests.support.commands import call, spawn, words
from trainsweep.cli.after_dashes import command_of
from trainsweep.cli.app import app
from trainsweep.plan import commands
from trainsweep.process import confinement
from trainsweep.run.request import Request, resolve_scenario

STEPS = """
import torch
weight = torch.ones(2, requires_grad=True)
for _ in range(2): weight.sum().backward()
"""


@pytest.mark.parametrize(
    ("code", "sentence"),
    [
        ("print('loading'); 1 / 0", "ZeroDivisionError: division by zero"),
        ("import os; os.abort()", "ended by SIGABRT"),
        ("print(1)", "ended and never imported torch."),
        ("input('Overwrite? ')", "waits for input"),
        ("import time; time.sleep(600)", "sits idle"),
        ("while True: pass", "still runs after"),
        ("import sys; sys.exit(f'bad {sys.argv[1:]}')", "bad ['--api-key', '***']"),
        pytest.param("import torch", "took no training step", marks=pytest.mark.slow),
        pytest.param(STEPS, "ended too soon: after 2 steps", marks=pytest.mark.slow),
    ],
    ids=lambda text: text[:20],
)
def test_a_script_that_gives_no_figure_gets_a_sentence(tmp_path, code, sentence):
    (tmp_path / "train.py").write_text(code)
    limit = f"--setup-timeout={120 if 'torch' in code else 3}"
    command = sys.executable, "train.py", "--api-key", "hunter22"
    done = spawn("run", limit, "--", *command, cwd=tmp_path)
    assert (done.returncode, sentence in words(done.stderr)) == (2, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ("run -- no-such-program x", "there is no such program"),
        ("run --set args.size=1,2 -- sh x", "has no {size} to fill"),
        ("run --data . -- sh x", "finds its own data"),
        ("run --allow-write nowhere -- sh x", "no such file or folder"),
        ("tune small_cnn -- sh x", "and not both"),
        ("tune --set num_workers=2 -- sh x", "only args.NAME"),
        ("profile", "give a workload, or a command"),
        ("train --epochs 2 -- sh x", "only for a workload"),
        ("train --set accumulation_steps=2 -- sh x", "cannot be applied from outside"),
    ],
)
def test_wrong_options_are_refused_before_anything_runs(tmp_path, monkeypatch, arguments, sentence):
    monkeypatch.chdir(tmp_path)
    done = call(*arguments.split())
    assert (done.returncode, sentence in words(done.stderr)) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ("run -- smoke", ()),
        ("run -- mine.toml", ()),
        ("tune -- mine.py:build", ()),
        ("gate -- a.json b.json", ()),
        ("gate --against main -- mine.py", ()),
        ("run smoke -- python train.py --out x", ("python", "train.py", "--out", "x")),
        ("gate --against=main -- bash train.sh", ("bash", "train.sh")),
        ("profile -- train-my-model", ("train-my-model",)),
    ],
)
def test_what_follows_the_dashes_keeps_its_meaning(arguments, command):
    name, *rest = arguments.split()
    assert (
        command_of(typer.main.get_command(app).commands[name].make_context(name, rest)) == command
    )


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -u src/train.py --config other.py", "train"),
        ("python -m project.fit --config other.py", "fit"),
        ("torchrun --nproc-per-node 2 main.py", "main"),
        ("python -m torch.distributed.run main.py", "main"),
        ("bash scripts/go.sh", "go"),
        ("fit-model --fast", "fit-model"),
    ],
)
def test_a_commands_name_is_its_scripts_stem(command, name):
    assert commands.name_of(command.split()) == name


def test_only_named_braces_are_filled_and_each_stays_one_argument():
    settings = {"args.n": 64, "args.text": "a b; {n}", "args.on": True}
    command = ["--n={n}", "{text}", "{on}", '{"k": 1}', "{other}"]
    assert commands.filled(command, settings) == [
        "--n=64",
        "a b; {n}",
        "true",
        '{"k": 1}',
        "{other}",
    ]


def test_an_arguments_first_value_is_the_baselines():
    request = Request(command=["sh", "{a}", "{b}"], overrides=["args.a=4,8", "args.b=False"])
    assert resolve_scenario(request, "cpu").baseline == {"args.a": 4, "args.b": "False"}


def test_a_system_that_cannot_confine_says_so_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(confinement, "can_hold", lambda: False)
    assert call("run", "--", "sh", "-c", ":").stderr.startswith("warning: This system cannot keep")
