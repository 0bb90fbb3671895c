"""Check trainsweep on this GPU, and save all of it in one folder. Exits 1 if a part fails."""

import argparse
import sys
import time
from pathlib import Path

from gpu_check.driver import check, new_folder
from gpu_check.parts import FIRST_CALL, MACHINE, PARTS
from gpu_check.state import ROOT, SECONDS, State


def main() -> int:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(names)}; by default {', '.join(FIRST_CALL)}")
    add("--seconds", type=int, default=SECONDS, help="for all of it; by default %(default)s")
    add("--from-test", type=int, default=1, metavar="N", help="leave out the tests before the Nth")
    add("--data", type=Path, help="for the bench; make passes DATA on")
    add("--out", type=Path, default=ROOT / "results" / "gpu-check", help="the folder")
    add("--began", type=float, default=time.time(), help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    for name in set(options.parts) - {*names, MACHINE.name}:
        parser.error(f'there is no part "{name}". The parts are: {", ".join(names)}.')
    if options.seconds < 2 * MACHINE.seconds or options.from_test < 1:
        parser.error(f"--seconds is at least {2 * MACHINE.seconds}, and --from-test at least 1.")
    if options.data and not options.data.expanduser().exists():
        parser.error(f"DATA is {options.data}, which does not exist.")
    try:
        folder = new_folder(options.out)
    except OSError as error:
        parser.error(f"cannot use {options.out}: {error.strerror}.")
    state = State(
        folder=folder,
        data=options.data and options.data.expanduser().resolve(),
        from_test=options.from_test,
    )
    chosen = [MACHINE.name, *(options.parts or FIRST_CALL)]
    return check(state, [MACHINE, *PARTS], chosen, options.seconds, time.time() - options.began)


sys.exit(main())
