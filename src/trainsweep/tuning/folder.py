"""Running a tuning into its output folder."""

import shutil
import sys
import tempfile
from pathlib import Path

from trainsweep.result.files import (
    cannot_write,
    is_stream,
    refuse_stream,
    require_writable,
    target_of,
    write_text,
)
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.textfile import printable, warn
from trainsweep.tuning.outcome import Tuning
from trainsweep.tuning.probe import ResourceLimits
from trainsweep.tuning.progress import PROGRESS_FILE, Progress
from trainsweep.tuning.snippets import best_scenario
from trainsweep.tuning.tune import tune


def tune_into(
    folder: Path,
    request: Request,
    *,
    budget: float | None,
    allow: frozenset[str],
    limits: ResourceLimits,
    resumes: bool,
) -> Tuning:
    """Tune, and write `result.json` and, if there was a search, `best.toml`."""
    path = folder / "result.json"
    with Runner(request, exploring=True, forks=True) as runner:
        refuse_stream(path)
        require_writable(path)
        progress = Progress(folder / PROGRESS_FILE, runner.plan.header([]), resumes=resumes)
        runner.follow(progress.trials)
        if not resumes:
            keep_earlier(folder)
        progress.save()
        warn(runner.claim_device())
        tuning = tune(runner, progress, budget=budget, allow=allow, limits=limits, path=path)
    if tuning.searched:
        write_text(folder / "best.toml", best_scenario(tuning, folder))
    return tuning


def keep_earlier(folder: Path) -> None:
    """Move an earlier tuning's files to a subfolder, so that they are neither lost nor mixed in."""
    if _stored(folder, "result.json*"):  # a tuning that was killed has left its journal
        earlier = Path(tempfile.mkdtemp(prefix="earlier-", dir=folder))
        plots = "[0-9][0-9]-*.[ps][nv]g"
        for pattern in ("result.json*", "best.toml", PROGRESS_FILE, "index.html", plots):
            for file in _stored(folder, pattern):
                try:
                    shutil.move(target_of(file), earlier / file.name)  # a link stays one
                except OSError as error:
                    raise cannot_write(file, error) from None
        print(f"The earlier tuning is now in {printable(earlier)}.", file=sys.stderr)


def _stored(folder: Path, pattern: str) -> list[Path]:
    return [file for file in folder.glob(pattern) if file.exists() and not is_stream(file)]
