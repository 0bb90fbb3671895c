import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import on_own_gpus, spawn


@pytest.mark.simulated
def test_the_simulator_catches_planted_bugs_and_passes_correct_programs(tmp_path):
    script = Path(__file__).with_name("selfcheck.py")
    done = spawn(script, cwd=tmp_path, command=on_own_gpus(sys.executable, gpus=2, gib=1))
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(r"([1-9]\d*) of \1 as expected", done.stdout.splitlines()[-1])
