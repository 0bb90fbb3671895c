"""The package as a stranger installs it: outside the checkout, beside files of their own."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from trainsweep import suite
from trainsweep.plan.sources import fingerprint, hash_files

pytestmark = pytest.mark.slow
CLEAN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def run(*command, cwd=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False, env=CLEAN
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, suite.ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_one_package_and_no_pytest_plugin(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"trainsweep"}
        assert "trainsweep/py.typed" in archive.namelist()
        assert any(name.endswith("licenses/LICENSE") for name in archive.namelist())
        entry_points = next(
            name for name in archive.namelist() if name.endswith("entry_points.txt")
        )
        assert b"pytest11" not in archive.read(entry_points)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_in_a_folder_with_its_own_pytest_set_up(wheel, tmp_path, source):
    if source == "git" and not (suite.ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    origin = wheel if source == "wheel" else f"git+{suite.ROOT.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", origin)
    # The dependencies are gigabytes, so they are lent.
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "lent.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    work = tmp_path / "their project é"
    for name in ("conftest.py", "models/__init__.py", "models/small_cnn.py", "random.py"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("raise SystemExit('their own file was loaded')")
    (work / "pytest.ini").write_text("[pytest]\naddopts = --their-option")
    command = python.with_name("trainsweep")
    assert "small_cnn" in run(command, "run", "smoke", "--out=r.json", cwd=work)
    code = json.loads((work / "r.json").read_text())["trainsweep"]["code"]
    assert code["small_cnn"] == fingerprint(hash_files([str(suite.workloads()["small_cnn"])]))
    if source == "wheel":
        run(command, "run", "hardware-cpu", "--repeats=1", "--out=suite.json", cwd=work)
        files = work / "suite.json", suite.ROOT / "results/reference/hardware-epyc-2-cores.json"
        ours, shipped = (json.loads(file.read_text())["trainsweep"]["code"] for file in files)
        assert ours == shipped
    assert (work / run(command, "report", "r.json", "--out=page", cwd=work).strip()).exists()
    # On a busy machine the gate would judge nothing, which says nothing of the install.
    quiet = (work / "r.json").read_text().replace('"disturbed"', '"ignored"')
    (work / "r.json").write_text(quiet)
    (work / "later.json").write_text(quiet.replace('"run_id": "', '"run_id": "2'))
    assert "Passed" in run(command, "gate", "r.json", "later.json", cwd=work)
    assert str(packages) in run(python, "-P", "-c", "import trainsweep; print(trainsweep.__file__)")
    assert "--scenario" not in run(python, "-m", "pytest", "--help", cwd=tmp_path)
