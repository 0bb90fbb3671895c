"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer

from trainsweep import suite
from trainsweep.cli.app import app
from trainsweep.plan.scenario import read_scenario
from trainsweep.plan.settings import AXES
from trainsweep.result.readings import COLUMNS

PAGES = [suite.ROOT / "README.md", *sorted((suite.ROOT / "docs").glob("*.md"))]


def examples(*languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    found = [code for page in PAGES for code in re.findall(pattern, page.read_text(), re.M | re.S)]
    assert found
    return found


def test_python_examples_run(tmp_path, monkeypatch, capsys):
    (workload,) = {code for code in examples("python") if "def workload" in code}
    assert len([line for line in workload.splitlines() if line]) <= 15
    (tmp_path / "mine.py").write_text(workload)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.chdir(suite.ROOT)
    for code in set(examples("python")) - {workload}:
        (tmp_path / "example.py").write_text(code)
        runpy.run_path(str(tmp_path / "example.py"))
        assert capsys.readouterr().out
    del sys.modules["mine"]


@pytest.mark.parametrize("text", examples("toml"), ids=lambda text: text.split()[-1])
def test_scenario_examples_read(tmp_path, monkeypatch, text):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))  # for a command's `python`
    (tmp_path / "s.toml").write_text(text)
    assert read_scenario(tmp_path / "s.toml").workloads


def test_shell_examples_are_valid_commands():
    commands = typer.main.get_command(app).commands
    lines = [line for code in examples("sh") for line in code.splitlines()]
    calls = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trainsweep ")
    ]
    assert len(calls) > 10
    for name, *arguments in calls:
        assert commands[name].make_context(name, arguments).command is commands[name]
    targets = {line.split()[1] for line in lines if line.startswith("make ")}
    assert targets <= set(re.findall(r"^([\w-]+):", (suite.ROOT / "Makefile").read_text(), re.M))


def test_every_command_option_setting_and_scenario_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands
    options = {
        option for c in commands.values() for p in c.params for option in p.opts if option[0] == "-"
    }
    names = [*(f"trainsweep {name}" for name in commands), *options, *AXES, *suite.scenarios()]
    assert [name for name in names if name not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_setting_and_each_column_has_its_row_in_the_manual():
    def first_cells(page):
        rows = re.findall(r"^\| ([^|]*) \|", (suite.ROOT / "docs" / page).read_text(), re.M)
        return set(re.findall(r"`(\w+)`", " ".join(rows)))

    assert set(AXES) - first_cells("scenarios.md") == set()
    assert set(COLUMNS) - first_cells("results.md") == set()
