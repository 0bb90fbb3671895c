"""Samples stacks from a thread, for systems where py-spy may not read another process."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Callable

_SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_WRITES = 0.004, 0.1
# A sample needs the interpreter's lock. With the usual 5 ms, it would wait for the next operator.
_SWITCH_SECONDS = 0.00005
FILES = "stacks-*"


def start(folder: Path, thread: Callable[[], int]) -> None:
    """Until the process ends, append each sample of that thread: when, for how long, and where."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    file = folder / FILES.replace("*", str(os.getpid()))
    threading.Thread(target=_sample, args=(file, thread), daemon=True).start()


def _sample(file: Path, thread: Callable[[], int]) -> None:
    samples = []
    before = written = time.monotonic()
    while True:
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
        frame, stack, now = sys._current_frames().get(thread()), [], time.monotonic()
        while frame is not None:
            stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        samples.append((now, now - before, stack[::-1]))
        before = now
        if now - written > _SECONDS_BETWEEN_WRITES:
            with file.open("a") as output:
                output.write(json.dumps(samples) + "\n")
            samples, written = [], now
