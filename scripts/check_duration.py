"""Time `make bench` and `make test` against their five minutes. Run on an idle machine.

Exits 1 on a miss. With --without-bf16, oneDNN is held to AVX2, as on a CPU without native bf16.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

MOST_SECONDS = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("bench", "test"))
    parser.add_argument("variables", nargs="*", metavar="NAME=VALUE", help="for make")
    parser.add_argument("--without-bf16", action="store_true")
    options = parser.parse_args()
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if options.without_bf16 else {}
    began = time.monotonic()
    done = subprocess.run(
        ["make", options.target, f"PYTHON={sys.executable}", *options.variables],
        cwd=Path(__file__).resolve().parents[1],
        env=os.environ | limits,
        check=False,
    )
    seconds = time.monotonic() - began
    met = seconds <= MOST_SECONDS and not done.returncode
    verdict = "FAILED" if done.returncode else "met" if met else "MISSED"
    print(f"make {options.target}: {seconds:.0f} s; at most {MOST_SECONDS}: {verdict}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
