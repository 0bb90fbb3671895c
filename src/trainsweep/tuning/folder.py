"""Running a tuning into its output folder."""

import sys
import tempfile
from pathlib import Path

from trainsweep.result.files import require_writable, write_text
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable, warn
from trainsweep.tuning.budget import ResourceLimits
from trainsweep.tuning.snippets import best_scenario
from trainsweep.tuning.tune import Tuning, tune


def tune_into(
    folder: Path, request: Request, budget: float, allow: frozenset[str], limits: ResourceLimits
) -> Tuning:
    """Tune, and write `result.json` and, if there was a search, `best.toml`."""
    path = folder / "result.json"
    with Runner(request, exploring=True) as runner:
        require_writable(path)
        _keep_earlier(folder)
        warn(runner.claim_device())
        tuning = tune(runner, budget=budget, allow=allow, limits=limits, path=path)
    if tuning.searched:
        write_text(folder / "best.toml", best_scenario(tuning, folder))
    return tuning


def _keep_earlier(folder: Path) -> None:
    """Move an earlier tuning's files to a subfolder, so that they are neither lost nor mixed in."""
    if any(folder.glob("result.json*")):  # a tuning that was killed has left its journal
        earlier = Path(tempfile.mkdtemp(prefix="earlier-", dir=folder))
        for pattern in ("result.json*", "best.toml", "index.html", "[0-9][0-9]-*.[ps][nv]g"):
            for file in list(folder.glob(pattern)):
                file.rename(earlier / file.name)
        print(f"The earlier tuning is now in {printable(earlier)}.", file=sys.stderr)
